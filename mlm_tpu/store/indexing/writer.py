"""Writing a store's index (see `index`) from the parts of its sources.

Its binary files are a pure function of the parts, so one that is written again has the checksums that it had.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlm_tpu import console, storage
from mlm_tpu.cache import write_checked_json
from mlm_tpu.storage import Location
from mlm_tpu.store import index
from mlm_tpu.store.arrays import Ints
from mlm_tpu.store.blocks import MAX_BLOCK_BYTES, MAX_BLOCK_RECORDS, TEXT, Field, decode_block, encode_block
from mlm_tpu.store.extents import Extent
from mlm_tpu.store.fetching.files import StoreFiles
from mlm_tpu.store.histograms import LengthHistogram
from mlm_tpu.store.index import BlockEntry, BlockTable, ExtentTable, FileTable
from mlm_tpu.store.indexing.splits import Splits, split_records
from mlm_tpu.store.parts import Part, Shard, ShardSummary
from mlm_tpu.store.token_store import FORMAT

_FILE_BYTES = 1 << 24  # A file is written once it has this many. Changing it is a new format.
_MAX_RECORDS_WITHOUT_PROGRESS_BAR = 1_000_000
_HISTOGRAMS_PER_SUM = 256

Example = dict[str, NDArray[Any]]  # one record's values in each field


class SourceParts(NamedTuple):
    name: str
    parts: list[Part]

    @property
    def shards(self) -> list[Shard]:
        return [shard for part in self.parts for shard in part.shards]


def write_index(
    folder: Location,
    sources: Sequence[SourceParts],
    files: StoreFiles,
    scratch: Path,
    *,
    holdout: float,
    deduplicate: bool,
) -> None:
    """Split the sources' records, and write the store `folder`. `scratch` is a local folder to spill to."""
    shards = [shard for source in sources for shard in source.shards]
    records = sum(shard.records for shard in shards)
    writer = _IndexWriter(folder, files)
    # Each record is read, compared with the others, and indexed.
    with _progress_bar("Finding duplicates and indexing", records, steps=3) as bar:
        summaries = [_read_summaries(source, files, bar) for source in sources]
        with split_records(summaries, records, scratch, bar, share=holdout, deduplicate=deduplicate) as splits:
            described_sources = [writer.add_source(source, splits, bar) for source in sources]
    file_table = writer.finish(shards)

    parts = [part for source in sources for part in source.parts]
    counts = Counter[str]()
    for part in parts:
        counts.update(part.counts)
    description = {
        "format": FORMAT,
        "key": folder.name,
        "sources": described_sources,
        "tokens": sum(shard.tokens for shard in shards),
        "withheld": splits.withheld,
        "duplicates": splits.duplicates,
        "counts": counts,
        "notes": list(dict.fromkeys(note for part in parts for note in part.notes)),
        "parts": list(dict.fromkeys(part.folder for part in parts)),
        "files": file_table,
    }
    write_checked_json(folder / index.STORE_FILE, description)


class _FileSeries:
    """Appends to NAME-00000.bin, NAME-00001.bin and so on. A bucket cannot append, so each is written whole."""

    def __init__(self, folder: Location, name: str) -> None:
        self._folder = folder
        self._name = name
        self._files_written = 0
        self._pending: list[bytes] = []
        self._pending_bytes = 0

    def append(self, data: bytes) -> Extent:
        extent = Extent.of(data, f"stores/{self._folder.name}/{self._file_name()}", self._pending_bytes)
        self._pending.append(data)
        self._pending_bytes += len(data)
        if self._pending_bytes >= _FILE_BYTES:
            self.flush()
        return extent

    def flush(self) -> None:
        if not self._pending:
            return
        storage.write_bytes(self._folder / self._file_name(), b"".join(self._pending))
        self._files_written += 1
        self._pending = []
        self._pending_bytes = 0

    def _file_name(self) -> str:
        return f"{self._name}-{self._files_written:05}.bin"


class _ExtentTableBuilder:
    def __init__(self, file_numbers: dict[str, int]) -> None:
        self._file_numbers = file_numbers  # by name; all the tables of a store share and extend it
        self._columns = [array(code) for code in "IQIQ"]  # the types of an ExtentTable's columns

    def append(self, extent: Extent) -> None:
        file_number = self._file_numbers.setdefault(extent.file, len(self._file_numbers))
        for column, value in zip(self._columns, (file_number, *extent[1:]), strict=True):
            column.append(value)

    def build(self) -> ExtentTable:
        return ExtentTable(*map(np.asarray, self._columns))


class _BlockTableBuilder:
    def __init__(self, entry_files: _FileSeries, file_numbers: dict[str, int]) -> None:
        self._entry_files = entry_files
        self._blocks = _ExtentTableBuilder(file_numbers)
        self._entries = _ExtentTableBuilder(file_numbers)
        self._has_exclusions = bytearray()
        self._histogram = LengthHistogram.sum([])
        self._unsummed_histograms: list[LengthHistogram] = []

    def append(self, block: Extent, lengths: NDArray[Any], is_excluded: NDArray[np.bool_]) -> None:
        """Add a block, unless all its records are excluded."""
        if is_excluded.all():
            return
        entry = BlockEntry.of(lengths, is_excluded)
        self._blocks.append(block)
        self._entries.append(self._entry_files.append(entry.encode()))
        self._has_exclusions.append(len(entry.excluded_bits) > 0)
        self._unsummed_histograms.append(entry.histogram)
        if len(self._unsummed_histograms) == _HISTOGRAMS_PER_SUM:
            self._sum_histograms()

    def build(self) -> BlockTable:
        self._sum_histograms()
        return BlockTable(
            self._blocks.build(), self._entries.build(), np.array(self._has_exclusions, bool), self._histogram
        )

    def _sum_histograms(self) -> None:
        self._histogram = LengthHistogram.sum([self._histogram, *self._unsummed_histograms])
        self._unsummed_histograms = []


class _IndexWriter:
    """Writes the binary files of a store, one source after the other."""

    def __init__(self, folder: Location, files: StoreFiles) -> None:
        self._file_numbers: dict[str, int] = {}
        self._files = files
        self._table_files = _FileSeries(folder, "tables")
        self._entry_files = _FileSeries(folder, "entries")
        self._held_out_files = _FileSeries(folder, "held-out")

    def add_source(self, source: SourceParts, splits: Splits, bar: console.ProgressBar) -> dict[str, Any]:
        """Index the next source, and return what the description says of it."""
        kept = _BlockTableBuilder(self._entry_files, self._file_numbers)
        held_out_rows: list[tuple[Extent, Ints]] = []
        for shard, summary in zip(source.shards, _read_summaries(source, self._files, bar), strict=True):
            is_excluded = splits.excluded.take(shard.records)
            is_evaluated = splits.evaluated.take(shard.records)
            for block, rows in _blocks(shard, summary):
                kept.append(block, summary.lengths[rows], is_excluded[rows])
                if is_evaluated[rows].any():
                    held_out_rows.append((block, np.flatnonzero(is_evaluated[rows])))

        held_out = _BlockTableBuilder(self._entry_files, self._file_numbers)
        for fields in _pack_into_blocks(_read_examples(held_out_rows, self._files)):
            lengths = fields[TEXT].lengths
            held_out.append(self._held_out_files.append(encode_block(fields)), lengths, np.zeros(len(lengths), bool))

        return {
            "name": source.name,
            "kept": self._table_files.append(kept.build().encode()),
            "held_out": self._table_files.append(held_out.build().encode()),
        }

    def finish(self, shards: Sequence[Shard]) -> Extent:
        """Add the file table, write all that is pending, and return that table's extent."""
        summaries = _ExtentTableBuilder(self._file_numbers)
        for shard in shards:
            summaries.append(shard.summary)
        file_table = FileTable(np.array(list(self._file_numbers), np.bytes_), summaries.build())
        extent = self._table_files.append(file_table.encode())
        for series in (self._table_files, self._entry_files, self._held_out_files):
            series.flush()
        return extent


def _progress_bar(title: str, records: int, steps: int) -> AbstractContextManager[console.ProgressBar]:
    if records <= _MAX_RECORDS_WITHOUT_PROGRESS_BAR:
        return nullcontext(console.ProgressBar(title, total=None, done=0))
    return console.progress_bar(title, records * steps)


def _read_summaries(source: SourceParts, files: StoreFiles, bar: console.ProgressBar) -> Iterator[ShardSummary]:
    for summary in index.read_summaries([shard.summary for shard in source.shards], files):
        yield summary
        bar.done += len(summary.hashes)


def _blocks(shard: Shard, summary: ShardSummary) -> Iterator[tuple[Extent, slice]]:
    """Each block of a shard, and which of the shard's records it has."""
    columns = (summary.block_records, summary.block_offsets, summary.block_sizes, summary.block_checksums)
    start = 0
    for records, offset, size, checksum in zip(*(column.tolist() for column in columns), strict=True):
        yield Extent(shard.summary.file, offset, size, checksum), slice(start, start + records)
        start += records


def _read_examples(rows_of_blocks: Sequence[tuple[Extent, Ints]], files: StoreFiles) -> Iterator[Example]:
    """These rows of these blocks, as copies, which keep no block in memory."""
    contents = index.read_each_once([block for block, _ in rows_of_blocks], files)
    for (_, rows), data in zip(rows_of_blocks, contents, strict=True):
        fields = decode_block(data)
        ends = {name: np.cumsum(field.lengths, dtype=np.int64) for name, field in fields.items()}
        for row in rows:
            example = {}
            for name, field in fields.items():
                end = ends[name][row]
                example[name] = field.values[end - int(field.lengths[row]) : end].copy()
            yield example


def _pack_into_blocks(examples: Iterable[Example]) -> Iterator[dict[str, Field]]:
    block: list[Example] = []
    block_bytes = 0
    for example in examples:
        is_full = len(block) == MAX_BLOCK_RECORDS or block_bytes + example[TEXT].nbytes > MAX_BLOCK_BYTES
        if block and is_full:
            yield _as_fields(block)
            block = []
            block_bytes = 0
        block.append(example)
        block_bytes += example[TEXT].nbytes
    if block:
        yield _as_fields(block)


def _as_fields(examples: Sequence[Example]) -> dict[str, Field]:
    fields = {}
    for name in examples[0]:
        values = [example[name] for example in examples]
        fields[name] = Field(np.concatenate(values), np.array([len(value) for value in values]))
    return fields
