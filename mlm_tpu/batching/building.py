"""Building a loader for a split: its examples, its sampler and its buckets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mlm_tpu.batching.buckets import choose_buckets
from mlm_tpu.batching.collate import CollateHook
from mlm_tpu.batching.epoch_sampler import EpochSampler
from mlm_tpu.batching.examples import ConcatenatedExamples, ExampleReader, RecordExamples
from mlm_tpu.batching.loader import Loader
from mlm_tpu.batching.mixture import MixtureSampler
from mlm_tpu.batching.packing import Bucket, SizeTable
from mlm_tpu.batching.planner import BatchPlanner
from mlm_tpu.batching.sampler import Sampler
from mlm_tpu.config.schema import BatchConfig
from mlm_tpu.store.format_1.token_store import Records
from mlm_tpu.tasks.task import Task

_MIN_SHARE = 1e-9


@dataclass(frozen=True)
class Mixing:
    """How the sources of a mixture are weighed: by their sizes at a temperature, or else by given weights."""

    weights: Sequence[float]
    temperature: float | None = None

    def shares(self, source_tokens: list[int]) -> list[float]:
        weights = self.weights
        if self.temperature:
            weights = [(tokens / max(source_tokens)) ** (1 / self.temperature) for tokens in source_tokens]
        return [max(weight / sum(weights), _MIN_SHARE) for weight in weights]


def _sampler_1(examples: ExampleReader, batch_tokens: int, mixing: Mixing | None) -> Sampler:
    if mixing is None:
        return EpochSampler(examples.lengths, batch_tokens)
    lengths_by_source = np.split(examples.lengths, examples.source_ends[:-1])
    shares = mixing.shares([int(lengths.sum()) for lengths in lengths_by_source])
    return MixtureSampler(examples.lengths, examples.source_ends, shares, batch_tokens)


# By the version of the batch order. A run keeps the one that it began with.
SAMPLERS: dict[int, Callable[[ExampleReader, int, Mixing | None], Sampler]] = {1: _sampler_1}


def build_loader(
    records: Records,
    task: Task,
    settings: BatchConfig,
    *,
    overlong: str,
    seed: int,
    batch_order: int,
    mixing: Mixing | None = None,
    buckets: Sequence[Bucket] | None = None,
    collate: CollateHook | None = None,
) -> Loader:
    """`buckets` are those of a run that has begun. Without them, they are chosen for these records."""
    sizes = SizeTable(task, settings.max_length)
    examples: ExampleReader
    if settings.packing == "concat":
        examples = ConcatenatedExamples(records, sizes.max_tokens, task.separator)
    else:
        examples = RecordExamples(records, sizes.max_tokens, overlong)
    sampler = SAMPLERS[batch_order](examples, settings.tokens, mixing)
    buckets = buckets or choose_buckets(sampler.typical_histogram(), sizes, settings)
    planner = BatchPlanner(sampler, sizes, buckets, seed, share_rows=settings.packing == "segments")
    return Loader(examples, task, planner, collate)
