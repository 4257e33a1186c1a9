"""Which examples make up batch number n: a pure function of the seed and the lengths.

An epoch is cut into windows, which are packed one at a time. A window has the same histogram, and so the same number of
batches, in every epoch. Any batch is therefore found from its number alone, on any host.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mlm_tpu.batching.packing import Bucket, Pattern, Sizes, batch_counts, pack
from mlm_tpu.batching.sampler import ABSENT, Deck, Mixture
from mlm_tpu.store.token_store import Ints
from mlm_tpu.tasks.hashing import Use, shuffled
from mlm_tpu.tasks.ragged import Ragged

VERSION = 1  # Stored with a run. Anything that changes which batch follows which needs a new one.


@dataclass(frozen=True)
class Plan:
    """One batch, before its tokens are read."""

    bucket: Bucket
    rows: Ragged  # how many examples each row has
    examples: Ints
    epochs: Ints  # how often each example has been seen before

    def select(self, rows: Ints) -> "Plan":
        """These rows alone. A number past the batch's last row gives an empty one."""
        inside = np.minimum(rows, len(self.rows.lengths) - 1)
        selected = Ragged(np.where(rows == inside, self.rows.lengths[inside], 0))
        chosen = selected.ranges(self.rows.starts[inside])
        return Plan(self.bucket, selected, self.examples[chosen], self.epochs[chosen])


class Schedule:
    def __init__(
        self, deck: Deck | Mixture, sizes: Sizes, buckets: Sequence[Bucket], seed: int, *, share_rows: bool
    ) -> None:
        self.buckets, self.seed = list(buckets), seed
        self.deck, self._sizes, self._share_rows = deck, sizes, share_rows
        self._planned: tuple[tuple[int, int], list[Plan]] | None = None

    @cached_property
    def _batches(self) -> Ints:
        """[windows, buckets]."""
        if isinstance(self.deck, Mixture):  # Its windows are all alike.
            return np.tile(batch_counts(self._pack(0), self.buckets), (self.deck.windows, 1))
        return np.array([batch_counts(self._pack(window), self.buckets) for window in range(self.deck.windows)])

    def of_part(self, deck: Deck) -> "Schedule":
        """For some of the examples, in the buckets that this one uses."""
        return Schedule(deck, self._sizes, list(self.batches_by_bucket), self.seed, share_rows=self._share_rows)

    @property
    def batches_by_bucket(self) -> dict[Bucket, int]:
        """In one epoch, for the buckets in use."""
        return {bucket: int(n) for bucket, n in zip(self.buckets, self._batches.sum(axis=0), strict=True) if n}

    @cached_property
    def epoch_steps(self) -> int:
        return int(self._batches.sum())

    @property
    def epoch_tokens(self) -> float:
        return sum(count * inputs for count, inputs in zip(self.deck.histogram, self._sizes.inputs, strict=False))

    @property
    def fill(self) -> float:
        """The share of an epoch's input slots that hold a real token."""
        return self.epoch_tokens / sum(b.rows * b.length * count for b, count in self.batches_by_bucket.items())

    def plan(self, number: int) -> Plan:
        """Batch `number`, counted from 0 through all epochs."""
        epoch, index = divmod(number, self.epoch_steps)
        windows = Ragged(self._batches.sum(axis=1))
        window = int(np.searchsorted(windows.ends, index, side="right"))
        if self._planned is None or self._planned[0] != (epoch, window):
            self._planned = (epoch, window), self._plan_window(epoch, window)
        return self._planned[1][index - windows.starts[window]]

    def _pack(self, window: int) -> list[list[Pattern]]:
        histogram = self.deck.window_histogram(window).tolist()
        return pack(histogram, self._sizes, self.buckets, share_rows=self._share_rows)

    def _plan_window(self, epoch: int, window: int) -> list[Plan]:
        # Empty rows join the shuffle, so they spread over a bucket's batches and leave none nearly empty.
        packed = self._pack(window)
        for patterns, bucket in zip(packed, self.buckets, strict=True):
            patterns.append(Pattern((), -sum(pattern.rows for pattern in patterns) % bucket.rows))
        everything = [pattern for patterns in packed for pattern in patterns]
        rows = Ragged(np.repeat([len(p.lengths) for p in everything], [p.rows for p in everything]))
        wanted = np.concatenate([np.tile(np.array(p.lengths, np.int64), p.rows) for p in everything])
        dealt = np.empty((2, len(wanted)), np.int64)
        dealt[:, np.argsort(wanted.astype(np.min_scalar_type(wanted.max())), kind="stable")] = self.deck.deal(
            self.seed, epoch, window
        )
        is_present = dealt[0] != ABSENT
        whole = Plan(self.buckets[0], Ragged(rows.sums(is_present)), *dealt[:, is_present])

        plans: list[Plan] = []
        first_row = 0
        for bucket, batches in zip(self.buckets, self._batches[window], strict=True):
            order = first_row + shuffled(batches * bucket.rows, Use.ROW_ORDER, self.seed, epoch, window, bucket.length)
            plans += [replace(whole, bucket=bucket).select(chosen) for chosen in order.reshape(batches, bucket.rows)]
            first_row += len(order)
        return [plans[index] for index in shuffled(len(plans), Use.BATCH_ORDER, self.seed, epoch, window)]
