"""Batch order 2 with its real constants, on corpora of many windows. The blocks are small, so that this is quick."""

from fractions import Fraction
from itertools import count
from unittest import mock

import numpy as np
import pytest

from mlm_tpu import UserError
from mlm_tpu.batching.block_sampler import BlockSampler
from mlm_tpu.batching.examples import RecordCutter
from mlm_tpu.store.histograms import LengthHistogram
from mlm_tpu.store.records import Records
from tests.batching.planners import planner_of, records_of

BLOCK_RECORDS = 64
BLOCKS = 2560  # ten windows
BATCH = {"max_length": 512, "tokens": 8192}


class BlockSource:
    """Records of these lengths, in which every token is the number of its block. It notes which blocks are read."""

    def __init__(self, lengths, first_block=0):
        self._lengths = lengths.reshape(-1, BLOCK_RECORDS)
        self._first_block = first_block
        self.blocks = len(self._lengths)
        self.histogram = LengthHistogram.of(lengths)
        self.loaded = set()
        self.counted = set()

    def read_histogram(self, blocks):
        self.counted.update(blocks)
        return LengthHistogram.of(self._lengths[blocks])

    def load(self, blocks):
        self.loaded.update(blocks)
        tokens = [np.full(self._lengths[block].sum(), self._first_block + block, np.uint16) for block in blocks]
        return Records.end_to_end(tokens, self._lengths[blocks].ravel())


def document_lengths(blocks=BLOCKS):
    return np.random.default_rng(0).lognormal(4.5, 0.9, blocks * BLOCK_RECORDS).astype(int) + 1


def test_a_sorted_corpus_is_mixed_from_the_first_batch_and_anew_each_epoch(tokenizers):
    planner = planner_of([BlockSource(np.full(BLOCKS * BLOCK_RECORDS, 70))], tokenizers["bert"], **BATCH)
    assert planner.sampler.windows == 10
    assert len(np.unique(records_of(planner.plan(0)) * 8 // BLOCKS)) == 8

    def blocks_from(step):
        return np.unique(np.concatenate([records_of(planner.plan(step + number)) for number in range(40)]))

    first = blocks_from(0)
    again = blocks_from(len(planner.first_epoch()))
    assert np.bincount(first * 8 // BLOCKS).tolist() == [32] * 8
    assert 10 < len(np.intersect1d(first, again)) < 45


@pytest.mark.parametrize("arrange", [np.array, np.sort], ids=["shuffled", "sorted by length"])
def test_rows_are_full_and_the_estimated_steps_are_within_half_a_percent(tokenizers, arrange):
    lengths = document_lengths()
    planner = planner_of([BlockSource(arrange(lengths))], tokenizers["bert"], **BATCH)
    steps = len(planner.first_epoch())
    real_tokens = sum(planner.describe(number).real_tokens for number in range(steps))
    assert real_tokens == (lengths + 2 * -(-lengths // 510)).sum()
    assert real_tokens / (steps * BATCH["tokens"]) >= 0.99
    assert planner.sampler.windows > 8
    assert planner.count_steps(Fraction(1)) == pytest.approx(steps, rel=0.005)


def test_every_window_of_a_mixture_has_its_shares(tokenizers):
    sizes = [BLOCKS, 200, 1]
    first_blocks = np.cumsum([0, *sizes[:-1]])
    sources = [BlockSource(document_lengths(size), first) for size, first in zip(sizes, first_blocks, strict=True)]
    planner = planner_of(sources, tokenizers["bert"], shares=[0.6, 0.1, 0.3], **BATCH)
    tokens = np.zeros((4, len(sources)))  # by window
    number = 0
    while (window := planner.describe(number).cursor.window) < len(tokens):
        plan = planner.plan(number)
        np.add.at(tokens[window], np.searchsorted(first_blocks, records_of(plan), side="right") - 1, plan.lengths)
        number += 1
    np.testing.assert_allclose(tokens / tokens.sum(axis=1, keepdims=True), [[0.6, 0.1, 0.3]] * 4, atol=0.01)


def test_resuming_far_into_a_run_reads_a_few_windows_alone(tokenizers):
    lengths = document_lengths(4 * BLOCKS)
    step = 6000
    info = planner_of([BlockSource(lengths)], tokenizers["bert"], **BATCH).describe(step)
    assert info.cursor.window > 15

    source = BlockSource(lengths)
    planner = planner_of([source], tokenizers["bert"], **BATCH)
    planner.resume_from(info.cursor)
    assert planner.describe(step) == info
    assert len(source.loaded) <= 2 * 256  # this window and the next
    assert len(source.counted) <= 5 * 256  # the four that estimate an epoch, and this one


@pytest.mark.parametrize("packing", ["segments", "concat"])
def test_an_evaluation_has_the_same_examples_at_any_batch_size_and_source_by_source(tokenizers, packing):
    sources = [BlockSource(document_lengths(700) // 8 + 1), BlockSource(document_lengths(80) // 8 + 1, 700)]

    def examples(*planners):
        plans = [planner.plan(number) for planner in planners for number in planner.first_epoch()]
        rows = np.concatenate([np.stack([plan.examples.ids, records_of(plan), plan.lengths], 1) for plan in plans])
        return rows[np.lexsort(rows.T)]

    small, large = (
        planner_of(sources, tokenizers["t5"], is_training=False, packing=packing, max_length=512, tokens=tokens)
        for tokens in (2048, 65536)
    )
    by_source = [large.with_sampler(large.sampler.for_source(source)) for source in (0, 1)]
    expected = examples(small)
    assert large.sampler.windows == 3
    assert expected[:, 2].sum() == sum(source.histogram.tokens for source in sources)
    np.testing.assert_array_equal(examples(large), expected)
    np.testing.assert_array_equal(examples(*by_source), expected)


def test_a_window_whose_prefetch_failed_is_loaded_again_when_it_is_needed(tokenizers):
    source = BlockSource(document_lengths())
    expected = planner_of([source], tokenizers["bert"], **BATCH)
    step = next(number for number in count() if expected.describe(number).cursor.window == 1)

    flaky = BlockSource(document_lengths())
    outcomes = [mock.DEFAULT, UserError("an outage"), mock.DEFAULT, mock.DEFAULT]
    flaky.load = mock.Mock(wraps=flaky.load, side_effect=outcomes)
    planner = planner_of([flaky], tokenizers["bert"], **BATCH)
    planner.plan(0)
    assert "an outage" in str(planner._next[1].exception(timeout=60))
    np.testing.assert_array_equal(records_of(planner.plan(step)), records_of(expected.plan(step)))


def test_long_records_that_are_cropped_do_not_make_a_window_huge(tokenizers):
    class LongRecords:
        blocks = 400_000
        histogram = LengthHistogram(np.array([10_000]), np.array([20_000_000]))

    sampler = BlockSampler.of([LongRecords], RecordCutter(510, "crop"), 4 << 20, mixing=None, seed=0)
    assert LongRecords.histogram.tokens / sampler.windows < 1.1 * 2**31
