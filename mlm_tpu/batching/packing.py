"""Sequence packing: which lengths share a row. It works on a histogram, so its cost does not grow with the corpus.

Stored runs resume on these exact rows. A change here, even to a tie-break, is a new version of the batch order.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mlm_tpu.errors import UserError
from mlm_tpu.tasks.task import DenoisingTask

# How many size classes with too many targets are tried for one row. Without a limit, packing would be quadratic.
_MAX_MISSES = 128


@dataclass(frozen=True)
class Bucket:
    """One batch shape, and so one compiled program."""

    length: int  # input positions in a row
    targets: int  # target positions in a row
    rows: int


class RowPattern(NamedTuple):
    """So many rows, each with examples of these lengths."""

    lengths: tuple[int, ...]
    rows: int


class SizeTable:
    """The input and target positions that an example takes, by its length.

    The inputs never shrink with the length. The targets may, where a "length" is a size class of `labelled.py`.
    """

    def __init__(self, inputs: list[int], targets: list[int]) -> None:
        self.inputs = inputs
        self.targets = targets
        self.max_tokens = len(inputs) - 1
        self._most_targets_up_to = list(accumulate(targets, max))
        self._fewest_targets_from = list(accumulate(reversed(targets), min))[::-1]

    @classmethod
    def of_task(cls, task: DenoisingTask, max_length: int) -> "SizeTable":
        """By the length in tokens, up to the longest that fits a row."""
        too_many_tokens = max_length
        while task.sizes(np.array([too_many_tokens])).inputs[0] <= max_length:
            too_many_tokens *= 2
        sizes = task.sizes(np.arange(too_many_tokens + 1))
        max_tokens = int(np.searchsorted(sizes.inputs, max_length, side="right")) - 1
        if max_tokens < 1:
            raise UserError(f"batch.max_length ({max_length}) leaves no room for text.\nRaise it.")
        targets = np.maximum.accumulate(sizes.targets[: max_tokens + 1])
        return cls(sizes.inputs[: max_tokens + 1].tolist(), targets.tolist())

    def longest_within(self, inputs: int, targets: int) -> int:
        """A length beyond which no example fits so many input and target positions."""
        return min(bisect_right(self.inputs, inputs), bisect_right(self._fewest_targets_from, targets)) - 1

    def all_fit_up_to(self, bucket: Bucket) -> int:
        """The length up to which every example fits a row of this bucket."""
        return min(bisect_right(self.inputs, bucket.length), bisect_right(self._most_targets_up_to, bucket.targets)) - 1


def pack(
    histogram: Sequence[int], sizes: SizeTable, buckets: Sequence[Bucket], *, share_rows: bool
) -> list[list[RowPattern]]:
    """The rows of each bucket, for `histogram[n]` examples of length n. Buckets are in rising order.

    From the longest bucket down, each takes the examples that no shorter one holds. Shorter examples fill the gaps
    behind them, longest first, and complete the bucket's last batch.
    """
    remaining = list(histogram)
    lengths_left = [length for length, count in enumerate(remaining) if count]  # in rising order
    packed: list[list[RowPattern]] = [[] for _ in buckets]
    for index in reversed(range(len(buckets))):
        bucket = buckets[index]
        longest_in_shorter_buckets = max(map(sizes.all_fit_up_to, buckets[:index]), default=0)
        rows = 0
        while lengths_left:
            needs_this_bucket = lengths_left[-1] > longest_in_shorter_buckets
            rows_missing_from_batch = -rows % bucket.rows
            if not needs_this_bucket and not rows_missing_from_batch:
                break

            row = _fill_row(lengths_left, remaining, sizes, bucket) if share_rows else Counter(lengths_left[-1:])
            repeats = min(remaining[length] // count for length, count in row.items())
            if not needs_this_bucket:
                repeats = min(repeats, rows_missing_from_batch)

            for length, count in row.items():
                remaining[length] -= count * repeats
                if not remaining[length]:
                    del lengths_left[bisect_right(lengths_left, length) - 1]
            packed[index].append(RowPattern(tuple(row.elements()), repeats))
            rows += repeats
    return packed


def count_batches(packed: list[list[RowPattern]], buckets: Sequence[Bucket]) -> list[int]:
    """The number of batches of each bucket."""
    row_counts = [sum(pattern.rows for pattern in patterns) for patterns in packed]
    return [-(-rows // bucket.rows) for rows, bucket in zip(row_counts, buckets, strict=True)]


def _fill_row(lengths_left: list[int], remaining: list[int], sizes: SizeTable, bucket: Bucket) -> Counter[int]:
    """How many examples of each length go into one row: greedily, the longest that still fit."""
    row: Counter[int] = Counter()
    free_inputs = bucket.length
    free_targets = bucket.targets
    index = len(lengths_left)
    misses = 0
    while misses < _MAX_MISSES:
        index = bisect_right(lengths_left, sizes.longest_within(free_inputs, free_targets), hi=index) - 1
        if index < 0:
            break
        length = lengths_left[index]
        count = min(remaining[length], free_inputs // sizes.inputs[length], free_targets // sizes.targets[length])
        if not count:
            misses += 1
            continue
        row[length] = count
        free_inputs -= count * sizes.inputs[length]
        free_targets -= count * sizes.targets[length]
    return row
