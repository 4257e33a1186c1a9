"""Planners over made-up records, in which every token tells its record."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from mlm_tpu.batching import block_groups, block_sampler
from mlm_tpu.batching.building import build_loader
from mlm_tpu.batching.format_1 import epoch_sampler
from mlm_tpu.batching.sampler import Mixing
from mlm_tpu.config.schema import BatchConfig
from tests.support import ListedSource, task_for

BLOCK_RECORDS = 3


@contextmanager
def windows_of(records):
    """Windows of about so many records, in either batch order."""
    with (
        mock.patch.multiple(epoch_sampler, MIN_WINDOW_EXAMPLES=records, MIN_WINDOW_BATCHES=1),
        mock.patch.multiple(block_sampler, MIN_WINDOW_BLOCKS=records // BLOCK_RECORDS, MIN_WINDOW_BATCHES=1),
        mock.patch.object(block_groups, "MIN_GROUP_BLOCKS", 2),
    ):
        yield


def numbered_sources(lengths_by_source, block_records=BLOCK_RECORDS):
    """The records are numbered through all sources, and each repeats its number."""
    sources = []
    first_record = 0
    for lengths in lengths_by_source:
        records = [[first_record + number] * length for number, length in enumerate(lengths)]
        sources.append(ListedSource(records, block_records))
        first_record += len(lengths)
    return sources


def planner_of(sources, tokenizer, *, order=2, seed=0, shares=None, overlong="split", is_training=True, **batch):
    batch = BatchConfig(**batch)
    loader = build_loader(
        sources,
        task_for(tokenizer),
        batch,
        overlong=overlong,
        seed=seed,
        batch_order=order,
        is_training=is_training,
        mixing=Mixing(shares) if shares else None,
    )
    return loader.planner


def tokens_of(plan):
    return plan.reader.read(plan.examples.indices, plan.examples.ids.astype(np.uint64))


def records_of(plan):
    """The record that each example of a planned batch comes from."""
    return tokens_of(plan)[np.cumsum(plan.lengths) - 1]
