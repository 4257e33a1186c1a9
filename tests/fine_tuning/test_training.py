"""Every task from labelled files to an export, which PyTorch and the metrics' libraries then score again."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import seqeval.metrics
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer
from safetensors.numpy import load_file
from scipy.stats import spearmanr
from sklearn.metrics import f1_score

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.models.heads.objectives import objective_for
from mlm_tpu.training import trainer
from tests.fine_tuning import labelled
from tests.pod import patches
from tests.pod.processes import Pod, run
from tests.support import COMMAND, contents, losses, metrics, plan_for, write_lines
from tests.tpu.test_compiler import with_libtpu
from tests.tpu.test_without_libtpu import GIB, TpuPlacement

pytestmark = pytest.mark.slow
each_case = pytest.mark.parametrize("case", labelled.CASES)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def assert_same_scores(found, expected):
    assert found.pop("split") == expected.pop("split")
    assert found == pytest.approx(expected, rel=1e-4)


def sequence_logits(export, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(export)
    logits = [model(**tokenizer(row["text"], row.get("second"), return_tensors="pt")).logits for row in rows]
    return torch.cat(logits), model.config.id2label


def rescore_pairs(export, rows):
    logits, names = sequence_logits(export, rows)
    assert list(names.values()) == ["animal", "person", "thing"]
    labels = torch.tensor([list(names.values()).index(row["label"]) for row in rows])
    return {
        "accuracy": (logits.argmax(1) == labels).double().mean(),
        "f1": f1_score(labels, logits.argmax(1), average="macro"),
        "loss": torch.nn.functional.cross_entropy(logits, labels),
    }


def rescore_several_labels(export, rows):
    logits, names = sequence_logits(export, rows)
    labels = torch.tensor([[name in row["label"] for name in names.values()] for row in rows])
    return {
        "f1": f1_score(labels, logits > 0, average="macro"),
        "loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.float()),
    }


def rescore_numbers(export, rows):
    logits, _ = sequence_logits(export, rows)
    labels = torch.tensor([row["label"] for row in rows])
    return {"spearman": spearmanr(labels, logits[:, 0]).statistic, "loss": (logits[:, 0] - labels).square().mean()}


def rescore_tags(export, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    model = transformers.AutoModelForTokenClassification.from_pretrained(export)
    found = []
    word_losses = []
    for row in rows:
        encoded = tokenizer(row["text"], is_split_into_words=True, return_tensors="pt")
        logits = model(**encoded).logits[0, [encoded.word_ids().index(word) for word in range(len(row["text"]))]]
        found.append([model.config.id2label[tag] for tag in logits.argmax(1).tolist()])
        labels = torch.tensor([model.config.label2id[tag] for tag in row["label"]])
        word_losses.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none"))
    return {
        "f1": seqeval.metrics.f1_score([row["label"] for row in rows], found),
        "loss": torch.cat(word_losses).mean(),
    }


def rescore_texts(export, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(export)
    inputs = tokenizer([f"a {row['text']}" for row in rows], padding=True, return_tensors="pt")
    labels = tokenizer([row["label"][0] for row in rows], padding=True, truncation=True, max_length=12)
    labels = torch.tensor(labels.input_ids).masked_fill(torch.tensor(labels.attention_mask) == 0, -100)
    texts = tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)
    scorer = RougeScorer(["rouge1"], use_stemmer=True)
    rouge = [
        max(scorer.score(target, text)["rouge1"].fmeasure for target in row["label"])
        for row, text in zip(rows, texts, strict=True)
    ]
    return {"rouge1": np.mean(rouge), "loss": model(**inputs, labels=labels).loss}


RESCORE = {
    "pairs": rescore_pairs,
    "several labels": rescore_several_labels,
    "numbers": rescore_numbers,
    "tags": rescore_tags,
    "texts": rescore_texts,
}


@each_case
@torch.no_grad()
def test_a_task_is_learned_and_pytorch_gives_its_export_our_scores(fine_tuned, case):
    folder = fine_tuned(case)
    theirs = RESCORE[case](folder / "hf", labelled.rows(case, 40, seed=1))
    ours = summary(folder)
    for name, value in theirs.items():
        assert ours[f"validation_{name}"] == pytest.approx(float(value), rel=1e-3, abs=1e-5), name
        assert metrics(folder, "validation")[-1][name] == ours[f"validation_{name}"]
    assert next(iter(theirs.values())) > 0.8  # A model that ignores its input gets under 0.5.
    assert ours["train_programs"] == 1


def score_predictions(case, rows, predictions):
    """The name and value of the case's first metric."""
    labels = [row["label"] for row in rows]
    if case == "numbers":
        return "spearman", spearmanr(labels, predictions).statistic
    if case == "tags":
        return "f1", seqeval.metrics.f1_score(labels, predictions)
    pairs = list(zip(labels, predictions, strict=True))
    if case == "texts":
        scorer = RougeScorer(["rouge1"], use_stemmer=True)
        return "rouge1", np.mean([scorer.score_multi(*pair)["rouge1"].fmeasure for pair in pairs])
    return "accuracy", np.mean([label == prediction for label, prediction in pairs])


@each_case
def test_predict_gives_the_scores_of_validation(fine_tuned, case):
    rows = labelled.rows(case, 40, seed=1)
    pairs = [row["second"] for row in rows] if case == "pairs" else None
    lines = mlm_tpu.load_model(fine_tuned(case)).predict([row["text"] for row in rows], pairs)
    name, value = score_predictions(case, rows, [line["prediction"] for line in lines])
    assert value == pytest.approx(summary(fine_tuned(case))[f"validation_{name}"], rel=1e-3)


def test_predict_reads_the_runs_columns_and_refuses_a_file_without_pairs(fine_tuned, command, tmp_path):
    folder = fine_tuned("pairs")
    rows = labelled.rows("pairs", 40, seed=1)
    file = labelled.write_rows(tmp_path / "a.jsonl", rows)
    hook = write_lines(tmp_path / "hook.py", ["def drop_otters(text):", "    return None if 'otter' in text else text"])
    printed = command("predict", folder, file, f"data.transform={hook}:drop_otters")
    assert "the pair in the column 1 ('second')" in printed.err
    predictions = [json.loads(line)["prediction"] for line in printed.out.splitlines()]
    has_otter = ["otter" in row["text"] + row["second"] for row in rows]
    assert any(has_otter)
    assert [prediction is None for prediction in predictions] == has_otter

    singles = labelled.write_rows(tmp_path / "b.jsonl", [{"text": row["text"]} for row in rows])
    for model in (folder, folder / "hf"):
        assert "fine-tuned on pairs" in command("predict", model, singles, status=2).err


@each_case
def test_the_step_is_lowered_for_a_tpu_in_bfloat16(model_and_data, case, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "Placement", TpuPlacement)
    plan = plan_for(labelled.config(*model_and_data(case), tmp_path))
    on_tpu = trainer.build_trainer(plan.spec, objective_for(plan.spec), plan.config, jax.devices(), 16 * GIB)
    batch = {name: array[None] for name, array in plan.loader.batch(0).items()}
    traced = trainer.train_step_compiler(on_tpu).step.trace(on_tpu.state_shapes, batch)
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    matmul_dtypes = re.findall(r"dot_general .* : \(tensor<[\dx]+(\w+)>", program)
    assert matmul_dtypes.count("bf16") > matmul_dtypes.count("f32")


@each_case
def test_the_step_compiles_for_a_slice(model_and_data, case, tmp_path):
    arguments = labelled.arguments(*model_and_data(case), tmp_path, "mesh.fsdp=2")
    plan = json.loads(with_libtpu(*COMMAND, "plan", *arguments, "--tpu=v5e-8", "--json").stdout)
    assert (plan["devices"], plan["fits"]) == (8, True)


def test_a_killed_run_resumes_bit_for_bit(model_and_data, fine_tuned, tmp_path):
    """From its own config.yaml, and when the model that it started from is gone."""
    case, model, data = model_and_data("tags")
    copy = shutil.copytree(model, tmp_path / "model")
    arguments = labelled.arguments(case, copy, data, tmp_path)
    with Pod([*arguments, "train.save_every=10"], patches=[patches.hang_after_step_13]) as pod:
        pod.wait_until(lambda: (tmp_path / "checkpoints" / "10").exists() and "step 13 " in pod.output())
    shutil.rmtree(copy)
    mlm_tpu.train(mlm_tpu.load_config(tmp_path / "config.yaml", ["train.save_every=1000"]))
    undisturbed = fine_tuned("tags")
    assert contents(tmp_path / "hf") == contents(undisturbed / "hf")
    assert losses(tmp_path) == losses(undisturbed)
    assert metrics(tmp_path, "validation") == metrics(undisturbed, "validation")


def test_two_hosts_with_sharded_weights_train_and_score_as_one_does(model_and_data, fine_tuned, command, tmp_path):
    overrides = "train.steps=30", "optimizer.decay_steps=120"
    arguments = labelled.arguments(*model_and_data("several labels"), tmp_path, *overrides)
    run([*arguments, "mesh.fsdp=2"], hosts=2)
    assert losses(tmp_path)[:8] == pytest.approx(losses(fine_tuned("several labels"))[:8], abs=1e-4)
    alone = json.loads(command("evaluate", *arguments, "--json").out)
    assert alone["f1"] > 0
    assert_same_scores(alone, metrics(tmp_path, "validation")[-1])


def test_two_hosts_with_sharded_weights_generate_as_one_does(model_and_data, fine_tuned):
    arguments = labelled.arguments(*model_and_data("texts"), fine_tuned("texts"))
    printed, _ = run([*arguments, "mesh.fsdp=2", "--json"], hosts=2, command="evaluate")
    scores = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    assert_same_scores(scores, metrics(fine_tuned("texts"), "validation")[-1])


def test_the_best_metric_chooses_the_export_and_stops_early_and_a_frozen_backbone_stays(
    model_and_data, fine_tuned, command, tmp_path
):
    """It starts from a run with its head. A learning rate that grows and grows then makes that worse."""
    case, _, data = model_and_data("numbers")
    start = fine_tuned(case)
    schedule = "optimizer={lr: 300, warmup_steps: 1000, weight_decay: 0.1}"
    stopping = "train={eval_every: 2, best_metric: pearson, early_stopping_patience: 3}"
    given = (case, start, data, tmp_path, "model.freeze_backbone=true", schedule, stopping)
    printed = command("train", *labelled.arguments(*given)).out

    pearson = {line["step"]: line["pearson"] for line in metrics(tmp_path, "validation") if line["pearson"]}
    result = summary(tmp_path)
    assert result["exported_step"] == max(pearson, key=pearson.get) == result["steps"] - 6
    assert result["validation_pearson"] == max(pearson.values())
    assert "Newly initialised" not in printed
    best = result["exported_step"]
    assert f"The best step, {best}, is exported. At step {best}, validation" in (tmp_path / "report.html").read_text()
    assert json.loads(command("evaluate", *labelled.arguments(*given), "--json").out)["step"] == result["exported_step"]
    before, after = (load_file(folder / "hf" / "model.safetensors") for folder in (start, tmp_path))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith("classifier.")}

    with pytest.raises(UserError, match=r"train\.best_metric was \"pearson\""):
        mlm_tpu.train(labelled.config(*given, "train.best_metric=spearman"))


def test_evaluate_takes_a_runs_config_and_warns_if_its_pairs_are_missing(fine_tuned, command):
    folder = fine_tuned("pairs")
    assert f"{folder}/config.yaml" in command("evaluate", folder, status=2).err
    printed = command("evaluate", folder / "config.yaml", "data.pair=null")
    assert "fine-tuned on pairs, and is scored on single texts" in printed.err


def test_evaluate_refuses_a_model_whose_head_would_be_random(model_and_data, command, tmp_path):
    printed = command("evaluate", *labelled.arguments(*model_and_data("pairs"), tmp_path), status=2)
    assert "no trained head for these labels" in printed.err
