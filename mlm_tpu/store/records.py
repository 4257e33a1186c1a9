"""Records whose tokens are in memory, or mapped into it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.store.arrays import Ints


class Records:
    """A record is a range of positions in the token arrays, which count on from one array to the next.

    Attributes:
        starts: [records], the position of each record's first token.
        lengths: [records], each record's number of tokens.
    """

    def __init__(self, token_arrays: Sequence[NDArray[Any]], starts: Ints, lengths: Ints) -> None:
        self.token_arrays = token_arrays
        self.starts = starts
        self.lengths = lengths
        self._array_starts = np.cumsum([0, *map(len, token_arrays)])

    @classmethod
    def end_to_end(cls, token_arrays: Sequence[NDArray[Any]], lengths: NDArray[Any]) -> "Records":
        """Records that fill the token arrays without a gap."""
        lengths = lengths.astype(np.int64)
        return cls(token_arrays, np.cumsum(lengths) - lengths, lengths)

    @classmethod
    def concatenate(cls, groups: Sequence["Records"]) -> "Records":
        if len(groups) == 1:
            return groups[0]
        token_arrays = [array for group in groups for array in group.token_arrays]
        offsets = np.cumsum([0, *(group._array_starts[-1] for group in groups[:-1])])
        starts = np.concatenate([group.starts + offset for group, offset in zip(groups, offsets, strict=True)])
        return cls(token_arrays, starts, np.concatenate([group.lengths for group in groups]))

    def select(self, which: NDArray[Any]) -> "Records":
        """The records at these indices, or where this mask is true."""
        return Records(self.token_arrays, self.starts[which], self.lengths[which])

    def read(self, starts: Ints, lengths: Ints) -> NDArray[np.int32]:
        """[ranges], [ranges] -> [sum(lengths)]: the tokens of these ranges. Each must lie within one record."""
        arrays = np.searchsorted(self._array_starts[:-1], starts, side="right") - 1
        local_starts = starts - self._array_starts[arrays]
        ranges = zip(arrays.tolist(), local_starts.tolist(), (local_starts + lengths).tolist(), strict=True)
        pieces = [self.token_arrays[array][start:end] for array, start, end in ranges]
        if not pieces:
            return np.empty(0, np.int32)
        return np.concatenate(pieces, dtype=np.int32)

    def __len__(self) -> int:
        return len(self.lengths)
