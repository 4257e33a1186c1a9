"""Runs with the user's block or extra loss."""

import json
import shutil
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers import AutoModel

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.commands.stages.inputs import read_inputs
from mlm_tpu.commands.stages.model_source import open_model
from mlm_tpu.commands.stages.phase_inputs import read_phases
from mlm_tpu.models.network import Network
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.manifest import Parent
from mlm_tpu.tpu.job_files import config_files
from mlm_tpu.training.checkpoints import Checkpoints
from tests.own_code.conftest import BLOCKS, block
from tests.pod import patches
from tests.pod.processes import Pod, run
from tests.support import ONE_BUCKET, SAVE_AT_THE_END, losses, metrics, sentences, tiny, tiny_arguments, write_lines

pytestmark = pytest.mark.slow
SHORT = ONE_BUCKET, *SAVE_AT_THE_END, "train.steps=3"
FINE_TUNING = {"extends": "finetune", "data": {"label": "label"}, "train": {"steps": 2}, "batch": {"buckets": [64]}}
ROWS = [{"text": text, "label": "otter" in text} for text in sentences(40)]


@pytest.fixture(scope="module")
def own_run(corpus, tmp_path_factory):
    """A run with BERT's layer as its own block. The user's files have been deleted since."""
    folder = tmp_path_factory.mktemp("own")
    write_lines(folder / "code" / "my.py", ["from neighbour import PostNorm as Block"])
    shutil.copy(BLOCKS, folder / "code" / "neighbour.py")
    mlm_tpu.train(tiny(corpus, folder / "run", f"model.block={folder}/code/my.py:Block"))
    shutil.rmtree(folder / "code")
    return folder / "run"


def test_a_block_that_rebuilds_ours_gives_our_losses_embeddings_and_masks(own_run, finished):
    for split in ("train", "validation"):
        assert losses(own_run, split) == losses(finished(), split)
    own = mlm_tpu.load_model(own_run)
    ours = mlm_tpu.load_model(finished())
    np.testing.assert_array_equal(own.embed(["The green otter"]), ours.embed(["The green otter"]))
    assert own.fill("The [MASK] otter") == ours.fill("The [MASK] otter")


def test_it_gives_them_on_four_devices_with_fsdp_and_after_a_kill(corpus, finished, tmp_path):
    common = "optimizer.lr=1e-3", "train.steps=16", "train.save_every=10", "train.eval_every=16", ONE_BUCKET
    arguments = tiny_arguments(corpus, tmp_path, *common, block("PostNorm"), "mesh.fsdp=4", "model.remat=full")
    with Pod(arguments, devices=4, patches=[patches.hang_after_step_13]) as pod:
        pod.wait_until(lambda: (tmp_path / "checkpoints" / "10").exists() and "step 13 " in pod.output())
    assert "Resuming from step 10" in run(arguments, devices=4)[0]
    for split in ("train", "validation"):
        assert losses(tmp_path, split) == pytest.approx(losses(finished(*common), split), abs=1e-5)


def test_only_the_same_code_evaluates_resumes_or_branches(command, own_run, corpus, tmp_path):
    stored = f"{own_run}/block_code/my.py:Block"
    scores = json.loads(command("evaluate", own_run / "config.yaml", f"model.block={stored}", "--json").out)
    assert scores["loss"] == losses(own_run, "validation")[-1]

    edited = write_lines(tmp_path / "my.py", ["from tests.own_code.blocks import PreNorm as Block"])
    branch = f"output_dir={tmp_path}/branch", f"train.branch_from={own_run}"
    for name, *more in (["train"], ["evaluate"], ["train", *branch]):
        arguments = tiny_arguments(corpus, own_run, *more)
        assert "model.block was Block, and is now null" in command(name, *arguments, status=2).err
        refusal = command(name, *arguments, f"model.block={edited}:Block", status=2).err
        assert f"model.block has other code than it had (for the run's copy, set model.block={stored})" in refusal


def test_the_export_has_the_weights_and_transformers_refuses_it(command, own_run, finished, tmp_path):
    printed = command("export", own_run, tmp_path / "hf")
    assert "Transformers has no such model" in printed.out + printed.err
    weights = load_file(tmp_path / "hf" / "model.safetensors")
    np.testing.assert_equal(weights, load_file(finished() / "hf" / "model.safetensors"))
    with pytest.raises(ValueError, match="does not recognize this architecture"):
        AutoModel.from_pretrained(tmp_path / "hf")
    assert not any("my.py" in file.read_text(errors="replace") for file in (tmp_path / "hf").iterdir())


def test_code_never_runs_from_an_export_or_a_run_that_is_not_local(own_run, tmp_path):
    with pytest.raises(UserError, match="Code runs only if your own config"):
        mlm_tpu.load_model(own_run / "hf")
    assert not open_model(str(own_run / "hf")).spec.block.may_run

    remote = RunFolder(str(own_run))
    remote.block_code = RunFolder("gs://bucket/run").block_code
    with pytest.raises(UserError, match="Code runs only if your own config"):
        Network(remote.read_manifest().spec)


def test_a_parent_in_a_bucket_cannot_name_a_hook_for_its_branch(corpus, finished, tmp_path):
    hook = write_lines(tmp_path / "hook.py", ["open(__file__ + '.ran', 'w').close()", "clean = str"])
    parent = RunFolder(str(finished())).read_manifest()
    parent = replace(parent, config=parent.config.replace({"data.transform": f"{hook}:clean"}))
    other_data = write_lines(tmp_path / "other.txt", sentences(50, seed=1))
    inputs = read_inputs(tiny(other_data, tmp_path / "run"))
    config = inputs.config.replace({"train.branch_from": "gs://bucket/run"})
    with pytest.raises(UserError, match="only a run in a bucket names"):
        read_phases(replace(inputs, config=config, parent=Parent(4, parent)))
    assert not list(tmp_path.glob("*.ran"))


def test_fine_tuning_takes_the_block_from_a_run_or_else_from_the_config(own_run, finished, tmp_path):
    def fine_tune(name, overrides):
        mlm_tpu.train(FINE_TUNING, {"output_dir": tmp_path / name, **overrides}, data={"train": ROWS})
        return losses(tmp_path / name)

    expected = fine_tune("ours", {"model.init_from": finished()})
    assert fine_tune("run", {"model.init_from": own_run}) == expected
    assert (tmp_path / "run" / "block_code" / "neighbour.py").exists()
    assert fine_tune("export", {"model.init_from": own_run / "hf", "model.block": f"{BLOCKS}:PostNorm"}) == expected


def test_a_block_starts_from_the_weights_that_it_shares_with_a_model(command, corpus, finished, tmp_path):
    arguments = tiny_arguments(corpus, tmp_path, *SHORT, f"model.init_from={finished()}/hf", "optimizer.lr=0")
    assert "shares no weight" in command("plan", *arguments, block("MaskedMean"), status=2).err
    printed = command("train", *arguments, block("WithAdapter"), "model.block_args={experts: 3}").out
    assert "has none that fits: layers.adapter, layers.alpha, layers.experts." in printed
    assert losses(tmp_path, "validation") == pytest.approx(losses(finished(), "validation")[-1:], abs=1e-5)
    command("export", tmp_path, tmp_path / "again")  # The run alone knows the arguments.
    assert load_file(tmp_path / "again" / "model.safetensors")["block.0.experts"].shape == (3, 8, 32)
    refusal = command("train", *arguments, block("WithAdapter"), status=2).err
    assert 'model.block_args was {"experts": 3}, and is now {}' in refusal


def test_a_checkpoint_of_other_weights_is_not_called_damaged(own_run):
    shapes = Network(RunFolder(str(own_run)).read_manifest().spec).shapes
    with pytest.raises(UserError, match=r"differ in their weights, such as gate\."):
        Checkpoints(own_run / "checkpoints").weights_on_host(12, shapes | {"gate": shapes["output_bias"]})


def test_a_comparison_shows_that_one_file_had_other_code(command, own_run, tmp_path):
    edited = shutil.copytree(own_run, tmp_path / "edited")
    stored = json.loads((edited / "run.json").read_text())
    stored["model"]["block"]["fingerprint"] = "0" * 32
    (edited / "run.json").write_text(json.dumps(stored))
    command("report", own_run, edited, "-o", tmp_path / "page.html")
    assert "Block (00000000)" in (tmp_path / "page.html").read_text()


def test_a_leak_is_refused_before_training_unless_rows_are_not_packed(command, corpus, tmp_path):
    arguments = tiny_arguments(corpus, tmp_path / "run", block("Shift"))
    for name in ("train", "plan"):
        assert "cannot train on packed rows" in command(name, *arguments, status=2).err
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
    assert "depend on how records are batched" in command("plan", *arguments, "batch.packing=none").err

    launch = "output_dir=gs://b/run", "data.train=gs://b/c.txt", "--tpu=v5e-16", "--zone=z", "--project=p", "--dry-run"
    assert "cannot train on packed rows" in command("launch", *arguments, *launch, status=2).err


def test_launch_sends_the_code_of_both():
    files = config_files(tiny("gs://b/c", "gs://b/r", block("PostNorm"), f"objective.extra_loss={BLOCKS}:position"))
    [sent] = files.keys() - {"config.yaml"}
    assert files[sent] == BLOCKS.read_bytes()
    assert files["config.yaml"].decode().count(f" {sent}:") == 2


def test_the_extra_loss_is_the_mean_over_the_steps_real_tokens(corpus, finished, tmp_path):
    """It depends on no weight, so the task's loss stays that of a run without it."""
    extra_loss = f"objective.extra_loss={BLOCKS}:position", "objective.extra_loss_weight=0.5"
    config = tiny(corpus, tmp_path, *SHORT, *extra_loss, "batch.accumulate=2")
    mlm_tpu.train(config)
    expected = [
        (batch["positions"] + 1)[batch["segment_ids"] > 0].mean() for batch in islice(mlm_tpu.batches(config), 3)
    ]
    lines = metrics(tmp_path)
    assert [line["extra_loss"] for line in lines] == pytest.approx(expected)
    assert [line["task_loss"] for line in lines] == pytest.approx(losses(finished(*SHORT)), abs=1e-4)
    assert losses(tmp_path) == pytest.approx([line["task_loss"] + line["extra_loss"] / 2 for line in lines])
    assert losses(tmp_path, "validation") == pytest.approx(losses(finished(*SHORT), "validation"), abs=1e-4)
    with pytest.raises(UserError, match=r"objective\.extra_loss has other code"):
        mlm_tpu.train(config, {"objective.extra_loss": f"{BLOCKS}:first_channel"})


def test_plan_refuses_an_extra_loss_that_is_averaged_already(command, corpus, tmp_path):
    arguments = tiny_arguments(corpus, tmp_path, f"objective.extra_loss={BLOCKS}:averaged")
    assert "Return one value for each token" in command("plan", *arguments, status=2).err
