"""Cutting a large file into pieces that are read independently, and reading a piece in chunks of records."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mlm_tpu.readers.arrow import row_group_starts
from mlm_tpu.readers.context import Place, RawRecord, ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.demo import demo_file
from mlm_tpu.readers.formats import detect_format, format_from_extension
from mlm_tpu.readers.input_file import COMPRESSION_SUFFIXES, InputFile, open_input
from mlm_tpu.readers.records import RecordBatch, TokenIds
from mlm_tpu.storage import Location

# Each piece becomes a part of the token store, and no block spans two. So changing one of these is a new store format.
_PIECES_PER_FILE = 32
_MIN_PIECE_BYTES = 4 << 20
_MIN_PARQUET_PIECE_BYTES = 64 << 20  # The Hub's usual format. Each piece costs requests, which the Hub limits.
_MAX_PIECE_BYTES = 128 << 20

_CHUNK_SIZE = 1 << 20  # in characters, or in token ids


@dataclass(frozen=True)
class Piece:
    """The records that belong to a range of a file's bytes. In order, a file's pieces have each record once."""

    file: Location
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class RecordChunk(NamedTuple):
    """Consecutive records that are not empty, before data.transform."""

    records: list[str] | TokenIds
    places: Sequence[Place]  # [records]: for `ReadContext.where`
    labels: Sequence[str | None] | None  # [records]: the cells that data.holdout_by names, if it names a column
    bytes_read: int  # of the piece, so far


def cut_file(corpus: Corpus, file: Location) -> list[Piece]:
    """The pieces of a file: a pure function of its bytes and the reading options. A file that cannot be cut is one."""
    size = corpus.snapshots[file].size
    piece_bytes = min(max(size // _PIECES_PER_FILE, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
    if format_from_extension(file) == "parquet":
        piece_bytes = max(piece_bytes, _MIN_PARQUET_PIECE_BYTES)
    is_named_as_archive = file.suffix.lower() in COMPRESSION_SUFFIXES
    if size <= piece_bytes or is_named_as_archive or corpus.options.max_records or file == demo_file():
        return [Piece(file, 0, size)]

    context = ReadContext(corpus.options, file=file)
    with open_input(file, context) as opened:
        format_name = detect_format(file, opened, corpus.options)
        starts: Sequence[int] = [0]
        if format_name == "parquet" and not opened.is_compressed:
            starts = _spaced_out(row_group_starts(opened, context), piece_bytes)
        elif _can_cut_text(opened, format_name, corpus, piece_bytes):
            starts = range(0, size, piece_bytes)
    return [Piece(file, start, stop) for start, stop in pairwise([*starts, size])]


def _spaced_out(positions: list[int], distance: int) -> list[int]:
    """0, and each position that is at least `distance` after the last one that was kept."""
    kept = [0]
    for position in positions:
        if position - kept[-1] >= distance:
            kept.append(position)
    return kept


def _can_cut_text(file: InputFile, format_name: str, corpus: Corpus, piece_bytes: int) -> bool:
    """CSV cannot be: only the quotes before it tell whether a line break is within a cell."""
    if file.is_compressed or file.encoding != "utf-8":
        return False
    if format_name != "text":
        return format_name in ("jsonl", "fasta")
    is_header_in_first_piece = file.head.count(b"\n", 0, piece_bytes) >= (corpus.options.header or 0)
    return corpus.options.unit != "file" and is_header_in_first_piece


def read_piece(corpus: Corpus, piece: Piece, context: ReadContext) -> Iterator[RecordChunk]:
    """The piece's records, which are counted in `context`. It stops once that has counted data.max_records.

    Only this `context` turns the chunks' places into lines of the file, and only until it reads another piece.
    """
    counts = context.counts
    limit = corpus.options.max_records
    if limit and counts["read"] >= limit:
        return
    context.accepts_token_ids = True
    is_whole_file = piece.size == corpus.snapshots[piece.file].size
    byte_range = None if is_whole_file else range(piece.start, piece.stop)

    pending = _PendingChunk()
    with closing(corpus.read_file(piece.file, context, byte_range)) as items:
        for item in items:
            if isinstance(item, RecordBatch):
                item, size = _count_and_drop_empty(item, context)
            else:
                size = len(item.text)
                counts["read" if size else "empty"] += 1
            if not size:
                continue
            # A full chunk waits for the next record, so that the last chunk can say that the whole piece is read.
            if pending.size >= _CHUNK_SIZE:
                bytes_read = min(max(context.position - piece.start, 0), piece.size)
                yield pending.to_chunk(context, bytes_read)
                pending = _PendingChunk()
            pending.add(item, size)
            if counts["read"] == limit:
                break
    if pending.size:
        yield pending.to_chunk(context, piece.size)


def _count_and_drop_empty(batch: RecordBatch, context: ReadContext) -> tuple[RecordBatch, int]:
    """The records that are not empty, up to data.max_records, and their total size."""
    sizes = batch.sizes()
    is_filled = sizes > 0
    is_wanted = np.ones_like(is_filled)
    if context.options.max_records:
        read_before = context.counts["read"] + np.cumsum(is_filled) - is_filled
        is_wanted = read_before < context.options.max_records
    is_kept = is_filled & is_wanted
    for key, is_counted in [("read", is_kept), ("empty", is_wanted & ~is_filled)]:
        if is_counted.any():
            context.counts[key] += int(np.count_nonzero(is_counted))
    return batch.select(is_kept), int(sizes[is_kept].sum())


class _PendingChunk:
    def __init__(self) -> None:
        self.size = 0
        self._texts: list[str] = []
        self._token_ids: list[TokenIds] = []  # A reader gives these or texts, never both.
        self._places: list[Place] = []
        self._labels: list[str | None] = []

    def add(self, item: RawRecord | RecordBatch, size: int) -> None:
        if isinstance(item, RawRecord):
            self.size += size + 1
            self._texts.append(item.text)
            self._places.append(item.place)
            self._labels.append(item.label)
            return
        self.size += size + len(item.places)
        if isinstance(item.records, TokenIds):
            self._token_ids.append(item.records)
        else:
            self._texts += item.records
        self._places += item.places
        self._labels += item.labels

    def to_chunk(self, context: ReadContext, bytes_read: int) -> RecordChunk:
        records: list[str] | TokenIds = self._texts
        if self._token_ids:
            ids, lengths = zip(*self._token_ids, strict=True)
            records = TokenIds(np.concatenate(ids), np.concatenate(lengths))
        elif context.detected.has_token_ids:
            records = TokenIds.from_texts(self._texts)
        labels = self._labels if context.options.group_column else None
        return RecordChunk(records, self._places, labels, bytes_read)
