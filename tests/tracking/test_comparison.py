"""`report RUN RUN ...`. The runs are edited copies of the first release's stored run, so nothing is trained."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from mlm_tpu.tracking import comparison
from tests.support import ROOT, write_lines
from tests.tracking.pages import charts, table, x_values

STORED = ROOT / "tests" / "stored"
FIRST_RELEASE = STORED / "format-1" / "run"
NONE = "\N{EN DASH}"
NOT_COMPARABLE = " \N{DAGGER}"


def train_line(step, tokens, speed):
    return {"step": step, "split": "train", "loss": 3.0, "tokens": tokens, "tokens_per_second": speed}


def validation_line(step, loss, **scores):
    return {"step": step, "split": "validation", "loss": loss, **scores}


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def make_run(name, *lines, config=(), data=(), summary=None):
    """It is still training, unless it has a summary."""
    folder = Path(name)
    shutil.copytree(FIRST_RELEASE, folder, ignore=shutil.ignore_patterns("checkpoints"))
    edit_json(folder / "run.json", lambda run: run["config"].update(config, output_dir=name))
    edit_json(folder / "run.json", lambda run: run["data"].update(data))
    write_lines(folder / "metrics.jsonl", map(json.dumps, lines or [validation_line(2, 1.0)]))
    if summary is None:
        (folder / "summary.json").unlink()
    else:
        edit_json(folder / "summary.json", lambda stored: stored.update(summary))
    return folder


def add_phase(folder, changes):
    def edit(run):
        later = run | {"config": run["config"] | changes, "first_step": 2}
        run["config"] = run["config"] | {"phases": [{"name": "first"}, {"name": "long", **changes}]}
        run["later_phases"] = [later]

    edit_json(folder / "run.json", edit)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compare(command, monkeypatch):
    def compare(*runs, with_charts=False):
        with monkeypatch.context() as patch:
            if not with_charts:  # They take nearly all the time.
                patch.setattr(comparison, "render_charts", lambda runs, axis: "")
            assert command("report", *runs).out == f"The comparison is {Path.cwd() / 'comparison.html'}\n"
        return Path("comparison.html").read_text()

    return compare


def test_curves_are_overlaid_by_step_tokens_and_time(compare):
    validations = [validation_line(step, 2.0) for step in (10, 15, 25)]  # at, between and after the train lines
    make_run("a", train_line(10, 1000, 100), train_line(20, 3000, 50), *validations)
    branch = make_run("branch", train_line(20, 2000, 200), validation_line(20, 1.0))
    parent = {"step": 10, "run": json.loads(Path("a/run.json").read_text())}
    edit_json(branch / "run.json", lambda run: run.update(parent=parent))

    page = compare("a", "branch", with_charts=True)

    by_axis = dict(re.findall(r'<div class="charts by-(\w+)">(.*?)</div>', page, re.DOTALL))
    drawn = {axis: x_values(charts(html)["Validation loss"]) for axis, html in by_axis.items()}
    assert drawn == {"step": [[10, 15, 25], [20]], "tokens": [[1000, 2000, 4000], [2000]], "time": [[10, 30, 70], [5]]}
    assert re.findall(r'type="radio" name="axis" id="by-(\w+)"', page) == list(by_axis)
    assert table(page, "Final scores")["training time"] == ["70 s", "5 s"]


def test_the_scores_are_the_exported_steps_or_the_latest_and_the_best_is_marked(compare):
    ended = {"steps": 4, "exported_step": 2, "validation_loss": 1.0, "validation_accuracy": 0.25}
    make_run("ended", validation_line(2, 1.0, accuracy=0.25, new=1.0), validation_line(4, 9.0), summary=ended)
    make_run("training", validation_line(2, 0.5), validation_line(6, 2.0, accuracy=0.5, new=2.0))
    make_run("extended", validation_line(2, 1.0), validation_line(8, 3.0), summary=ended)

    scores = table(compare("ended", "training", "extended"), "Final scores")

    assert scores["status"] == ["finished", "unfinished", "unfinished"]
    assert scores["scored step"] == ["2", "6", "8"]
    assert scores["validation loss"] == ["1.0000*", "2.0000", "3.0000"]
    assert scores["validation accuracy"] == ["25.00%", "50.00%*", NONE]
    assert scores["validation new"] == ["1.0000", "2.0000", NONE]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"config": {"objective.rate": 0.3}}, "mask rates"),
        ({"config": {"objective.rate": 0.3, "objective.eval_rate": 0.15, "seed": 1}}, None),
        ({"config": {"objective.whole_word": True}}, "objectives"),
        ({"config": {"batch.max_length": 16}}, "sequence lengths"),
        ({"config": {"data.holdout": 0.2}}, "validation data"),
        ({"config": {"data.train": "moved.txt"}}, None),
        ({"data": {"train": "other"}}, "validation data"),
        ({"data": {"validation": "own files"}}, "validation data"),
        ({"data": {"extra_loss": "code"}}, None),
    ],
    ids=str,
)
def test_a_best_loss_is_marked_only_where_losses_are_comparable(compare, change, cause):
    page = compare(make_run("a"), make_run("b", validation_line(2, 2.0), **change))

    scores = table(page, "Final scores")
    if cause:
        assert scores["validation loss" + NOT_COMPARABLE] == ["1.0000", "2.0000"]
        assert re.findall(r"<li>different (.*?): \(a\) versus \(b\)", page) == [cause]
    else:
        assert scores["validation loss"] == ["1.0000*", "2.0000"]
        assert "Not comparable" not in page


def test_another_tokenizer_bars_the_loss_but_not_a_classifiers_accuracy(compare):
    for name, accuracy in (("a", 0.5), ("b", 0.75)):
        with tarfile.open(STORED / "fine-tuning-variants" / "classification.tar.xz") as archive:
            archive.extractall(name, filter="data")
        write_lines(Path(name, "run/metrics.jsonl"), [json.dumps(validation_line(2, accuracy, accuracy=accuracy))])
    edit_json(Path("b/run/tokenizer/tokenizer.json"), lambda tokenizer: tokenizer.update(normalizer={"type": "NFD"}))

    page = compare("a/run", "b/run")

    assert "different tokenizers: (a/run) versus (b/run)" in page
    assert table(page, "Final scores")["validation loss" + NOT_COMPARABLE] == ["0.5000", "0.7500"]
    assert table(page, "Final scores")["validation accuracy"] == ["50.00%", "75.00%*"]


def test_an_evaluation_is_ranked_only_between_runs_that_define_it_alike(compare):
    for name, path, score in (("a", "x.csv", 0.25), ("b", "x.csv", 0.5), ("c", "y.csv", 0.75)):
        entry = {"name": "pairs", "kind": "minimal_pairs", "path": path, "column": "good", "pair": "bad"}
        make_run(name, {"step": 2, "split": "pairs", "score": score}, config={"evaluations": [entry]})

    assert table(compare("a", "b"), "Final scores")["pairs score"] == ["0.2500", "0.5000*"]
    assert table(compare("a", "c"), "Final scores")["pairs score" + NOT_COMPARABLE] == ["0.2500", "0.7500"]


def test_the_settings_that_differ_include_later_phases_and_no_secret(compare):
    a = make_run("a", validation_line(4, 1.0), config={"data.train": "https://me:hunter2@example.com/a.txt"})
    b = make_run("b", validation_line(4, 2.0), config={"data.train": "b.txt", "launch.env": {"TOKEN": "hunter2"}})
    add_phase(a, {"objective.rate": 0.3, "optimizer.lr": 0.5})
    add_phase(b, {"optimizer.lr": 0.5})

    page = compare(a, b)

    assert table(page, "Settings that differ") == {
        "": ["a", "b"],
        "data.train": ["https://***@example.com/a.txt", "b.txt"],
        "phases.long.objective.rate": ["0.3", "0.15"],
    }
    assert "hunter2" not in page
    assert "different mask rates" in page  # in the phase of the scored step


def test_a_users_text_stays_text_and_the_page_requests_nothing(compare):
    text = '<img src="x">$^$'
    lines = [{"step": 2, "split": text, "score": 0.5}, validation_line(2, 1.0, **{f"loss/{text}": 1.0})]
    make_run(text, *lines, config={"data.train": text, "objective.rate": 0.3})

    page = compare(text, make_run("b"), with_charts=True)

    assert f"Evaluation {text}" in charts(page)
    assert table(page, "Settings that differ")[""] == [text, "b"]
    assert not re.search(r'<img|<script|<link|src="|href="[^#]|url\([^#]|@import', page)


def test_runs_are_named_by_what_tells_them_apart_and_shown_once(compare):
    runs = [make_run(name) for name in ("x/run", "y/run", "y/other")]
    Path("link").symlink_to("x/run")
    assert table(compare(*runs, "y/run/", "link"), "Final scores")[""] == ["x/run", "y/run", "other"]


def test_damaged_files_cost_only_what_they_held(compare):
    (make_run("metrics", summary={"validation_loss": 0.5}) / "metrics.jsonl").write_bytes(b"\xff\n")
    for name in ("summary.json", "overview.json", "run.json", "tokenizer/tokenizer.json"):
        (make_run(Path(name).stem) / name).write_text("{}")
    (make_run("just begun") / "metrics.jsonl").write_text("")

    page = compare("metrics", "summary", "overview", "run", "tokenizer", "just begun", with_charts=True)

    scores = table(page, "Final scores")
    assert scores["status"][:3] == ["finished", "unknown", "unfinished"]
    assert scores["validation loss" + NOT_COMPARABLE] == ["0.5000", *["1.0000"] * 4, NONE]
    assert "unknown settings: (run)" in page
    assert "unknown tokenizers: (tokenizer)" in page


def test_twenty_runs_each_have_their_own_line_and_more_are_refused(compare, command):
    runs = [make_run(f"run{number}") for number in range(21)]
    assert len(set(re.findall(r'<svg class="swatch".*?</svg>', compare(*runs[:20])))) == 20
    assert "21 runs are named, and a page can tell at most 20 apart" in command("report", *runs, status=2).err
    assert "typo holds no run" in command("report", runs[0], "typo", status=2).err


@pytest.mark.parametrize("runs", [["a"], ["a", "b"]], ids=len)
def test_only_a_page_of_ours_is_written_over(command, runs):
    for name in runs:
        make_run(name)
    Path("mine.html").write_text('<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n')
    for name in ("a/config.yaml", "mine.html"):
        before = Path(name).read_bytes()
        assert "is left as it is" in command("report", *runs, "-o", name, status=2).err
        assert Path(name).read_bytes() == before
    assert "is a folder" in command("report", *runs, "-o", "a", status=2).err

    command("report", "a", "-o", "new/page.html")
    edit_json(Path("a/overview.json"), lambda overview: overview.update(parameters=123456))
    assert command("report", *runs, "-o", "new/page.html").out.endswith("new/page.html\n")
    assert "123,456" in Path("new/page.html").read_text()
    assert not Path("a/report.html").exists()


@pytest.mark.slow
def test_it_runs_no_code_of_a_user_and_imports_no_jax():
    hook = write_lines(Path("hook.py").absolute(), ["open('ran', 'w')", "def f(x): return x"])
    make_run("a", config={"objective.collate": f"{hook}:f", "data.transform": f"{hook}:f"})
    make_run("b")
    script = "import sys; sys.modules['jax'] = None; from mlm_tpu.cli.app import main; main()"
    subprocess.run([sys.executable, "-c", script, "report", "a", "b"], check=True)
    assert f"{hook}:f" in Path("comparison.html").read_text()
    assert not Path("ran").exists()
