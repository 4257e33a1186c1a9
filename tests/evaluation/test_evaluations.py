"""`evaluations`, through the commands. The sequences are proteins, since every kind suits a protein model."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import transformers
from scipy.spatial.distance import cosine
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression, RidgeCV
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.commands.stages.evaluations import EvaluationRunner, load_evaluations
from mlm_tpu.models.spec import HeadSpec
from tests.evaluation import reference
from tests.evaluation.reference import AMINO_ACIDS, override, protein, write_table
from tests.hf import pytorch
from tests.hf.models import export, random_model
from tests.support import losses, metrics, sentences, shared_data, tiny, tiny_arguments, write_lines

RANDOM = random.Random(0)
WILD_TYPE = protein(24)
PROTEINS = [protein(24, seed) for seed in range(1, 121)]
PAIRS = [(*PROTEINS[index : index + 2], RANDOM.random()) for index in range(0, 40, 2)]
SUBSTITUTIONS = [f"{wild}{position}{RANDOM.choice(AMINO_ACIDS)}" for position, wild in enumerate(WILD_TYPE, 11)]
VARIANTS = [(variant, RANDOM.random()) for variant in [*SUBSTITUTIONS, ":".join(SUBSTITUTIONS[3:6])]]
CLASSES = [(text, min(text.count("A"), 2)) for text in PROTEINS]
NUMBERS = [(text, text.count("L") + RANDOM.random()) for text in PROTEINS]
SPLIT_CELLS = [("train", "")] * 70 + [("train", "True")] * 10 + [("test", "")] * 40


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluations")
    pairs = {"path": write_table(folder / "pairs.csv", "a,b,y", PAIRS), "column": "a", "pair": "b"}
    flip_rows = [(*row, *cells) for row, cells in zip(NUMBERS, SPLIT_CELLS, strict=True)]
    entries = {
        "pairs": {"kind": "minimal_pairs", **pairs},
        "sts": {"kind": "similarity", **pairs, "label": "y"},
        "scan": {
            "kind": "variants",
            "path": write_table(folder / "scan.csv", "mutant,2500", VARIANTS),
            "wild_type": str(write_lines(folder / "wild.fasta", [">wild", WILD_TYPE])),
            "column": "mutant",
            "label": "2500",
            "offset": 10,
        },
        "classes": {
            "kind": "linear_probe",
            "train": write_table(folder / "train.csv", "text,y", CLASSES[:80]),
            "path": write_table(folder / "test.csv", "text,y", CLASSES[80:]),
            "label": "y",
        },
        "numbers": {
            "kind": "linear_probe",
            "path": write_table(folder / "flip.csv", "sequence,target,set,validation", flip_rows),
            "label": "target",
            "split_column": ["set", "validation"],
        },
    }
    return {name: {"name": name, **entry} for name, entry in entries.items()}


@pytest.fixture(scope="module")
def model():
    network, weights, tokenizer = reference.protein_model()
    return network.spec, weights, tokenizer


def load(model, *entries):
    spec, _, tokenizer = model
    return load_evaluations(mlm_tpu.load_config("demo", [override(*entries)]).evaluations, spec, tokenizer)


def reference_scores(folder):
    theirs = pytorch.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    embeddings = dict(zip(PROTEINS, reference.embeddings(*theirs, PROTEINS), strict=True))
    likelihoods = dict(zip(PROTEINS[:40], reference.pseudo_log_likelihoods(*theirs, PROTEINS[:40]), strict=True))
    marginals = [reference.masked_marginal(*theirs, WILD_TYPE, variant, offset=10) for variant, _ in VARIANTS]

    def probe(estimator, rows, train_rows):
        features = np.array(list(embeddings.values()))
        features = (features - features[:train_rows].mean(0)) / features[:train_rows].std(0)
        labels = np.array([label for _, label in rows])
        return estimator.fit(features[:train_rows], labels[:train_rows]).predict(features[80:]), labels[80:]

    return {
        "pairs": np.mean([likelihoods[good] > likelihoods[bad] for good, bad, _ in PAIRS]),
        "sts": spearmanr([(1 - cosine(embeddings[a], embeddings[b]), label) for a, b, label in PAIRS]).statistic,
        "scan": spearmanr(marginals, [label for _, label in VARIANTS]).statistic,
        "classes": np.equal(*probe(LogisticRegression(max_iter=1000), CLASSES, 80)).mean(),
        "numbers": spearmanr(*probe(RidgeCV(np.logspace(-3, 6, 19)), NUMBERS, 70)).statistic,
    }


@pytest.mark.slow
def test_evaluate_gives_pytorchs_scores_without_training_data(model, entries, command, tmp_path):
    folder = export(tmp_path / "hf", *model)
    config = write_lines(tmp_path / "my.yaml", [f"model: {{init_from: {folder}}}", f"output_dir: {tmp_path}/run"])
    arguments = config, override(*entries.values())

    printed = json.loads(command("evaluate", *arguments, "--json").out)

    assert printed == {"step": 0, "evaluations": pytest.approx(reference_scores(folder), abs=1e-6)}
    for other in ("train", "plan", "prepare", "inspect"):
        assert "data.train is not set" in command(other, *arguments, status=2).err
    assert not (tmp_path / "run").exists()

    pytorch.load(folder).base_model.save_pretrained(folder)  # a backbone without a head
    assert "masked LM's head" in command("evaluate", *arguments, status=2).err
    bare = json.loads(command("evaluate", config, override(entries["sts"]), "--json").out)
    assert bare["evaluations"] == {"sts": printed["evaluations"]["sts"]}


def test_a_constant_prediction_has_no_score_and_an_overlong_text_has_one(model, entries, tmp_path):
    spec, weights, tokenizer = model
    long_pairs = write_table(tmp_path / "long.csv", "a,b,y", [(a * 4, b, label) for a, b, label in PAIRS[:3]])
    loaded = load(model, entries["sts"] | {"path": long_pairs}, entries["scan"], entries["numbers"])
    runner = EvaluationRunner(loaded, spec, reference.placement(), tokenizer)
    assert None not in runner.scores(1, weights).values()
    for step, value in enumerate([0, np.nan], 2):
        flat = {name: np.full_like(array, value) for name, array in weights.items()}
        assert runner.scores(step, flat) == dict.fromkeys(loaded)


def test_max_records_samples_the_whole_file(model, entries):
    loaded = load(model, entries["classes"] | {"max_records": 20}, entries["scan"] | {"max_records": 5})
    probe = loaded["classes"]
    assert len(probe.train_texts) == len(probe.scored_texts) == 20
    assert {PROTEINS.index(text) // 20 for text in probe.train_texts} == {0, 1, 2, 3}
    assert probe.train_labels == [str(dict(CLASSES)[text]) for text in probe.train_texts]
    positions = [variant.substitutions[0].position for variant in loaded["scan"].variants]
    assert loaded["scan"].labels == [VARIANTS[position - 1][1] for position in positions]


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("pairs", ["a,b", "MK,ML", "MK,"], r"line 3: the pair's second text is empty.\n.* set on_error=skip"),
        ("pairs", ["a,b", "MK,ML", "MK,*"], r"line 3: the tokenizer makes no token of '\*'"),
        ("pairs", ["a,c", "MK,ML"], "'b'"),
        ("sts", ["a,b,y", "MK,ML,1", "MK,MV,high"], "line 3: the label 'high' is not a finite number"),
        ("sts", ["a,b,y", "MK,ML,1", "MK,MV,1.0"], "2 scored row.* all have the same label"),
        ("scan", ["mutant,2500", f"{SUBSTITUTIONS[0]},"], "line 2: the label is empty"),
        ("scan", ["mutant,2500", "X11A,1"], "line 2: X11A, with the offset of 10, disagrees"),
        ("classes", ["text,y", "MK,1", "MK,7"], "line 3: no training row has the class '7'"),
        ("numbers", ["sequence,target,set,validation", "MK,0.5,train,"], "marks no row as test or validation"),
        ("numbers", ["sequence,target,set,validation", *["M,.5,train,"] * 2, "M,NA,train,", "M,1,test,"], "line 4"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(model, entries, tmp_path, name, lines, message):
    with pytest.raises(UserError, match=f"^Evaluation {name}: .*{message}"):
        load(model, entries[name] | {"path": str(write_lines(tmp_path / "bad.csv", lines))})


def test_rows_with_empty_cells_can_be_skipped(model, entries, tmp_path, capsys):
    file = write_lines(tmp_path / "gaps.csv", ["a,b", "MK,ML", ",MV"])
    assert load(model, entries["pairs"] | {"path": str(file), "on_error": "skip"})["pairs"].good == ["MK"]
    assert "1 bad row(s) of path are skipped" in capsys.readouterr().err


def test_a_kind_that_does_not_suit_the_model_is_refused(model, entries, tokenizers):
    spec, _, tokenizer = model
    classifier = replace(spec, head=HeadSpec("classification", ("a", "b"))), None, tokenizer
    for name in ("pairs", "scan"):
        with pytest.raises(UserError, match="masked LM's head"):
            load(classifier, entries[name])
    assert load(classifier, entries["sts"])
    network, *rest = random_model("bert", tokenizers)
    with pytest.raises(UserError, match="one token for each residue"):
        load((network.spec, *rest), entries["scan"])


def test_plan_makes_the_checks(corpus, entries, command, tmp_path):
    arguments = tiny_arguments(corpus, tmp_path, "model.arch=t5", override(entries["pairs"]))
    assert "Evaluation pairs: Scoring minimal pairs needs a masked LM" in command("plan", *arguments, status=2).err


def test_flips_file_serves_as_both_splits(model):
    path = str(shared_data("labelled/flip_gb1/three_vs_rest.csv"))
    entry = {"name": "gb1", "kind": "linear_probe", "path": path, "label": "target", "split_column": "set"}
    probe = load(model, entry)["gb1"]
    assert (len(probe.train_texts), len(probe.scored_texts)) == (2990, 5743)
    assert probe.train_labels[:2] == [1.0, 1.4459050863]


@pytest.mark.slow
def test_they_are_logged_and_change_nothing_in_training(corpus, finished, command, tmp_path):
    texts = [text for text in sentences(200, seed=1) if text.count(".") == 1]
    rows = [
        (a, b, len(a) / 7, "otter" in a, ("train", "test")[len(b) % 2])
        for a, b in zip(texts, texts[1:] + texts[:1], strict=True)
    ]
    table = {"path": write_table(tmp_path / "a.csv", "a,b,number,class,set", rows), "column": "a"}
    evaluations = override(
        {"name": "pairs", "kind": "minimal_pairs", **table, "pair": "b", "max_records": 5},
        {"name": "sts", "kind": "similarity", **table, "pair": "b", "label": "number"},
        {"name": "probe", "kind": "linear_probe", **table, "label": "class", "split_column": "set"},
    )
    run = shutil.copytree(finished(), tmp_path / "run")
    for later in ("checkpoints/8", "checkpoints/12", "hf"):  # It resumes from step 4, and gains the evaluations.
        shutil.rmtree(run / later)

    printed = command("train", *tiny_arguments(corpus, run, evaluations)).out

    for split in ("train", "validation"):
        assert losses(run, split) == losses(finished(), split)
    scores = json.loads((run / "summary.json").read_text())["evaluations"]
    assert list(scores) == ["pairs", "sts", "probe"]
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for name, score in scores.items():
        assert metrics(run, name)[1:] == [{"step": 12, "split": name, "score": score}]
        assert [event.step for event in board.Scalars(f"{name}/score")] == [8, 12]
        assert f"step 12  {name} score {score:.4f}" in printed
        assert f"At step 12, {name} score {score:.4f}" in (run / "report.html").read_text()
    evaluated = json.loads(command("evaluate", *tiny_arguments(corpus, run, evaluations), "--json").out)
    assert (evaluated["loss"], evaluated["evaluations"]) == (pytest.approx(losses(run, "validation")[-1]), scores)
    assert mlm_tpu.load_config(run / "config.yaml").evaluations == tiny(corpus, run, evaluations).evaluations


@pytest.mark.slow
def test_they_run_without_a_validation_split(entries, command, tmp_path):
    corpus = write_lines(tmp_path / "proteins.txt", PROTEINS)
    small = ["tokenizer.source=protein", "batch.buckets=[32]", "model.layers=1", "data.holdout=0", "train.steps=5"]
    arguments = tiny_arguments(corpus, tmp_path / "run", *small, override(entries["scan"]))

    command("train", *arguments)

    lines = metrics(tmp_path / "run", "scan")
    assert [line["step"] for line in lines] == [4, 5]
    assert command("evaluate", *arguments).out == f"step 5  scan score {lines[-1]['score']:.4f}\n"
