"""A damaged side file blocks no resume, export or report."""

import json
import shutil

import pytest

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.tracking.jsonl import read_metrics
from tests.support import contents, losses, tiny

SIDE_FILES = "metrics.jsonl", "summary.json", "overview.json", "samples.json", "config.yaml", "report.html"
DAMAGE = {
    "empty": b"",
    "zeros": bytes(50) + b"\n",
    "not text": b"\xff\xfe\xfd\n",
    "an object": b"{}\n",
    "a list": b"[1]\n",
}
BAD_LINES = [
    bytes(40),
    b"{}",
    b"[" * 100_000,
    b'{"step": "2", "split": "train", "loss": 1}',
    b'{"step": 2, "split": "train", "loss": "low"}',
    b'{"step": 2, "split": "train", "loss": 1, "lr": [1]}',
    b'{"step": 2, "split": "validation"}',
    b'{"step": 2, "split": "train", "lo{"step": 2, "split": "train", "loss": 1}',
]


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished(), tmp_path / "run")


def test_a_bad_line_of_metrics_is_skipped_with_a_warning(tmp_path, capsys):
    sound = [{"step": 1, "split": "train", "loss": 2.5}, {"step": 3, "split": "validation", "loss": None}]
    first, last = (json.dumps(line).encode() for line in sound)
    (tmp_path / "metrics.jsonl").write_bytes(b"\n".join([first, *BAD_LINES, b"", last, bytes(9)]))
    assert read_metrics(tmp_path / "metrics.jsonl") == sound
    assert f"{len(BAD_LINES)} damaged line(s), which are skipped. The first is line 2" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_run_is_reported_exported_and_loaded_with_all_of_them_damaged(run, tmp_path, command, damage):
    for name in SIDE_FILES:
        (run / name).write_bytes(DAMAGE[damage])
    assert "overview.json is damaged" in command("report", run).err
    assert "<svg" in (run / "report.html").read_text()
    command("export", run, tmp_path / "export")
    assert contents(tmp_path / "export")["model.safetensors"] == contents(run / "hf")["model.safetensors"]
    assert mlm_tpu.load_model(run).fill("The [MASK] otter")


@pytest.mark.slow
def test_training_writes_them_anew_and_keeps_the_sound_metrics(run, finished, corpus):
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    for name in SIDE_FILES:
        (run / name).write_bytes(b"{}")
    (run / "metrics.jsonl").write_bytes(b"".join([bytes(20) + b"\n", *lines[1:]]))

    summary = mlm_tpu.train(tiny(corpus, run))

    original = json.loads((finished() / "summary.json").read_text())
    assert summary == json.loads((run / "summary.json").read_text()) == original | {"train_programs": 0}
    assert losses(run) == losses(finished())[1:]
    for name in ("overview.json", "samples.json"):
        assert (run / name).read_bytes() == (finished() / name).read_bytes()


@pytest.mark.slow
def test_a_damaged_manifest_is_named(run):
    manifest = json.loads((run / "run.json").read_text())
    spoilt = [manifest | {key: value} for key in ("config", "model", "buckets") for value in (None, [1], {"a": 1})]
    for content in ({}, [1], None, *spoilt):
        (run / "run.json").write_text(json.dumps(content))
        with pytest.raises(UserError, match=r"run\.json is damaged"):
            RunFolder(str(run)).read_manifest()


@pytest.mark.slow
def test_an_ended_run_says_that_its_export_is_broken_and_how_to_get_it_back(run, finished, corpus, capsys):
    mlm_tpu.train(tiny(corpus, run))
    assert "too short" not in capsys.readouterr().err
    (run / "hf" / "model.safetensors").write_bytes(b"")
    mlm_tpu.train(tiny(corpus, run))
    assert "too short. To export again, delete" in capsys.readouterr().err
    shutil.rmtree(run / "hf")
    mlm_tpu.train(tiny(corpus, run))
    assert contents(run / "hf") == contents(finished() / "hf")
