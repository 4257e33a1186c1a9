"""Cutting a large file into pieces that are read independently, and reading a piece in chunks of records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.readers.context import Place, RawRecord, ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.storage import Location

_CHUNK_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Piece:
    """The records that belong to a range of a file's bytes. In order, a file's pieces have each record once."""

    file: Location
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class TokenIds(NamedTuple):
    """Records that were tokenized before they were saved, end to end."""

    ids: NDArray[np.int64]  # [sum(lengths)]
    lengths: NDArray[np.int64]  # [records]


class RecordChunk(NamedTuple):
    """Consecutive records that are not empty, before data.transform."""

    records: list[str] | TokenIds
    places: Sequence[Place]  # [records]: for `ReadContext.where`
    labels: Sequence[str | None] | None  # [records]: the cells that data.holdout_by names, if it names a column
    bytes_read: int  # of the piece, so far


def cut_file(corpus: Corpus, file: Location) -> list[Piece]:
    """The pieces of a file: a pure function of its bytes and the reading options. A file that cannot be cut is one."""
    return [Piece(file, 0, corpus.snapshots[file].size)]


def read_piece(corpus: Corpus, piece: Piece, context: ReadContext) -> Iterator[RecordChunk]:
    """The piece's records, which are counted in `context`. It stops once that has counted data.max_records."""
    limit = corpus.options.max_records
    records: list[RawRecord] = []
    characters = 0
    if limit and context.counts["read"] >= limit:
        return
    for record in corpus.non_empty_records([piece.file], context):
        records.append(record)
        characters += len(record.text) + 1
        if context.counts["read"] == limit:
            break
        if characters >= _CHUNK_CHARACTERS:
            yield _chunk(records, 0)
            records = []
            characters = 0
    if records:
        yield _chunk(records, piece.size)


def _chunk(records: list[RawRecord], bytes_read: int) -> RecordChunk:
    texts, places, labels = zip(*records, strict=True)
    return RecordChunk(list(texts), places, labels, bytes_read)
