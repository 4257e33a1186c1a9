"""The default sampler of batch order 1: every example once per epoch, in windows that are stratified by length.

In order of length, every k-th example makes a stratum. Strata are alike in their lengths, and only a shuffle within
each length changes from one epoch to the next. Stored runs resume on this exact order, constants included.
"""

import numpy as np

from mlm_tpu.batching.sampler import Sample
from mlm_tpu.store.arrays import Ints
from mlm_tpu.tasks.hashing import Purpose, hashed, permute
from mlm_tpu.tasks.ragged import Ragged

MIN_WINDOW_EXAMPLES = 262_144
MIN_WINDOW_BATCHES = 64  # A window's last batch is partly empty, so large batches need larger windows.


def count_windows(lengths: Ints, batch_tokens: int) -> int:
    by_examples = len(lengths) // MIN_WINDOW_EXAMPLES
    by_batches = int(lengths.sum()) // batch_tokens // MIN_WINDOW_BATCHES
    return max(1, min(by_examples, by_batches))


class LengthIndex:
    """Examples sorted by length. A rank is a place in that order. The examples are numbered from `first_example`."""

    def __init__(self, lengths: Ints, first_example: int) -> None:
        self.size = len(lengths)
        self.ranks_by_length = Ragged(np.bincount(lengths))
        self._first_example = first_example
        smallest_dtype = np.min_scalar_type(lengths.max())  # NumPy sorts small integers by radix.
        self._sorted = np.argsort(lengths.astype(smallest_dtype), kind="stable")

    @property
    def histogram(self) -> Ints:
        return self.ranks_by_length.lengths

    def lengths_at(self, ranks: Ints) -> Ints:
        return np.searchsorted(self.ranks_by_length.ends, ranks, side="right")

    def examples_at(self, ranks: Ints, seed: int, epochs: int | Ints) -> Ints:
        """The examples at these ranks, once those of each length have been shuffled for the epoch."""
        lengths = self.lengths_at(ranks)
        keys = hashed(Purpose.RECORD_ORDER, seed, self._first_example, epochs, lengths)
        first_ranks = self.ranks_by_length.starts[lengths]
        shuffled_ranks = first_ranks + permute(ranks - first_ranks, self.histogram[lengths], keys)
        return self._first_example + self._sorted[shuffled_ranks]


class EpochSampler:
    """One stratum per window."""

    def __init__(self, lengths: Ints, batch_tokens: int, first_example: int = 0) -> None:
        self._index = LengthIndex(lengths, first_example)
        self.windows = count_windows(lengths, batch_tokens)
        self.epoch_histogram: list[float] = self._index.histogram.tolist()

    def window_histogram(self, window: int) -> Ints:
        ranks_left = self._index.ranks_by_length.ends - window
        examples_up_to_length = -(-ranks_left // self.windows)
        return np.diff(examples_up_to_length, prepend=0)

    def typical_histogram(self) -> list[int]:
        return (-(-self._index.histogram // self.windows)).tolist()

    def sample(self, seed: int, epoch: int, window: int) -> Sample:
        ranks = np.arange(window, self._index.size, self.windows)
        return Sample(self._index.examples_at(ranks, seed, epoch), np.full_like(ranks, epoch))

    def source_epochs(self, source: int) -> float:
        return 1.0
