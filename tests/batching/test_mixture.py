import json
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlm_tpu
from mlm_tpu import UserError
from mlm_tpu.commands.evaluate import evaluate
from mlm_tpu.commands.plan import plan
from tests.batching.planners import numbered_sources, planner_of, records_of, windows_of
from tests.support import losses, metrics, sentences, tiny, write_lines


@given(
    sources=st.lists(st.tuples(st.integers(30, 200), st.integers(2, 62), st.floats(0.2, 1)), min_size=2, max_size=3),
    window=st.sampled_from([100, 10**6]),
    order=st.sampled_from([1, 2]),
)
def test_sources_get_their_shares_and_each_runs_through_its_records_in_turn(tokenizers, sources, window, order):
    counts, longest, shares = zip(*sources, strict=True)
    rng = np.random.default_rng(0)
    lengths_by_source = [rng.integers(1, most + 1, count) for count, most in zip(counts, longest, strict=True)]
    lengths = np.concatenate(lengths_by_source)
    owners = np.repeat(np.arange(len(counts)), counts)
    with windows_of(window):
        sources = numbered_sources(lengths_by_source)
        planner = planner_of(sources, tokenizers["bert"], order=order, shares=shares, max_length=64, tokens=2048)
    plans = [planner.plan(number) for number in range(planner.count_steps(Fraction(8)))]
    assert all(plan.rows.sums(lengths[records_of(plan)] + 2).max() <= plan.bucket.length for plan in plans)

    examples = np.concatenate([records_of(plan) for plan in plans])
    epochs = np.concatenate([plan.examples.epochs for plan in plans])
    tokens = np.bincount(owners[examples], lengths[examples])
    assert tokens / tokens.sum() == pytest.approx(np.array(shares) / sum(shares), abs=0.02)
    assert len(set(zip(examples, epochs, strict=True))) == len(examples)
    for source in range(len(counts)):
        assert np.ptp(np.bincount(examples, minlength=len(lengths))[owners == source]) <= 1


@pytest.fixture
def files(tmp_path):
    easy = [" ".join(["fox"] * n) for n in range(3, 43)]
    return write_lines(tmp_path / "varied.txt", sentences(300)), write_lines(tmp_path / "easy.txt", easy)


def weighted(files, weights):
    return json.dumps([{"path": str(file), "weight": weight} for file, weight in zip(files, weights, strict=True)])


@pytest.mark.slow
def test_a_mixture_resumes_exactly_and_scores_each_source(files, tmp_path):
    def config(folder, *overrides, weights=(1, 3)):
        return tiny(weighted(files, weights), tmp_path / folder, "data.holdout=0.1", *overrides)

    summary = mlm_tpu.train(config("whole"))
    mlm_tpu.train(config("parts", "train.steps=5"))
    with pytest.raises(UserError, match=r"weights of data.train were \[1.0, 3.0\]"):
        mlm_tpu.train(config("parts", weights=(1, 1)))
    mlm_tpu.train(mlm_tpu.load_config(tmp_path / "parts" / "config.yaml", ["train.steps=12"]))
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    last = metrics(tmp_path / "whole", "validation")[-1]
    assert last["loss/easy.txt"] < last["loss"] == summary["validation_loss"] < last["loss/varied.txt"]
    labels = [batch["labels"] for batch in mlm_tpu.batches(config("whole"), "validation")]
    assert evaluate(config("whole"), "validation")["targets"] == sum((some != -100).sum() for some in labels)


@pytest.mark.parametrize("packing", ["segments", "concat"])
def test_a_temperature_flattens_the_shares_and_plan_shows_each_sources_epochs(files, tmp_path, packing):
    def epochs(temperature):
        config = tiny(
            json.dumps(list(map(str, files))),
            tmp_path,
            f"data.temperature={temperature}",
            "train.epochs=1",
            f"batch={{packing: {packing}, buckets: auto, max_length: 64}}",
        )
        return plan(config)["source_epochs"]

    assert epochs(1) == {"varied.txt": 1, "easy.txt": 1}
    flat, root = (found["easy.txt"] / found["varied.txt"] for found in (epochs(1e6), epochs(2)))
    assert flat > 3
    assert root == pytest.approx(flat**0.5, rel=0.02)
