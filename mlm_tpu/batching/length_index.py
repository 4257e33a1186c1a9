"""Finding the n-th example of a length, in an order that is shuffled anew each epoch. Stored runs resume on it."""

import numpy as np

from mlm_tpu.store.arrays import Ints
from mlm_tpu.tasks.hashing import Purpose, hashed, permute
from mlm_tpu.tasks.ragged import Ragged


class LengthIndex:
    """Examples sorted by length. A rank is a place in that order. The examples are numbered from `first_example`."""

    def __init__(self, lengths: Ints, first_example: int) -> None:
        self.size = len(lengths)
        self.ranks_by_length = Ragged(np.bincount(lengths))
        self._first_example = first_example
        smallest_dtype = np.min_scalar_type(lengths.max())  # NumPy sorts small integers by radix.
        self._sorted = np.argsort(lengths.astype(smallest_dtype), kind="stable").astype(np.min_scalar_type(self.size))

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
        return self._first_example + self._sorted[shuffled_ranks].astype(np.int64)
