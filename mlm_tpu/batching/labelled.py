"""Batches of labelled examples, which are encoded already and in memory. Stored runs resume on this exact order.

An example's inputs and targets have sizes that do not follow from one length. So the packer is given size classes in
place of lengths: one for each pair of sizes that occurs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlm_tpu.batching.buckets import choose_buckets
from mlm_tpu.batching.collate import CollateHook
from mlm_tpu.batching.length_index import LengthIndex
from mlm_tpu.batching.loader import Loader
from mlm_tpu.batching.packing import Bucket, SizeTable
from mlm_tpu.batching.planner import BatchPlanner
from mlm_tpu.batching.sampler import Sample
from mlm_tpu.config.schema import BatchConfig
from mlm_tpu.store.arrays import Ints
from mlm_tpu.tasks.hashing import Keys
from mlm_tpu.tasks.labelled import LabelledTask
from mlm_tpu.tasks.task import EncodedExamples, Tokens

_TARGET_SIZE_BITS = 3  # Target sizes are rounded up to so many significant bits, which keeps the classes few.


def build_labelled_loader(
    examples: EncodedExamples,
    task: LabelledTask,
    settings: BatchConfig,
    *,
    seed: int,
    buckets: Sequence[Bucket] | None = None,
    collate: CollateHook | None = None,
) -> Loader:
    """`buckets` are those of a run that has begun. Without them, they are chosen for these examples."""
    sizes, size_classes = _size_classes(examples)
    sampler = _InMemorySampler(_InMemoryReader(examples, size_classes), seed)
    buckets = buckets or choose_buckets(sampler.typical_histogram(), sizes, settings, task.target_cost)
    planner = BatchPlanner(sampler, sizes, buckets, seed, share_rows=settings.packing == "segments")
    return Loader(task, planner, lambda planned: examples.select(planned.examples.indices, task.arrays), collate)


def _size_classes(examples: EncodedExamples) -> tuple[SizeTable, Ints]:
    """The sizes of each class, in rising order, and each example's class. Class 0 is empty, as length 0 is."""
    targets = examples.targets.lengths
    _, bits = np.frexp(targets)
    unit = 1 << np.maximum(bits - _TARGET_SIZE_BITS, 0)
    rounded_targets = -(-targets // unit) * unit
    sizes, classes = np.unique(np.stack([examples.inputs.lengths, rounded_targets], 1), axis=0, return_inverse=True)
    return SizeTable([0, *sizes[:, 0].tolist()], [0, *sizes[:, 1].tolist()]), classes.reshape(-1) + 1


class _InMemoryReader:
    def __init__(self, examples: EncodedExamples, size_classes: Ints) -> None:
        self.lengths = size_classes
        self.group_ends = np.array([len(size_classes)])
        self._examples = examples

    def read(self, indices: Ints, keys: Keys) -> Tokens:
        return self._examples.values["input_ids"][self._examples.inputs.elements(indices)]


@dataclass(frozen=True)
class _Epoch:
    reader: _InMemoryReader
    histogram: Ints
    _index: LengthIndex
    _seed: int
    _number: int
    matches_histogram = True

    def sample(self, lengths: Ints, ranks: Ints) -> Sample:
        places = self._index.ranks_by_length.starts[lengths] + ranks
        examples = self._index.examples_at(places, self._seed, self._number)
        return Sample(indices=examples, ids=examples, epochs=np.full_like(examples, self._number))


class _InMemorySampler:
    """One window is one epoch."""

    windows = 1
    is_periodic = True
    holds_all_blocks = True

    def __init__(self, reader: _InMemoryReader, seed: int) -> None:
        self._reader = reader
        self._seed = seed
        self._index = LengthIndex(reader.lengths, first_example=0)
        self.epoch_histogram: list[float] = self._index.histogram.tolist()

    def typical_histogram(self) -> list[int]:
        return self._index.histogram.tolist()

    def window_histogram(self, window: int) -> Ints:
        return self._index.histogram

    def load(self, window: int) -> _Epoch:
        return _Epoch(self._reader, self._index.histogram, self._index, self._seed, window)

    def source_epochs(self, source: int) -> float:
        return 1.0

    def for_source(self, source: int) -> "_InMemorySampler":
        return self
