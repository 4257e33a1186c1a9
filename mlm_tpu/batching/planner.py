"""Which examples make up batch number n: a pure function of the seed and the examples' lengths.

An epoch's windows are packed one at a time. A window has the same histogram, and so the same number of batches, in
every epoch. Any batch is therefore found from its number alone, on any host.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlm_tpu.batching.packing import Bucket, RowPattern, SizeTable, count_batches, pack
from mlm_tpu.batching.sampler import ABSENT, Sampler
from mlm_tpu.store.arrays import Ints
from mlm_tpu.tasks.hashing import Purpose, permutation
from mlm_tpu.tasks.ragged import Ragged


@dataclass(frozen=True)
class PlannedBatch:
    """One batch, before its tokens are read."""

    bucket: Bucket
    rows: Ragged  # which of the examples are in which row
    examples: Ints
    epochs: Ints  # how often each example has been seen before

    @classmethod
    def empty(cls, bucket: Bucket) -> "PlannedBatch":
        nothing = np.zeros(0, np.int64)
        return cls(bucket, Ragged(np.zeros(bucket.rows, np.int64)), examples=nothing, epochs=nothing)

    def select(self, rows: Ints) -> "PlannedBatch":
        """These rows alone. A number past the batch's last row gives an empty one."""
        clipped = np.minimum(rows, len(self.rows.lengths) - 1)
        selected = Ragged(np.where(rows == clipped, self.rows.lengths[clipped], 0))
        indices = selected.ranges(self.rows.starts[clipped])
        return PlannedBatch(self.bucket, selected, self.examples[indices], self.epochs[indices])


class BatchPlanner:
    def __init__(
        self, sampler: Sampler, sizes: SizeTable, buckets: Sequence[Bucket], seed: int, *, share_rows: bool
    ) -> None:
        self.sampler = sampler
        self.sizes = sizes
        self.buckets = list(buckets)
        self.seed = seed
        self._share_rows = share_rows

        self._batch_counts = self._count_batches()
        self._batches_by_window = Ragged(self._batch_counts.sum(axis=1))
        self.steps_per_epoch = self._batches_by_window.size
        # The batches of one epoch, for the buckets that have any.
        self.batches_by_bucket: dict[Bucket, int] = {
            bucket: int(count) for bucket, count in zip(buckets, self._batch_counts.sum(axis=0), strict=True) if count
        }
        self._last_window: tuple[tuple[int, int], list[PlannedBatch]] | None = None

    @property
    def packing_efficiency(self) -> float:
        """The share of an epoch's input positions that hold a real token."""
        by_length = zip(self.sampler.epoch_histogram, self.sizes.inputs, strict=False)
        real_tokens = sum(count * inputs for count, inputs in by_length)
        positions = sum(bucket.rows * bucket.length * count for bucket, count in self.batches_by_bucket.items())
        return real_tokens / positions

    def plan(self, number: int) -> PlannedBatch:
        """Batch `number`, counted from 0 through all epochs."""
        epoch, index = divmod(number, self.steps_per_epoch)
        window = int(np.searchsorted(self._batches_by_window.ends, index, side="right"))
        cached = self._last_window
        if cached is None or cached[0] != (epoch, window):
            cached = self._last_window = ((epoch, window), self._plan_window(epoch, window))
        _, batches = cached
        return batches[index - self._batches_by_window.starts[window]]

    def with_sampler(self, sampler: Sampler) -> "BatchPlanner":
        """A planner for some of the same examples, in the buckets that this one uses."""
        return BatchPlanner(sampler, self.sizes, list(self.batches_by_bucket), self.seed, share_rows=self._share_rows)

    def _count_batches(self) -> Ints:
        """[windows, buckets]. A window with the same histogram as the one before is not packed again."""
        counts: list[list[int]] = []
        previous = None
        for window in range(self.sampler.windows):
            histogram = self.sampler.window_histogram(window)
            is_repeat = previous is not None and np.array_equal(histogram, previous)
            counts.append(counts[-1] if is_repeat else count_batches(self._pack(histogram), self.buckets))
            previous = histogram
        return np.array(counts)

    def _pack(self, histogram: Ints) -> list[list[RowPattern]]:
        return pack(histogram.tolist(), self.sizes, self.buckets, share_rows=self._share_rows)

    def _plan_window(self, epoch: int, window: int) -> list[PlannedBatch]:
        """Shuffle each bucket's rows into batches, and then the batches of all buckets."""
        all_rows = self._fill_rows(epoch, window)
        batches: list[PlannedBatch] = []
        first_row = 0
        for bucket, batch_count in zip(self.buckets, self._batch_counts[window], strict=True):
            row_count = batch_count * bucket.rows
            row_order = first_row + permutation(row_count, Purpose.ROW_ORDER, self.seed, epoch, window, bucket.length)
            for rows in row_order.reshape(batch_count, bucket.rows):
                batches.append(replace(all_rows.select(rows), bucket=bucket))
            first_row += row_count
        batch_order = permutation(len(batches), Purpose.BATCH_ORDER, self.seed, epoch, window)
        return [batches[index] for index in batch_order]

    def _fill_rows(self, epoch: int, window: int) -> PlannedBatch:
        """All rows of a window, bucket after bucket, with a sampled example in each place of their patterns.

        The caller selects each batch's rows, and gives it its own bucket.
        """
        patterns: list[RowPattern] = []
        packed = self._pack(self.sampler.window_histogram(window))
        for bucket, bucket_patterns in zip(self.buckets, packed, strict=True):
            # Empty rows join the shuffle, so they spread over a bucket's batches and leave none nearly empty.
            empty_rows = -sum(pattern.rows for pattern in bucket_patterns) % bucket.rows
            patterns += [*bucket_patterns, RowPattern((), empty_rows)]
        places_by_row = Ragged(np.repeat([len(p.lengths) for p in patterns], [p.rows for p in patterns]))
        place_lengths = np.concatenate([np.tile(np.array(p.lengths, np.int64), p.rows) for p in patterns])

        smallest_dtype = np.min_scalar_type(place_lengths.max())  # NumPy sorts small integers by radix.
        places_by_length = np.argsort(place_lengths.astype(smallest_dtype), kind="stable")
        sample = self.sampler.sample(self.seed, epoch, window)
        examples = np.empty_like(place_lengths)
        examples[places_by_length] = sample.examples
        epochs = np.empty_like(place_lengths)
        epochs[places_by_length] = sample.epochs

        is_present = examples != ABSENT
        rows = Ragged(places_by_row.sums(is_present))
        return PlannedBatch(self.buckets[0], rows, examples[is_present], epochs[is_present])
