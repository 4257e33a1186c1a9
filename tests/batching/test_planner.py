from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlm_tpu.batching import epoch_sampler
from mlm_tpu.batching.buckets import choose_buckets
from mlm_tpu.batching.epoch_sampler import EpochSampler
from mlm_tpu.batching.packing import SizeTable
from mlm_tpu.batching.planner import BatchPlanner
from mlm_tpu.config.schema import BatchConfig
from tests.support import task_for


def planner_of(lengths, tokenizer, seed=0, **batch):
    batch = BatchConfig(**batch)
    sizes, sampler = SizeTable(task_for(tokenizer), batch.max_length), EpochSampler(np.array(lengths), batch.tokens)
    buckets = choose_buckets(sampler.typical_histogram(), sizes, batch)
    return BatchPlanner(sampler, sizes, buckets, seed, share_rows=batch.packing == "segments")


@given(
    lengths=st.lists(st.integers(1, 62), min_size=1, max_size=150),
    arch=st.sampled_from(["bert", "t5"]),
    packing=st.sampled_from(["segments", "none"]),
    buckets=st.sampled_from(["auto", (64,), (2, 16, 40, 64)]),
    tokens=st.integers(64, 700),
    window=st.sampled_from([7, 10**6]),
)
def test_every_example_is_seen_once_an_epoch_and_fits_its_row(tokenizers, lengths, arch, window, **batch):
    with mock.patch.multiple(epoch_sampler, MIN_WINDOW_EXAMPLES=window, MIN_WINDOW_BATCHES=1):
        planner = planner_of(lengths, tokenizers[arch], max_length=64, **batch)
    inputs, targets = task_for(tokenizers[arch]).sizes(np.array(lengths))
    for epoch in (0, 3):
        plans = [planner.plan(epoch * planner.steps_per_epoch + step) for step in range(planner.steps_per_epoch)]
        assert sorted(np.concatenate([plan.examples for plan in plans])) == list(range(len(lengths)))
        for plan in plans:
            assert len(plan.examples)
            assert len(plan.rows.lengths) == batch["tokens"] // plan.bucket.length
            for row in np.split(plan.examples, plan.rows.ends):
                assert inputs[row].sum() <= plan.bucket.length
                assert targets[row].sum() <= plan.bucket.targets
                assert batch["packing"] == "segments" or len(row) <= 1
        assert planner.packing_efficiency == inputs.sum() / sum(plan.bucket.rows * plan.bucket.length for plan in plans)


def test_a_batch_depends_on_its_number_and_the_seed_alone(tokenizers):
    lengths = np.random.default_rng(0).integers(1, 60, 500)
    first, second, other = (planner_of(lengths, tokenizers["bert"], s, max_length=64, tokens=256) for s in (1, 1, 2))
    in_order = [first.plan(number).examples.tolist() for number in range(200)]
    assert [second.plan(number).examples.tolist() for number in (199, 3, 120)] == [in_order[n] for n in (199, 3, 120)]
    assert other.plan(0).examples.tolist() != in_order[0]
    assert len(set(map(frozenset, in_order))) == 200


def test_windows_draw_from_the_whole_corpus_anew_each_epoch(monkeypatch):
    monkeypatch.setattr(epoch_sampler, "MIN_WINDOW_EXAMPLES", 1000)
    sampler = EpochSampler(np.full(10_000, 8), 64)
    first, again = sampler.sample(0, 0, 0)[0], sampler.sample(0, 1, 0)[0]
    assert np.bincount(first // 1000).min() > 60
    assert 60 < len(np.intersect1d(first, again)) < 140


@pytest.mark.parametrize(
    ("lengths", "max_length", "expected"),
    [
        ([126, 254, 510] * 400, 512, [128, 256, 512]),
        ([126, 254, 510, 1022, 2046] * 400, 2048, [256, 512, 1024, 2048]),
        ([30] * 4000, 512, [128]),
        ([30] * 4000 + [500], 512, [128, 512]),
        ([68] * 4000, 512, [512]),  # One to a row would leave 128 half empty.
        ([40, 190] * 400, 192, [192]),
    ],
)
def test_automatic_buckets_are_the_halvings_that_the_corpus_fills(tokenizers, lengths, max_length, expected):
    planner = planner_of(lengths, tokenizers["bert"], max_length=max_length, tokens=4096)
    assert [bucket.length for bucket in planner.batches_by_bucket] == expected


def test_without_packing_the_buckets_follow_the_histogram(tokenizers):
    planner = planner_of([28, 90, 300] * 500, tokenizers["bert"], packing="none", tokens=4096)
    assert [bucket.length for bucket in planner.buckets] == [32, 96, 304]
