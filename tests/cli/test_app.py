import json
import os
import pty
import subprocess
import sys
import tomllib

import pytest
from transformers import AutoTokenizer

from mlm_tpu.config.presets import PRESETS
from tests.support import COMMAND, ROOT, SAVE_AT_THE_END, contents, run_command, sentences, tiny_arguments, write_lines


def test_records_are_printed_as_read(command, tmp_path):
    lines = ['say "hi"', "[bold]東京", 'say "hi"']
    printed = command("inspect", "demo", f"data.train={write_lines(tmp_path / 'a.txt', lines)}", "--records").out
    assert list(map(json.loads, printed.splitlines())) == lines


@pytest.mark.parametrize(("arch", "mask"), [("roberta", "<mask>"), ("t5", "<extra_id_0>")])
def test_inspect_shows_masks_and_no_escape_codes(command, tmp_path, arch, mask):
    corpus = write_lines(tmp_path / "a.txt", [f"\x1b[2J {line}" for line in sentences(30)])
    printed = command("inspect", *tiny_arguments(corpus, tmp_path / "run", f"model.arch={arch}"), "--count", 4).out
    assert printed.count("input:") == printed.count("target:") == 4
    assert mask in printed
    assert "\x1b" not in printed


def test_plan_prints_json_alone_and_writes_no_run(command, corpus, tmp_path):
    printed = command("plan", *tiny_arguments(corpus, tmp_path / "run", "train.epochs=100"), "--json")
    plan = json.loads(printed.out)
    assert (plan["buckets"], plan["devices"], plan["epochs"], plan["fits"]) == ([32, 64], 1, 100, None)
    assert "repeats 100 times" in printed.err
    assert not (tmp_path / "run").exists()


def test_a_trained_tokenizer_gets_enough_sentinels(command, corpus, tmp_path):
    command("prepare", *tiny_arguments(corpus, tmp_path, "model.arch=t5", "batch.buckets=[2048]", "batch.tokens=2048"))
    assert "<extra_id_113>" in AutoTokenizer.from_pretrained(tmp_path / "tokenizer").get_vocab()


def test_prepare_accounts_for_the_corpus_and_does_not_bind_the_folder(command, tmp_path):
    corpus = write_lines(tmp_path / "a.txt", ["a b", "", "a " * 70])
    arguments = tiny_arguments(corpus, tmp_path / "run", "data.holdout=0", "data.overlong=truncate")
    assert (
        "2 records, 72 tokens; 1 longer than 62 tokens are truncated, which cuts 8"
        in command("prepare", *arguments).out
    )
    before = contents(tmp_path / "run" / "tokenizer")
    command("prepare", *arguments, "model.arch=roberta")
    assert contents(tmp_path / "run" / "tokenizer") != before


def test_presets_are_listed_and_printed(command):
    assert [line.split()[0] for line in command("presets").out.splitlines()] == list(PRESETS)
    assert command("presets", "demo").out == PRESETS["demo"].read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "demo", "train.stepz=1"],
        ["train", "bert-base"],
        ["prepare", "demo", "output_dir=/dev/null/run"],
        ["evaluate", "demo", "output_dir=absent"],
        ["export", "absent", "anywhere"],
        ["presets", "gpt"],
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_remedy(command, arguments):
    cause, remedy = command(*arguments, status=2).err.splitlines()[-2:]
    assert cause.startswith("Error: ")
    assert remedy.endswith(".")


def test_batches_need_no_jax(corpus):
    script = f"""
import sys, mlm_tpu
next(mlm_tpu.batches(mlm_tpu.load_config("demo", ["data.train={corpus}", "output_dir=absent"])))
assert not {{"jax", "torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.slow
def test_the_log_names_devices_and_each_stage_in_plain_lines(corpus, tmp_path):
    done = run_command(
        "train", *tiny_arguments(corpus, tmp_path / "run", f"data.cache_dir={tmp_path}", *SAVE_AT_THE_END)
    )
    assert done.stdout.startswith("Devices: 1 x cpu\n")
    for stage in ("Training a wordpiece tokenizer", "Tokenizing data.train", "bucket 2 of 2", "step 12 of 12"):
        assert stage in done.stdout
    assert "\x1b" not in done.stdout
    assert not done.stderr


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar(corpus, tmp_path):
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, "train", *tiny_arguments(corpus, tmp_path, *SAVE_AT_THE_END)]
    with subprocess.Popen(arguments, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal:
            while b"The model is in" not in shown:
                shown += terminal.read(4096)
    assert process.returncode == 0
    assert "━" in shown.decode()
    assert b"Training ..." not in shown


def test_the_version_is_the_projects(command):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert command("--version").out == f"mlm-tpu {version}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("mlm-tpu sch", ["schema"]),
        ("mlm-tpu train dem", ["demo", "demo-t5", "demo-mine.yaml"]),
        ("mlm-tpu plan demo train.save_ev", ["train.save_every=", "train.save_every_minutes="]),
        ("mlm-tpu plan demo data.train = da", []),
    ],
)
def test_the_shell_completes_commands_configs_and_keys(command, monkeypatch, tmp_path, typed, offered):
    (tmp_path / "demo-mine.yaml").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("_MLM_TPU_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split()) - 1))
    assert command().out.split() == offered
