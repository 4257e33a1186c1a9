"""Choosing a run's length buckets from the histogram of its examples."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mlm_tpu.batching.packing import Bucket, SizeTable, count_batches, pack
from mlm_tpu.config.schema import BatchConfig

_Count = TypeVar("_Count", int, np.ndarray)

_PACKED_LENGTH_MULTIPLE = 128  # as TPU kernels want
_UNPACKED_LENGTH_MULTIPLE = 16
_TARGETS_MULTIPLE = 8
_MAX_PACKED_BUCKETS = 4
_MAX_UNPACKED_BUCKETS = 6
_WORTH_A_PROGRAM = 0.05  # A bucket must hold this share of the tokens, or save this share of the steps.
_EXTRA_STEPS_FOR_FEWER_TARGETS = 0.005  # how much longer an epoch may get so that rows have fewer target positions
_TARGET_SCALES = (0.5, 0.7, 0.85, 1, 1.2, 1.5, 2)


def choose_buckets(histogram: list[int], sizes: SizeTable, batch: BatchConfig, target_cost: float = 0) -> list[Bucket]:
    """`histogram[n]` counts a window's examples of length n.

    `target_cost` is the work for a target position, against 1 for an input. With 0, rows are kept full of inputs.
    """
    search = _BucketSearch(histogram, sizes, batch)
    if batch.packing == "concat":
        lengths = [batch.max_length]
    elif batch.buckets != "auto":
        lengths = sorted(set(batch.buckets))
    elif batch.packing == "segments":
        lengths = search.packed_lengths()
    else:
        lengths = search.unpacked_lengths()
    if target_cost and batch.packing == "segments":
        return search.with_cheapest_targets(lengths, target_cost)
    return search.with_fewest_targets(lengths)


class _BucketSearch:
    """Compares candidate buckets by the steps that a window would take with them."""

    def __init__(self, histogram: list[int], sizes: SizeTable, batch: BatchConfig) -> None:
        self._histogram = histogram
        self._sizes = sizes
        self._batch = batch
        # One entry for each length that occurs, in rising order.
        lengths = np.flatnonzero(histogram)
        self._inputs = np.array(sizes.inputs)[lengths]
        self._targets = np.array(sizes.targets)[lengths]
        self._counts = np.array(histogram)[lengths]

    def packed_lengths(self) -> list[int]:
        """`max_length` and its halvings, less those that the examples would leave nearly empty."""
        halvings = [self._batch.max_length]
        while len(halvings) < _MAX_PACKED_BUCKETS and halvings[0] % (2 * _PACKED_LENGTH_MULTIPLE) == 0:
            halvings.insert(0, halvings[0] // 2)

        shortest_that_fits = np.searchsorted(halvings, self._inputs)
        tokens_held = np.bincount(shortest_that_fits, self._inputs * self._counts)
        min_tokens = max(_WORTH_A_PROGRAM * tokens_held.sum(), self._batch.tokens)
        useful = {halvings[index] for index in np.flatnonzero(tokens_held >= min_tokens)}
        useful.add(halvings[shortest_that_fits[-1]])

        # Examples a little over half a row leave it half empty, unless they move up to a longer one.
        candidates = [sorted({max(length, shortest) for length in useful}) for shortest in halvings]
        steps = [self._steps(self._with_spare_targets(candidate)) for candidate in candidates]
        max_steps = min(steps) * (1 + _WORTH_A_PROGRAM)
        return next(candidate for candidate, count in zip(candidates, steps, strict=True) if count <= max_steps)

    def unpacked_lengths(self) -> list[int]:
        """For one example per row: the lengths with the least padding, by dynamic programming."""
        rounded = np.minimum(_round_up(self._inputs, _UNPACKED_LENGTH_MULTIPLE), self._batch.max_length)
        lengths = np.unique(rounded)
        examples_up_to = np.cumsum(np.bincount(np.searchsorted(lengths, rounded), self._counts))

        # For each length, with the number of buckets so far: the fewest positions that hold all examples up to it,
        # and the buckets that do so.
        positions = examples_up_to * lengths
        solutions = [[int(length)] for length in lengths]
        best = solutions[-1]
        is_not_longer = np.tri(len(lengths), dtype=bool)
        for _ in range(_MAX_UNPACKED_BUCKETS - 1):
            # [length, the next shorter bucket]
            totals = positions[None, :] + (examples_up_to[:, None] - examples_up_to[None, :]) * lengths[:, None]
            shorter = np.where(is_not_longer, totals, np.inf).argmin(axis=1)
            positions = totals[np.arange(len(lengths)), shorter]
            solutions = [sorted({*solutions[i], int(length)}) for i, length in zip(shorter, lengths, strict=True)]

            new_steps = self._steps(self._with_spare_targets(solutions[-1]))
            best_steps = self._steps(self._with_spare_targets(best))
            if new_steps < best_steps * (1 - _WORTH_A_PROGRAM):
                best = solutions[-1]
        return best

    def with_fewest_targets(self, lengths: Sequence[int]) -> list[Bucket]:
        """Each bucket gets the fewest target positions that hold its longest example and keep the packing tight."""
        buckets = self._with_spare_targets(lengths)
        max_steps = self._steps(buckets) * (1 + _EXTRA_STEPS_FOR_FEWER_TARGETS)

        def packs_tightly(candidate: list[Bucket]) -> bool:
            return self._steps(candidate) <= max_steps

        for index in reversed(range(len(buckets))):
            min_targets = int(self._targets[self._inputs <= lengths[index]].max(initial=1))
            choices = range(_round_up(min_targets, _TARGETS_MULTIPLE), buckets[index].targets + 1, _TARGETS_MULTIPLE)
            candidates = [_with_targets(buckets, index, targets) for targets in choices]
            buckets = candidates[bisect_left(candidates, True, hi=len(candidates) - 1, key=packs_tightly)]
        return buckets

    def with_cheapest_targets(self, lengths: Sequence[int], target_cost: float) -> list[Bucket]:
        """Each bucket gets the target positions with which an epoch takes the least work."""

        def work(candidate: list[Bucket]) -> float:
            batches = count_batches(pack(self._histogram, self._sizes, candidate, share_rows=True), candidate)
            per_batch = [bucket.rows * (bucket.length + target_cost * bucket.targets) for bucket in candidate]
            return float(np.dot(batches, per_batch))

        choices = [self._target_choices(length) for length in lengths]
        buckets = [
            Bucket(length, targets[len(targets) // 2], self._batch.tokens // length)
            for length, targets in zip(lengths, choices, strict=True)
        ]
        for index in reversed(range(len(buckets))):
            buckets = min((_with_targets(buckets, index, targets) for targets in choices[index]), key=work)
        return buckets

    def _target_choices(self, length: int) -> list[int]:
        """Around the targets that a full row has on average, and never too few for an example."""
        fits = self._inputs <= length
        counts = self._counts[fits]
        average = length * (counts @ self._targets[fits]) / max(counts @ self._inputs[fits], 1)
        least = self._targets[fits].max(initial=1)
        return sorted({_round_up(int(max(average * scale, least)), _TARGETS_MULTIPLE) for scale in _TARGET_SCALES})

    def _with_spare_targets(self, lengths: Sequence[int]) -> list[Bucket]:
        """Buckets with so many target positions that only the inputs limit a row."""
        max_targets_per_input = float((self._targets / self._inputs).max())
        return [
            Bucket(
                length=length,
                targets=_round_up(int(length * max_targets_per_input) + 1, _TARGETS_MULTIPLE),
                rows=self._batch.tokens // length,
            )
            for length in lengths
        ]

    def _steps(self, buckets: Sequence[Bucket]) -> int:
        packed = pack(self._histogram, self._sizes, buckets, share_rows=self._batch.packing == "segments")
        return sum(count_batches(packed, buckets))


def _with_targets(buckets: list[Bucket], index: int, targets: int) -> list[Bucket]:
    return [*buckets[:index], replace(buckets[index], targets=targets), *buckets[index + 1 :]]


def _round_up(value: _Count, multiple: int) -> _Count:
    return -(-value // multiple) * multiple
