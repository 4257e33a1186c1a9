import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.commands.evaluate import evaluate
from mlm_tpu.commands.export import export_run
from mlm_tpu.distributed import memory
from mlm_tpu.training.checkpoints import Checkpoints
from mlm_tpu.training.compiling import record_compilations
from tests.hf import pytorch
from tests.support import ONE_BUCKET, contents, losses, metrics, sentences, tiny, tiny_arguments, write_lines


@pytest.fixture(scope="module", params=["bert", pytest.param("t5", marks=pytest.mark.slow)])
def run(request, corpus, tmp_path_factory):
    """A finished run with dropout: its folder, its summary, and its config for any folder."""
    folder = tmp_path_factory.mktemp(request.param)

    def config(*overrides, folder=folder):
        return tiny(corpus, folder, f"model.arch={request.param}", "model.dropout=0.1", *overrides)

    return folder, mlm_tpu.train(config()), config


@pytest.fixture
def bert(finished):
    return finished()


@pytest.fixture
def no_compiling():
    with record_compilations(("",)) as compiled:
        yield
    assert not compiled


def test_a_run_leaves_what_the_docs_promise(run):
    folder, summary, config = run
    assert summary == json.loads((folder / "summary.json").read_text())
    assert (summary["steps"], summary["buckets"], summary["train_programs"]) == (12, [32, 64], 2)
    assert [line["step"] for line in metrics(folder)] == list(range(1, 13))
    assert [line["step"] for line in metrics(folder, "validation")] == [4, 8, 12]
    assert losses(folder, "validation")[0] > losses(folder, "validation")[-1] == summary["validation_loss"]
    real = [int((batch["segment_ids"] > 0).sum()) for batch, _ in zip(mlm_tpu.batches(config()), range(12))]  # noqa: B905
    assert [line["tokens"] for line in metrics(folder)] == np.cumsum(real).tolist()
    assert b"validation/loss" in next((folder / "tensorboard").iterdir()).read_bytes()


@pytest.mark.slow
def test_the_report_stands_alone_and_keeps_corpus_text_as_text(command, tmp_path):
    corpus = write_lines(tmp_path / "<b>$a$.txt", [f"<script>{line}" for line in sentences(400)])
    sources = json.dumps([{"path": str(corpus)}, {"path": str(write_lines(tmp_path / "b.txt", sentences(9, 1)))}])
    mlm_tpu.train(tiny(sources, tmp_path / "run", "tokenizer.kind=bpe", "train.steps=4", ONE_BUCKET))
    page = (tmp_path / "run" / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "validation/&lt;b&gt;$a$.txt" in page
    assert not re.search(r"<script|<b>|src=|href=\"[^#]", page)
    for name in ("report.html", "summary.json"):  # As in the middle of a run.
        (tmp_path / "run" / name).unlink()
    command("report", tmp_path / "run")
    assert "Step 4 of 4" in (tmp_path / "run" / "report.html").read_text()


def test_pytorch_scores_the_export_at_the_reported_loss(run):
    folder, summary, config = run
    model, total, targets = pytorch.load(folder / "hf"), 0, 0
    for batch in mlm_tpu.batches(config(), split="validation", format="hf"):
        count = (batch["labels"] != -100).sum()
        total += model(**{name: torch.from_numpy(array) for name, array in batch.items()}).loss.item() * count
        targets += count
    assert total / targets == pytest.approx(summary["validation_loss"], abs=1e-4)
    assert summary["parameters"] == model.num_parameters()


def test_resuming_gives_the_same_losses_bit_for_bit(run, tmp_path):
    folder, _, config = run
    mlm_tpu.train(config("train.steps=5", folder=tmp_path))
    with (tmp_path / "metrics.jsonl").open("a") as stream:  # As a kill between two checkpoints leaves things.
        stream.write('{"step": 6, "split": "train", "loss": 0}\n{"step": 7, "spl')
    (tmp_path / "checkpoints" / "8.orbax-checkpoint-tmp").mkdir()
    assert mlm_tpu.train(config(folder=tmp_path))["train_programs"] == 2
    assert losses(tmp_path) == losses(folder)
    assert contents(tmp_path / "hf") == contents(folder / "hf")


def test_an_ended_run_is_left_as_it_is_by_its_own_resolved_config(run, no_compiling):
    folder, summary, _ = run
    before = contents(folder)
    assert mlm_tpu.train(mlm_tpu.load_config(folder / "config.yaml")) == summary
    assert contents(folder) == before


@pytest.mark.slow
def test_evaluation_is_the_same_at_any_batch_size(run):
    folder, summary, config = run
    for overrides in (["batch.tokens=64"], ["batch.tokens=4000", "batch.accumulate=3", "seed=5"]):
        scores = evaluate(config(*overrides), "validation")
        assert scores["loss"] == pytest.approx(summary["validation_loss"], abs=1e-5)
        assert scores["targets"] == metrics(folder, "validation")[-1]["targets"]


@pytest.mark.slow
def test_continued_pretraining_starts_from_the_export(run, corpus, tmp_path):
    folder, summary, _ = run
    source = shutil.copytree(folder / "hf", tmp_path / "source")
    config = tiny(corpus, tmp_path / "run", f"model.init_from={source}", "train.steps=1", "optimizer.lr=0")
    assert evaluate(config, "validation")["loss"] == pytest.approx(summary["validation_loss"], abs=1e-5)
    mlm_tpu.train(config)
    before, after = (load_file(path / "hf" / "model.safetensors") for path in (folder, tmp_path / "run"))
    np.testing.assert_equal(after, before)
    shutil.rmtree(source)  # The run needs it no longer.
    assert mlm_tpu.train(mlm_tpu.load_config(tmp_path / "run" / "config.yaml", ["train.steps=2"]))["steps"] == 2


@pytest.mark.slow
def test_accumulation_and_profiling_change_no_loss(bert, corpus, tmp_path):
    mlm_tpu.train(tiny(corpus, tmp_path, "batch.accumulate=3", "train.profile_steps=[3,4]"))
    assert len(list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1
    assert losses(tmp_path) == pytest.approx(losses(bert), abs=1e-4)


@pytest.mark.slow
def test_a_run_resumes_with_other_settings_for_speed(bert, corpus, tmp_path):
    mlm_tpu.train(tiny(corpus, tmp_path, "train.steps=5"))
    mlm_tpu.train(tiny(corpus, tmp_path, "model.scan=false", "model.remat=full", "model.attention=xla"))
    assert losses(tmp_path) == pytest.approx(losses(bert), abs=1e-4)


@pytest.mark.slow
def test_automatic_accumulation_takes_more_microbatches_where_memory_is_short(
    bert, corpus, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(memory, "device_limit", lambda: 2_400_000)
    mlm_tpu.train(tiny(corpus, tmp_path))
    assert int(re.search(r"(\d+) microbatches per step", capsys.readouterr().err)[1]) > 1
    assert losses(tmp_path) == pytest.approx(losses(bert), abs=1e-4)


@pytest.mark.slow
def test_early_stopping_keeps_and_exports_the_best_step(tmp_path):
    # The more it learns of one word, the worse it does on another.
    train = write_lines(tmp_path / "train.txt", ["a " * 20] * 60 + ["b"])
    other = write_lines(tmp_path / "other.txt", ["b " * 20])
    overrides = f"data.validation={other}", f"data.test={other}", "train.early_stopping_patience=3", "train.steps=40"
    config = tiny(train, tmp_path / "run", *overrides, "train.save_total_limit=2", "train.eval_every=3")
    summary, folder = mlm_tpu.train(config), tmp_path / "run"
    assert (summary["steps"], summary["exported_step"]) == (12, 3)
    assert summary["validation_loss"] == min(losses(folder, "validation")) == losses(folder, "test")[0]
    assert Checkpoints(folder / "checkpoints").steps() == [3, 8, 12]
    assert mlm_tpu.train(config) == summary
    (folder / "summary.json").unlink()
    assert mlm_tpu.load_model(folder).fill("a [MASK]") == mlm_tpu.load_model(folder / "hf").fill("a [MASK]")

    assert export_run(str(folder), str(tmp_path / "best"), "best") == [3]
    assert export_run(str(folder), str(tmp_path / "last"), None) == [12]
    assert contents(tmp_path / "best") == contents(folder / "hf") != contents(tmp_path / "last")
    with pytest.raises(UserError, match="one of 3, 8, 12"):
        export_run(str(folder), str(tmp_path / "other"), "4")
    with pytest.raises(UserError, match="not an empty folder"):
        export_run(str(folder), str(tmp_path / "best"), None)


@pytest.mark.slow
def test_one_record_trains_for_three_epochs_without_validation_and_says_so(tmp_path, capsys):
    config = tiny(
        write_lines(tmp_path / "one.txt", sentences(1)), tmp_path, "train.steps=null", "optimizer.warmup_steps=9"
    )
    summary = mlm_tpu.train(config)
    assert (summary["steps"], summary["validation_loss"]) == (3, None)
    printed = capsys.readouterr().err
    assert "without validation" in printed
    assert "outlasts the run" in printed


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.width=64", "model.width was 32, and is now 64"),
        ("seed=1", "seed was 0"),
        ("batch.tokens=640", "batch.tokens was 320"),
        ("tokenizer.vocab_size=300", "tokenizer.vocab_size was 330"),
        ("objective.rate=0.3", "objective.rate was 0.15"),
        ("data.max_records=50", "data.train holds other records"),
        ("optimizer.lr=0.5", "has ended: optimizer.lr was 0.01"),
        ("train.steps=3", "past the 3 steps"),
    ],
)
@pytest.mark.slow
def test_another_run_in_the_folder_is_refused_and_untouched(bert, corpus, no_compiling, override, message):
    before = contents(bert)
    with pytest.raises(UserError, match=f"(?s){message}.*--restart"):
        mlm_tpu.train(tiny(corpus, bert, override))
    assert contents(bert) == before


@pytest.mark.slow
def test_restart_sets_the_earlier_run_aside_whole(bert, corpus, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "run")
    inside = shutil.copy(corpus, folder / "corpus.txt")
    with pytest.raises(UserError, match="does not divide"):
        mlm_tpu.train(tiny(inside, folder, "model.heads=5"), restart=True)
    assert not (folder / "earlier").exists()
    assert mlm_tpu.train(tiny(inside, folder, "train.steps=2"), restart=True)["steps"] == 2
    assert contents(folder / "earlier" / "1") | {".lock": b""} == contents(bert)
    assert len(losses(folder)) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train={tmp}/absent.txt"], "no file is found"),
        (["data.validation={tmp}/empty.txt"], "data.validation is empty"),
        (["model.heads=5"], "does not divide model.width"),
        (["model.head_dim=8"], "only t5 may"),
        (["tokenizer.source={tmp}/t5"], "no mask token"),
        (["model.arch=t5", "tokenizer.source={bert}/tokenizer"], "sentinels"),
        (["model.arch=t5", "tokenizer.extra_ids=1"], "sentinels"),
        (["model.init_from={bert}/hf", "batch.buckets=[128]"], "has positions for 64 tokens"),
        (["model.init_from={bert}/hf", "model.layers=3"], "model.init_from has 2"),
        (["model.init_from={bert}/hf", "objective.mean_noise_span_length=2"], "no effect"),
        (["model.init_from={bert}/hf", "tokenizer.source={tmp}/roberta"], "embedding rows"),
        (["data.holdout=0", "train.early_stopping_patience=1"], "needs validation"),
        (["train.platform=tpu"], "JAX finds only: 1 x cpu"),
        (["output_dir={tmp}"], "holds config.yaml, which is not from a run"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_refused_before_any_compiling(
    bert, corpus, tokenizers, tmp_path, no_compiling, overrides, message
):
    for name in ("empty.txt", "config.yaml"):
        (tmp_path / name).touch()
    for arch in ("t5", "roberta"):
        tokenizers[arch].save(tmp_path / arch)
    with pytest.raises(UserError, match=message):
        mlm_tpu.train(tiny(corpus, tmp_path / "run", *(item.format(tmp=tmp_path, bert=bert) for item in overrides)))
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.slow
def test_a_loss_over_no_targets_is_null_everywhere(command, corpus, tmp_path):
    hook = ["def hide(row, rng, tokenizer):", "    row['labels'][:] = -100", "    return row"]
    overrides = f"objective.collate={write_lines(tmp_path / 'hook.py', hook)}:hide", f"data.test={corpus}"
    arguments = tiny_arguments(corpus, tmp_path / "run", *overrides, "train.early_stopping_patience=1", ONE_BUCKET)
    printed = command("train", *arguments)
    assert "Step 1 has no targets" in printed.err
    assert "The validation split has no targets" in printed.err
    assert "perplexity" not in printed.out

    folder = tmp_path / "run"
    assert {*losses(folder), *losses(folder, "validation"), *losses(folder, "test")} == {None}
    summary = json.loads((folder / "summary.json").read_text())
    assert [summary[name] for name in ("validation_loss", "validation_accuracy", "test_loss")] == [None] * 3
    assert "| loss |" not in (folder / "hf" / "README.md").read_text()
    assert "validation without a score" in (folder / "report.html").read_text()
    scores = json.loads(command("evaluate", *arguments, "--json").out)
    assert (scores["loss"], scores["perplexity"], scores["targets"]) == (None, None, 0)
    assert "without a score" in command("evaluate", *arguments).out
