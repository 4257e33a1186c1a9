"""A histogram of record lengths. It is sparse, since one record may be a chromosome."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.store.arrays import Ints


@dataclass(frozen=True)
class LengthHistogram:
    lengths: Ints  # those that occur, in tokens, ascending
    counts: Ints  # the records of each

    @classmethod
    def of(cls, lengths: NDArray[Any]) -> "LengthHistogram":
        """The histogram of records with these lengths."""
        distinct_lengths, counts = np.unique(lengths, return_counts=True)
        return cls(distinct_lengths.astype(np.int64), counts)

    @classmethod
    def sum(cls, histograms: Iterable["LengthHistogram"]) -> "LengthHistogram":
        addends = [cls.of(np.empty(0, np.int64)), *histograms]
        lengths, places = np.unique(np.concatenate([addend.lengths for addend in addends]), return_inverse=True)
        counts = np.zeros(len(lengths), np.int64)
        np.add.at(counts, places, np.concatenate([addend.counts for addend in addends]))
        return cls(lengths, counts)

    @property
    def records(self) -> int:
        return int(self.counts.sum())

    @property
    def tokens(self) -> int:
        return int(self.lengths @ self.counts)
