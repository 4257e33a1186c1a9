"""Records cut to what a row holds. An example is what gets one attention segment."""

from typing import Protocol

import numpy as np

from mlm_tpu.store.token_store import Ints, Records
from mlm_tpu.tasks.hashing import Keys, Use, below, hashed
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import Tokens


class Examples(Protocol):
    lengths: Ints
    source_ends: Ints

    def read(self, numbers: Ints, keys: Keys) -> Tokens:
        """These examples' tokens, end to end."""


class Pieces:
    """Records as they are, but for overlong ones: those are split, cropped anew for each key, or truncated."""

    def __init__(self, records: Records, longest: int, overlong: str) -> None:
        self._store, self._starts, lengths = records.store, records.starts, records.lengths
        self.source_ends = records.source_ends
        if overlong == "split":
            long = np.flatnonzero(lengths > longest)  # These are few, and their later pieces go in behind them.
            later = Ragged((lengths[long] - 1) // longest)
            places, skipped = later.spread(long + 1), (later.offsets + 1) * longest
            self.source_ends = self.source_ends + np.searchsorted(places, self.source_ends, side="right")
            self._starts = np.insert(self._starts, places, later.spread(self._starts[long]) + skipped)
            lengths = np.insert(lengths, places, later.spread(lengths[long]) - skipped)
        self.lengths = np.minimum(lengths, longest)
        self._slack = lengths - self.lengths if overlong == "crop" else None

    def read(self, numbers: Ints, keys: Keys) -> Tokens:
        shifts = 0 if self._slack is None else below(hashed(Use.CROP, keys), self._slack[numbers] + 1)
        return self._store.read(self._starts[numbers] + shifts, self.lengths[numbers])


class Stream:
    """Each source's records joined in file order, with `separator` between if there is one, and cut into full rows."""

    def __init__(self, records: Records, longest: int, separator: int | None) -> None:
        self._store, self._starts, self._lengths = records.store, records.starts, records.lengths
        self._separator, self._stream = separator, Ragged(self._lengths + (separator is not None))
        edges = np.append(0, self._stream.ends)[np.append(0, records.source_ends)]
        ends = edges[1:] - (separator is not None)  # The objective closes a source's last row itself.
        rows = Ragged(-(-np.maximum(ends - edges[:-1], 0) // longest))
        self._begins = rows.spread(edges[:-1]) + rows.offsets * longest
        self.lengths, self.source_ends = np.minimum(rows.spread(ends) - self._begins, longest), rows.ends

    def read(self, numbers: Ints, keys: Keys) -> Tokens:
        begins = self._begins[numbers]
        ends = begins + self.lengths[numbers]
        first, last = np.searchsorted(self._stream.ends, [begins, ends - 1], side="right")
        parts = Ragged(last - first + 1)
        records = parts.ranges(first)
        start = np.maximum(parts.spread(begins) - self._stream.starts[records], 0)
        stop = parts.spread(ends) - self._stream.starts[records]
        lengths = np.minimum(stop, self._lengths[records]) - start
        tokens = self._store.read(self._starts[records] + start, lengths)
        if self._separator is None:
            return tokens
        return np.insert(tokens, np.cumsum(lengths)[stop > self._lengths[records]], self._separator)
