"""Which lengths share a row. Planning on the histogram makes its cost independent of the number of records."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlm_tpu.errors import UserError
from mlm_tpu.tasks.task import Objective


@dataclass(frozen=True)
class Bucket:
    """One batch shape, and so one compiled program."""

    length: int
    targets: int
    rows: int


class Pattern(NamedTuple):
    """So many rows, each with examples of these lengths."""

    lengths: tuple[int, ...]
    rows: int


class Sizes:
    """The slots that an example takes, by its length, up to the longest that fits `max_length`."""

    def __init__(self, objective: Objective, max_length: int) -> None:
        limit = max_length
        while objective.sizes(np.array([limit]))[0][0] <= max_length:
            limit *= 2
        inputs, targets = objective.sizes(np.arange(limit + 1))
        self.longest = int(np.searchsorted(inputs, max_length, side="right")) - 1
        if self.longest < 1:
            raise UserError(f"batch.max_length ({max_length}) leaves no room for text.\nRaise it.")
        self.inputs: list[int] = inputs[: self.longest + 1].tolist()
        self.targets: list[int] = np.maximum.accumulate(targets[: self.longest + 1]).tolist()

    def longest_within(self, inputs: int, targets: int | None = None) -> int:
        by_inputs = bisect_right(self.inputs, inputs) - 1
        return by_inputs if targets is None else min(by_inputs, bisect_right(self.targets, targets) - 1)


def pack(histogram: Sequence[int], sizes: Sizes, buckets: Sequence[Bucket], *, share_rows: bool) -> list[list[Pattern]]:
    """The rows of each bucket, for `histogram[n]` examples of length n. Buckets are in rising order.

    From the longest bucket down, each takes the examples that no shorter one holds. Shorter examples fill the gaps
    behind them, longest first, and complete the bucket's last batch.
    """
    left = list(histogram)
    present = [length for length, count in enumerate(left) if count]
    packed: list[list[Pattern]] = [[] for _ in buckets]
    for index, bucket in reversed(list(enumerate(buckets))):
        smaller = max((sizes.longest_within(other.length, other.targets) for other in buckets[:index]), default=0)
        rows = 0
        while present and (present[-1] > smaller or rows % bucket.rows):
            row = _fill_row(present, left, sizes, bucket) if share_rows else Counter(present[-1:])
            repeats = min(left[length] // uses for length, uses in row.items())
            if present[-1] <= smaller:
                repeats = min(repeats, -rows % bucket.rows)
            for length, uses in row.items():
                left[length] -= uses * repeats
                if not left[length]:
                    del present[bisect_right(present, length) - 1]
            packed[index].append(Pattern(tuple(row.elements()), repeats))
            rows += repeats
    return packed


def batch_counts(packed: list[list[Pattern]], buckets: Sequence[Bucket]) -> list[int]:
    rows = (sum(pattern.rows for pattern in patterns) for patterns in packed)
    return [-(-count // bucket.rows) for count, bucket in zip(rows, buckets, strict=True)]


def _fill_row(present: list[int], left: list[int], sizes: Sizes, bucket: Bucket) -> Counter[int]:
    row: Counter[int] = Counter()
    inputs, targets, end = bucket.length, bucket.targets, len(present)
    while end := bisect_right(present, sizes.longest_within(inputs, targets), hi=end):
        end -= 1
        length = present[end]
        row[length] = min(left[length], inputs // sizes.inputs[length], targets // sizes.targets[length])
        inputs -= row[length] * sizes.inputs[length]
        targets -= row[length] * sizes.targets[length]
    return row
