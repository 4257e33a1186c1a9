"""`plan` refuses what `train` would, and `launch` what it can tell without the data."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from mlm_tpu.tpu import compiler
from tests.support import TINY, sentences, tiny_arguments, write_lines

LAUNCH = "launch", TINY, "data.train=gs://b/c", "output_dir=gs://b/r", "--tpu=v5e-64", "--zone=z", "--dry-run"
SPLASH = "model.attention=splash"
WITHOUT_DATA = [
    (["model.heads=3"], "does not divide model.width"),
    ([SPLASH], "multiples of 128"),
    ([SPLASH, "batch.buckets=[128]", "model.dropout=0.1"], "has no dropout"),
    ([SPLASH, "batch.buckets=[128]", "model.arch=t5"], "no position bias"),
    (["train.early_stopping_patience=2", "data.holdout=0"], "needs validation"),
]
WITH_DATA = [
    ([SPLASH, "batch.buckets=[32,128]"], "a bucket has 32"),
    (["train.early_stopping_patience=2", "data.train={tmp}/one.txt"], "needs validation"),
    (["objective.collate={tmp}/hook.py:broken"], "objective.collate"),
]
ON_A_SLICE = [
    (["mesh.fsdp=7", "model.width=14"], "does not divide the 64 device(s)"),
    (["mesh.tensor=4"], "does not divide model.heads"),
    (["train.platform=cpu"], "v5e-64 is a TPU"),
]


@pytest.fixture
def without_libtpu(monkeypatch):
    monkeypatch.setattr(compiler, "is_installed", lambda: False)


@pytest.mark.parametrize(("overrides", "message"), WITHOUT_DATA + WITH_DATA)
def test_plan_refuses_in_the_words_of_train(command, corpus, tmp_path, overrides, message):
    write_lines(tmp_path / "one.txt", sentences(1))
    write_lines(tmp_path / "hook.py", ["def broken(row, rng, tokenizer):", "    return 1"])
    arguments = tiny_arguments(corpus, tmp_path / "run", *(override.format(tmp=tmp_path) for override in overrides))
    by_train, by_plan = (command(name, *arguments, status=2).err.partition("Error: ")[2] for name in ("train", "plan"))
    assert message in by_train
    assert by_plan == by_train


@pytest.mark.parametrize(("overrides", "message"), WITHOUT_DATA + ON_A_SLICE)
def test_a_config_that_cannot_train_on_the_slice_is_neither_planned_nor_launched(
    command, tmp_path, without_libtpu, overrides, message
):
    assert message in command(*LAUNCH, *overrides, status=2).err
    arguments = tiny_arguments("never read.txt", tmp_path, "launch.tpu=v5e-64", *overrides)
    assert message in command("plan", *arguments, status=2).err
    command(*LAUNCH, *overrides, "--stop")


def test_without_libtpu_plan_counts_the_devices_of_launch_tpu_and_says_what_it_left(
    command, corpus, tmp_path, without_libtpu
):
    printed = command("plan", *tiny_arguments(corpus, tmp_path, "launch.tpu=v4-32"), "--json")
    stats = json.loads(printed.out)
    assert (stats["tpu"], stats["devices"], stats["fits"]) == ("v4-32", 16, None)
    assert "memory on v4-32 is not checked" in printed.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "warning"),
    [
        ("train.platform=tpu", "on this machine. train.platform is tpu"),
        ("mesh.fsdp=2", "on this machine. mesh.fsdp (2)"),
        ("seed=1", "in this output_dir. output_dir"),
        ("train.steps=3", "past the 3 steps"),
    ],
)
def test_what_only_this_machine_or_folder_stands_against_is_a_warning(command, corpus, finished, override, warning):
    assert "would refuse" not in command("plan", *tiny_arguments(corpus, finished())).err
    assert warning in command("plan", *tiny_arguments(corpus, finished(), override)).err


@pytest.mark.slow
def test_plan_refuses_a_model_that_lacks_a_weight(command, corpus, finished, tmp_path):
    model = shutil.copytree(finished() / "hf", tmp_path / "model")
    arguments = tiny_arguments(corpus, tmp_path / "run", f"model.init_from={model}")
    command("plan", *arguments)
    tensors = load_file(model / "model.safetensors")
    del tensors["cls.predictions.transform.dense.bias"]
    save_file(tensors, model / "model.safetensors")
    assert "has no weight named cls.predictions.transform.dense.bias" in command("plan", *arguments, status=2).err
