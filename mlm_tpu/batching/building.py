"""Building a loader for a split of the token store: its sampler and its buckets."""

from collections.abc import Sequence
from functools import partial

from mlm_tpu.batching.block_sampler import BlockSampler
from mlm_tpu.batching.buckets import choose_buckets
from mlm_tpu.batching.collate import CollateHook
from mlm_tpu.batching.examples import Cutter, RecordCutter, StreamCutter
from mlm_tpu.batching.format_1.record_sampler import RecordSampler
from mlm_tpu.batching.loader import Loader
from mlm_tpu.batching.packed_window import PlannedBatch
from mlm_tpu.batching.packing import Bucket, SizeTable
from mlm_tpu.batching.planner import BatchPlanner
from mlm_tpu.batching.sampler import Mixing, Sampler
from mlm_tpu.config.schema import BatchConfig
from mlm_tpu.store.token_store import StoredSource
from mlm_tpu.tasks.hashing import Purpose, hashed
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import DenoisingTask, EncodedExamples, Examples

BATCH_ORDERS = (1, 2)  # A run keeps the one that it began with.


def build_loader(
    sources: Sequence[StoredSource],
    task: DenoisingTask,
    settings: BatchConfig,
    *,
    overlong: str,
    seed: int,
    batch_order: int,
    is_training: bool = True,
    mixing: Mixing | None = None,
    buckets: Sequence[Bucket] | None = None,
    collate: CollateHook | None = None,
) -> Loader:
    """`buckets` are those of a run that has begun. Without them, they are chosen for these records."""
    sizes = SizeTable.of_task(task, settings.max_length)
    cutter: Cutter
    if settings.packing == "concat":
        cutter = StreamCutter(sizes.max_tokens, task.separator)
    else:
        cutter = RecordCutter(sizes.max_tokens, overlong)

    sampler: Sampler
    if batch_order == 1:
        sampler = RecordSampler.of(sources, cutter, settings.tokens, mixing, seed)
    else:  # A score must not depend on the batch size.
        sampler = BlockSampler.of(sources, cutter, settings.tokens if is_training else None, mixing, seed)

    buckets = buckets or choose_buckets(sampler.typical_histogram(), sizes, settings)
    planner = BatchPlanner(sampler, sizes, buckets, seed, share_rows=settings.packing == "segments")
    return Loader(task, planner, partial(_read_and_corrupt, task, seed), collate)


def _read_and_corrupt(task: DenoisingTask, seed: int, planned: PlannedBatch) -> EncodedExamples:
    keys = hashed(Purpose.CORRUPTION, seed, planned.examples.epochs, planned.examples.ids)
    text = planned.reader.read(planned.examples.indices, keys)
    return task.encode(Examples(text, Ragged(planned.lengths), keys))
