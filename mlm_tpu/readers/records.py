"""What readers yield: one record, or a batch of them where that saves work for each."""

from collections.abc import Iterator, Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.readers.context import Place, RawRecord


class TokenIds(NamedTuple):
    """Records that were tokenized before they were saved, end to end."""

    ids: NDArray[np.int64]  # [sum(lengths)]
    lengths: NDArray[np.int64]  # [records]

    @classmethod
    def from_texts(cls, texts: list[str]) -> "TokenIds":
        """From records such as "101 7592 102", none of which is empty."""
        lengths = np.array([text.count(" ") + 1 for text in texts], np.int64)
        return cls(np.fromstring(" ".join(texts), np.int64, sep=" "), lengths)

    def to_texts(self) -> Iterator[str]:
        for start, stop in pairwise([0, *np.cumsum(self.lengths).tolist()]):
            yield " ".join(map(str, self.ids[start:stop].tolist()))


class RecordBatch(NamedTuple):
    """Consecutive records. Nothing is reported between them, so reading may stop at any."""

    records: list[str] | TokenIds
    places: Sequence[Place]  # [records]
    labels: Sequence[str | None]  # [records]
    are_lines: bool = False  # An empty one is then a blank line: it is counted, but is no record.

    def sizes(self) -> NDArray[np.int64]:
        """[records]: in characters, or in token ids."""
        if isinstance(self.records, TokenIds):
            return self.records.lengths
        return np.fromiter(map(len, self.records), np.int64, len(self.records))

    def select(self, is_kept: NDArray[np.bool_]) -> "RecordBatch":
        if is_kept.all():
            return self
        flags = is_kept.tolist()
        records: list[str] | TokenIds
        if isinstance(self.records, TokenIds):
            ids, lengths = self.records
            records = TokenIds(ids[np.repeat(is_kept, lengths)], lengths[is_kept])
        else:
            records = list(compress(self.records, flags))
        places = list(compress(self.places, flags))
        return RecordBatch(records, places, list(compress(self.labels, flags)), self.are_lines)

    def one_by_one(self) -> Iterator[RawRecord]:
        texts = self.records.to_texts() if isinstance(self.records, TokenIds) else self.records
        return map(RawRecord, texts, self.places, self.labels)


RecordStream = Iterator[RawRecord | RecordBatch]
