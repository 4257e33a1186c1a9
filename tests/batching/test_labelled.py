"""Packing examples whose inputs and targets have sizes of their own."""

from types import SimpleNamespace

import numpy as np
import pytest

from mlm_tpu.batching.labelled import build_labelled_loader
from mlm_tpu.batching.unpacking import gather_targets
from mlm_tpu.cache import digest
from mlm_tpu.config.schema import BatchConfig
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.seq2seq import seq2seq_arrays
from mlm_tpu.tasks.task import EncodedExamples
from tests.support import segments


def loader_of(input_sizes, target_sizes, seed=0, target_cost=2, **settings):
    """Every input and label of an example is its number, from 1."""
    inputs = Ragged(np.array(input_sizes))
    targets = Ragged(np.array(target_sizes))
    values = {"input_ids": inputs.owners + 1, "labels": targets.owners + 1, "decoder_input_ids": targets.offsets}
    task = SimpleNamespace(arrays=seq2seq_arrays(pad_id=0), target_cost=target_cost)
    batch = BatchConfig(**{"max_length": 256, "tokens": 1024} | settings)
    return build_labelled_loader(EncodedExamples(inputs, targets, values), task, batch, seed=seed)


def epoch(loader, number=0):
    steps = loader.planner.steps_per_epoch
    return [loader.batch(step) for step in range(number * steps, (number + 1) * steps)]


@pytest.mark.parametrize(
    "settings", [{}, {"target_cost": 0}, {"buckets": (32, 128, 256)}, {"packing": "none"}], ids=str
)
@pytest.mark.parametrize("seed", range(4))
def test_every_example_is_whole_and_once_in_each_epoch_and_its_targets_are_gathered_in_order(seed, settings):
    rng = np.random.default_rng(seed)
    input_sizes = np.minimum(rng.geometric(1 / (10 + 30 * seed), 150), 256)
    target_sizes = rng.geometric(1 / (40 - 12 * seed), 150)
    loader = loader_of(input_sizes, target_sizes, seed, **settings)

    orders = []
    for number in range(2):
        found = []
        for batch in epoch(loader, number):
            for row, inputs, targets in segments(batch):
                [example] = {*batch["input_ids"][row, inputs], *batch["labels"][row, targets]}
                found.append((example - 1, len(inputs), len(targets)))
        assert sorted(found) == list(zip(range(150), input_sizes, target_sizes, strict=True))
        orders.append(found)
    assert orders[0] != orders[1]

    gathered = gather_targets(loader, [batch["labels"] for batch in epoch(loader)])
    assert gathered.tolist() == np.repeat(np.arange(150) + 1, target_sizes).tolist()


def test_rows_are_full_and_their_targets_are_not_sized_for_the_longest():
    rng = np.random.default_rng(0)
    target_sizes = rng.integers(5, 30, 3000)
    target_sizes[0] = 100
    loader = loader_of(rng.integers(40, 200, 3000), target_sizes, buckets=(256,))
    [bucket] = loader.planner.buckets
    assert loader.planner.packing_efficiency > 0.95
    assert bucket.targets == 112  # the longest target's size class, though a row has up to six examples


def test_a_decoders_targets_are_not_mostly_padding_where_they_are_longer_than_the_inputs():
    rng = np.random.default_rng(0)
    input_sizes, target_sizes = (np.ceil(rng.lognormal(np.log(median), 0.5, 3000)).astype(int) for median in (12, 40))
    planner = loader_of(input_sizes, np.minimum(target_sizes, 128), max_length=128).planner
    positions = sum(count * bucket.rows * bucket.targets for bucket, count in planner.batches_by_bucket.items())
    assert np.minimum(target_sizes, 128).sum() / positions > 0.7


def test_the_order_of_batches_is_the_one_that_stored_runs_resume_on():
    numbers = np.arange(200)
    loader = loader_of(numbers * 37 % 250 + 1, numbers * 11 % 40 + 1, seed=7)
    assert digest([batch["labels"].tolist() for batch in epoch(loader, 1)]) == "25ad307a745df61e6096f56132d29a93"
