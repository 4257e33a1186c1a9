"""Choosing a run's few batch shapes from the histogram of its lengths."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlm_tpu.batching.packing import Bucket, Sizes, batch_counts, pack
from mlm_tpu.config.schema import BatchConfig

_TILE = 128  # TPU kernels want lengths in multiples of this.
_MOST_PACKED, _MOST_UNPACKED = 4, 6
_WORTH_A_PROGRAM = 0.05  # of the tokens held, or of the steps saved
_STEPS_FOR_FEWER_TARGETS = 0.005  # how much longer an epoch may get so that rows carry fewer target slots


def choose_buckets(histogram: list[int], sizes: Sizes, batch: BatchConfig) -> list[Bucket]:
    """`histogram[n]` counts a window's examples of length n."""
    chooser = _Chooser(histogram, sizes, batch)
    if batch.packing == "concat":
        lengths = [batch.max_length]
    elif batch.buckets != "auto":
        lengths = sorted(set(batch.buckets))
    else:
        lengths = chooser.halvings() if batch.packing == "segments" else chooser.least_padding()
    return chooser.with_target_capacities(lengths)


class _Chooser:
    def __init__(self, histogram: list[int], sizes: Sizes, batch: BatchConfig) -> None:
        self.histogram, self.sizes, self.batch = histogram, sizes, batch
        present = np.flatnonzero(histogram)
        self.inputs, self.targets = np.array(sizes.inputs)[present], np.array(sizes.targets)[present]
        self.counts = np.array(histogram)[present]

    def halvings(self) -> list[int]:
        lengths = [self.batch.max_length]
        while len(lengths) < _MOST_PACKED and lengths[0] % (2 * _TILE) == 0:
            lengths.insert(0, lengths[0] // 2)
        homes = np.searchsorted(lengths, self.inputs)
        held = np.bincount(homes, self.inputs * self.counts)
        enough = max(_WORTH_A_PROGRAM * held.sum(), self.batch.tokens)
        used = [lengths[home] for home, tokens in enumerate(held) if tokens >= enough or home == homes[-1]]
        # Records a little over half a row leave it half empty, unless they move up to a longer one.
        options = [sorted({max(length, floor) for length in used}) for floor in lengths]
        steps = [self._steps(self._roomy(option)) for option in options]
        return next(o for o, n in zip(options, steps, strict=True) if n <= min(steps) * (1 + _WORTH_A_PROGRAM))

    def least_padding(self) -> list[int]:
        """For one record a row: the lengths that waste least, by dynamic programming over multiples of 16."""
        rounded = np.minimum(-(-self.inputs // 16) * 16, self.batch.max_length)
        edges = np.unique(rounded)
        below = np.cumsum(np.bincount(np.searchsorted(edges, rounded), self.counts))
        # With the lengths allowed so far: the fewest slots that hold all records up to each edge, and how.
        slots, chosen = below * edges, [[int(edge)] for edge in edges]
        best = chosen[-1]
        for _ in range(_MOST_UNPACKED - 1):
            totals = slots[None, :] + (below[:, None] - below[None, :]) * edges[:, None]
            previous = np.where(np.tri(len(edges), dtype=bool), totals, np.inf).argmin(axis=1)
            slots = totals[np.arange(len(edges)), previous]
            chosen = [sorted({*chosen[index], int(edge)}) for index, edge in zip(previous, edges, strict=True)]
            if self._steps(self._roomy(chosen[-1])) < self._steps(self._roomy(best)) * (1 - _WORTH_A_PROGRAM):
                best = chosen[-1]
        return best

    def with_target_capacities(self, lengths: Sequence[int]) -> list[Bucket]:
        """Each bucket gets the fewest target slots, in eights, that hold its longest example and keep the fill."""
        buckets = self._roomy(lengths)
        allowed = self._steps(buckets) * (1 + _STEPS_FOR_FEWER_TARGETS)
        for index in reversed(range(len(buckets))):
            least = int(self.targets[self.inputs <= lengths[index]].max(initial=1))
            options = [
                [*buckets[:index], replace(buckets[index], targets=targets), *buckets[index + 1 :]]
                for targets in range(_in_eights(least), buckets[index].targets + 1, 8)
            ]
            found = bisect_left(options, True, hi=len(options) - 1, key=lambda option: self._steps(option) <= allowed)
            buckets = options[found]
        return buckets

    def _roomy(self, lengths: Sequence[int]) -> list[Bucket]:
        """Buckets with so many target slots that only the inputs limit a row."""
        density = float((self.targets / self.inputs).max())
        return [
            Bucket(length, _in_eights(int(length * density) + 1), self.batch.tokens // length) for length in lengths
        ]

    def _steps(self, buckets: Sequence[Bucket]) -> int:
        packed = pack(self.histogram, self.sizes, buckets, share_rows=self.batch.packing == "segments")
        return sum(batch_counts(packed, buckets))


def _in_eights(count: int) -> int:
    return -(-count // 8) * 8
