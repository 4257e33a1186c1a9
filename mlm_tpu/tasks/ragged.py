"""Index arithmetic for records of different lengths that lie end to end in one array."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.store.token_store import Ints


class Ragged:
    def __init__(self, lengths: Ints) -> None:
        self.lengths = lengths
        self.ends: Ints = np.cumsum(lengths)
        self.starts: Ints = self.ends - lengths
        self.size = int(lengths.sum())

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """[records] -> [size]: each record's value at all of its elements."""
        return np.repeat(values, self.lengths)

    def ranges(self, starts: Ints) -> Ints:
        """[records] -> [size]: counting up from each record's own start."""
        return np.arange(self.size) + self.spread(starts - self.starts)

    def sums(self, values: NDArray[Any]) -> Ints:
        """[size] -> [records]."""
        running = np.append(0, np.cumsum(values))
        return running[self.ends] - running[self.starts]

    @cached_property
    def owners(self) -> Ints:
        """[size]: the record that each element belongs to."""
        return self.spread(np.arange(len(self.lengths)))

    @cached_property
    def offsets(self) -> Ints:
        """[size]: each element's position in its record."""
        return self.ranges(np.zeros_like(self.starts))
