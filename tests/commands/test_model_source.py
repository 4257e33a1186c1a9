"""The forms of `model.init_from`: a run, one of its steps, or a folder."""

import json
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import tokenizers

from mlm_tpu import UserError
from mlm_tpu.commands.load_model import load_on_local_devices
from mlm_tpu.commands.stages.model_source import open_model, open_model_tokenizer
from mlm_tpu.hf.tokenizer_files import with_exported_template, write_tokenizer
from mlm_tpu.models.network import Network
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.training.checkpoints import Checkpoints
from tests.isolation import isolated
from tests.support import ROOT, plan_for, tiny, tiny_arguments


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished(), tmp_path / "run")


@pytest.fixture(scope="module")
def step_of(finished):
    """The step whose checkpoint has the weights that a source gives."""
    folder = RunFolder(str(finished()))
    shapes = Network(folder.read_manifest().spec).shapes
    checkpoints = Checkpoints(folder.checkpoints)
    biases = {step: checkpoints.weights_on_host(step, shapes)["head.bias"] for step in checkpoints.steps()}

    def step_of(source):
        bias = open_model(str(source)).read_tensor("cls.predictions.transform.dense.bias", (32,))
        [step] = [step for step, stored in biases.items() if np.array_equal(stored, bias)]
        return step

    return step_of


def change_summary(run, **values):
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(json.dumps(summary | values))


def test_a_run_gives_its_exported_step_or_the_one_that_is_named(run, step_of, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    (tmp_path / "temporary").mkdir()
    assert [step_of(source) for source in (run, f"{run}@12", f"{run}@4")] == [12, 12, 4]
    assert not list((tmp_path / "temporary").iterdir())

    change_summary(run, exported_step=8)
    shutil.rmtree(run / "hf")
    assert step_of(run) == 8


def test_a_damaged_export_does_not_matter_beside_its_checkpoint(run, step_of):
    (run / "hf" / "model.safetensors").write_text("damaged")
    (run / "hf" / "config.json").write_text("{")
    assert step_of(run) == 12
    _, weights, _ = load_on_local_devices(str(run))
    stored = open_model(f"{run}@12").read_tensor("cls.predictions.transform.dense.bias", (32,))
    np.testing.assert_array_equal(weights["head.bias"], stored)


def test_a_run_that_has_not_ended_gives_its_latest_step(run, step_of):
    change_summary(run, steps=4, exported_step=4)  # It has been extended.
    assert step_of(run) == 12
    (run / "summary.json").unlink()
    shutil.rmtree(run / "checkpoints" / "12")
    assert step_of(run) == 8


def test_a_run_without_checkpoints_gives_its_export(run, step_of):
    shutil.rmtree(run / "checkpoints")
    assert step_of(run) == 12
    (run / "summary.json").unlink()
    assert step_of(run) == 12
    shutil.rmtree(run / "hf")
    with pytest.raises(UserError, match="holds no checkpoint"):
        open_model(str(run))


def test_a_folder_whose_name_ends_like_a_step_is_taken_as_it_is(run, step_of):
    shutil.copytree(run / "hf", f"{run}@4")
    assert step_of(f"{run}@4") == 12


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("@5", r"no checkpoint of step 5\.\n.*: 4, 8, 12\."),
        ("@0", "no checkpoint of step 0"),
        ("/hf@4", "is not a run"),
    ],
)
def test_a_step_that_is_not_there_is_refused(finished, suffix, message):
    with pytest.raises(UserError, match=message):
        open_model(f"{finished()}{suffix}")


def test_a_new_run_takes_its_model_and_tokenizer_from_the_run(finished, corpus, tmp_path):
    earlier = RunFolder(str(finished()))
    plan = plan_for(tiny(corpus, tmp_path, f"model.init_from={finished()}@8"))
    assert plan.spec == earlier.read_manifest().spec
    assert plan.inputs.tokenizer.batch_fingerprint == Tokenizer.open(earlier.tokenizer).batch_fingerprint


@pytest.mark.parametrize("suffix", ["", "/", "@4"])
def test_a_run_cannot_start_from_itself(run, corpus, command, suffix):
    arguments = tiny_arguments(corpus, run, f"model.init_from={run}{suffix}")
    assert "the run's own output_dir" in command("train", *arguments, "--restart", status=2).err
    assert (run / "hf").exists()


@pytest.mark.slow
def test_a_bucket_gives_what_a_disk_does(finished, tmp_path):
    scenario = (sys.executable, "-m", "tests.commands.model_in_bucket", finished(), tmp_path / "found.json")
    command = isolated(sys.executable, "-m", "tests.pod.bucket", *scenario)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    for suffix in ("", "@4", "/hf"):
        source = f"{finished()}{suffix}"
        bias = open_model(source).read_tensor("cls.predictions.transform.dense.bias", (32,))
        assert found[suffix] == [bias.tolist(), open_model_tokenizer(source).vocabulary]


def test_a_roberta_run_gives_its_exports_template_for_pairs(corpus, tmp_path):
    plan = plan_for(tiny(corpus, tmp_path / "run", "model.arch=roberta"))
    tokenizer = plan.inputs.tokenizer
    write_tokenizer(tmp_path, tokenizer, plan.spec, plan.config)
    exported = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("a", "the").ids
    assert tokenizer.backend.encode("a", "the").ids != exported
    assert with_exported_template(tokenizer, plan.spec, plan.config).backend.encode("a", "the").ids == exported
