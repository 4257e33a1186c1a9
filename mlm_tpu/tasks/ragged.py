"""Index arithmetic for sequences of different lengths that lie end to end in one flat array."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.store.arrays import Ints


class Ragged:
    """The layout of the flat array. With lengths [2, 3], starts are [0, 2], ends are [2, 5] and size is 5."""

    def __init__(self, lengths: Ints) -> None:
        self.lengths = lengths
        self.ends: Ints = np.cumsum(lengths)
        self.starts: Ints = self.ends - lengths
        self.size = int(lengths.sum())

    def repeat(self, values: NDArray[Any]) -> NDArray[Any]:
        """[sequences] -> [size]: each sequence's value, at all of its elements."""
        return np.repeat(values, self.lengths)

    def ranges(self, starts: Ints) -> Ints:
        """[sequences] -> [size]: counting up from each sequence's value."""
        return np.arange(self.size) + self.repeat(starts - self.starts)

    def elements(self, sequences: Ints) -> Ints:
        """The flat indices of the elements of these sequences, in their order."""
        return Ragged(self.lengths[sequences]).ranges(self.starts[sequences])

    def sums(self, values: NDArray[Any]) -> Ints:
        """[size] -> [sequences]: the sum over each sequence."""
        running_sum = np.append(0, np.cumsum(values))
        return running_sum[self.ends] - running_sum[self.starts]

    @cached_property
    def owners(self) -> Ints:
        """[size]: the sequence that each element belongs to."""
        return self.repeat(np.arange(len(self.lengths)))

    @cached_property
    def offsets(self) -> Ints:
        """[size]: each element's position in its sequence."""
        return self.ranges(np.zeros_like(self.starts))
