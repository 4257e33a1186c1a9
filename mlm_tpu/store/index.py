"""Reading a store's index: which blocks each source has, and which of their records are in which split.

stores/KEY/store.json           the counts, the parts, and the extents of the tables; written last
stores/KEY/tables-NNNNN.bin     a block table for each source and split, and the file table
stores/KEY/entries-NNNNN.bin    for each block, its length histogram and its excluded records
stores/KEY/held-out-NNNNN.bin   blocks with copies of the held-out records
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.cache import digest
from mlm_tpu.errors import require_format
from mlm_tpu.prefetch import map_ahead
from mlm_tpu.storage import Location
from mlm_tpu.store.arrays import Hashes, Ints, NamedArrays, pack_arrays, unpack_arrays
from mlm_tpu.store.blocks import TEXT, decode_block
from mlm_tpu.store.extents import Extent
from mlm_tpu.store.fetching.files import StoreFiles
from mlm_tpu.store.histograms import LengthHistogram
from mlm_tpu.store.parts import ShardSummary
from mlm_tpu.store.records import Records
from mlm_tpu.store.token_store import FORMAT, StoredSource, TokenStore

STORE_FILE = "store.json"
Description = dict[str, Any]

_ENTRIES_PER_READ = 1024
# Extents that are streamed are read in batches, so that a bucket's latency is paid once for many small ones.
_BATCH_BYTES = 4 << 20
_BATCH_EXTENTS = 32
_BATCHES_AHEAD = 3


class ExtentTable(NamedTuple):
    """Extents as columns, since a store may have millions."""

    files: NDArray[np.uint32]  # [extents]: places in the file table's names
    offsets: NDArray[np.uint64]  # [extents]
    sizes: NDArray[np.uint32]  # [extents]
    checksums: Hashes  # [extents]

    def extents(self, rows: Ints, file_names: NDArray[np.bytes_]) -> list[Extent]:
        files, *other_columns = (column[rows].tolist() for column in self)
        return list(map(Extent, [file_names[file].decode() for file in files], *other_columns))

    def to_arrays(self, prefix: str) -> dict[str, NDArray[Any]]:
        return {f"{prefix}.{name}": column for name, column in self._asdict().items()}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, prefix: str) -> "ExtentTable":
        return cls(*(arrays[f"{prefix}.{name}"] for name in cls._fields))


class FileTable(NamedTuple):
    """The files that a store reads."""

    names: NDArray[np.bytes_]  # [files]: from the cache's folder
    summaries: ExtentTable  # of the shards, in file order

    def encode(self) -> bytes:
        return pack_arrays({"names": self.names} | self.summaries.to_arrays("summaries"))

    @classmethod
    def decode(cls, data: bytes) -> "FileTable":
        arrays = unpack_arrays(data)
        return cls(arrays["names"], ExtentTable.from_arrays(arrays, "summaries"))


class BlockTable(NamedTuple):
    """The blocks of one source in one split."""

    blocks: ExtentTable
    entries: ExtentTable
    has_exclusions: NDArray[np.bool_]  # [blocks]
    histogram: LengthHistogram  # of all the records that are not excluded

    def encode(self) -> bytes:
        arrays = self.blocks.to_arrays("blocks") | self.entries.to_arrays("entries")
        arrays["has_exclusions"] = self.has_exclusions
        arrays["lengths"] = self.histogram.lengths
        arrays["counts"] = self.histogram.counts
        return pack_arrays(arrays)

    @classmethod
    def decode(cls, data: bytes) -> "BlockTable":
        arrays = unpack_arrays(data)
        return cls(
            blocks=ExtentTable.from_arrays(arrays, "blocks"),
            entries=ExtentTable.from_arrays(arrays, "entries"),
            has_exclusions=arrays["has_exclusions"],
            histogram=LengthHistogram(arrays["lengths"], arrays["counts"]),
        )


class BlockEntry(NamedTuple):
    """What is known of one block without reading it."""

    lengths: NDArray[Any]  # [distinct]: with `counts`, the histogram of the records that are not excluded
    counts: NDArray[np.uint16]  # [distinct]
    excluded_bits: NDArray[np.uint8]  # one bit for each record; empty if none is excluded

    @classmethod
    def of(cls, lengths: NDArray[Any], is_excluded: NDArray[np.bool_]) -> "BlockEntry":
        """[records], [records]. At least one record is not excluded."""
        histogram = LengthHistogram.of(lengths[~is_excluded])
        return cls(
            lengths=histogram.lengths.astype(np.min_scalar_type(histogram.lengths[-1])),
            counts=histogram.counts.astype(np.uint16),
            excluded_bits=np.packbits(is_excluded) if is_excluded.any() else np.empty(0, np.uint8),
        )

    def encode(self) -> bytes:
        return pack_arrays(self._asdict())

    @classmethod
    def decode(cls, data: memoryview) -> "BlockEntry":
        return cls(**unpack_arrays(data))

    @property
    def histogram(self) -> LengthHistogram:
        return LengthHistogram(self.lengths.astype(np.int64), self.counts.astype(np.int64))


class IndexedSource:
    """A `StoredSource` that holds its block table, and reads all else when it is asked for."""

    def __init__(self, table: BlockTable, file_names: NDArray[np.bytes_], files: StoreFiles) -> None:
        self.blocks = len(table.has_exclusions)
        self.histogram = table.histogram
        self._table = table
        self._file_names = file_names
        self._files = files

    def read_histogram(self, blocks: Ints) -> LengthHistogram:
        if len(blocks) == self.blocks and np.array_equal(np.sort(blocks), np.arange(self.blocks)):
            return self.histogram
        total = LengthHistogram.sum([])
        for start in range(0, len(blocks), _ENTRIES_PER_READ):
            extents = self._table.entries.extents(blocks[start : start + _ENTRIES_PER_READ], self._file_names)
            histograms = [BlockEntry.decode(data).histogram for data in self._files.read(extents, keep=False)]
            total = LengthHistogram.sum([total, *histograms])
        return total

    def load(self, blocks: Ints) -> Records:
        with_exclusions = np.flatnonzero(self._table.has_exclusions[blocks])
        block_extents = self._table.blocks.extents(blocks, self._file_names)
        entry_extents = self._table.entries.extents(blocks[with_exclusions], self._file_names)
        contents = self._files.read(block_extents + entry_extents)

        texts = [decode_block(data)[TEXT] for data in contents[: len(blocks)]]
        lengths = np.concatenate([np.empty(0, np.uint8), *(text.lengths for text in texts)])
        records = Records.end_to_end([text.values for text in texts], lengths)

        block_starts = np.cumsum([0, *(len(text.lengths) for text in texts)])
        is_excluded = np.zeros(len(records), bool)
        for place, data in zip(with_exclusions, contents[len(blocks) :], strict=True):
            in_block = is_excluded[block_starts[place] : block_starts[place + 1]]
            in_block[:] = np.unpackbits(BlockEntry.decode(data).excluded_bits, count=len(in_block))
        return records.select(~is_excluded)


def read_description(folder: Location) -> Description:
    """The contents of a store's `store.json`. A ValueError says how it is damaged."""
    description = json.loads((folder / STORE_FILE).read_bytes())
    if not isinstance(description, dict) or not isinstance(description.get("format"), int):
        raise ValueError("it has no format")
    if description["format"] > FORMAT:  # Its checksum may be of another kind.
        require_format(description["format"], [FORMAT], folder)
    checksum = description.pop("checksum", None)
    if checksum != digest(description):
        raise ValueError("its checksum is wrong")
    if description["key"] != folder.name:
        raise ValueError("it is another store's")
    return description


def open_store(folder: Location, description: Description, files: StoreFiles) -> TokenStore:
    extents = [Extent(*description["files"])]
    extents += [Extent(*source[split]) for source in description["sources"] for split in ("kept", "held_out")]
    # Copies, since a mapped file could be overwritten long after its checksum was checked.
    file_data, *block_data = map(bytes, files.read(extents, keep=False))
    file_table = FileTable.decode(file_data)
    sources: list[StoredSource] = [
        IndexedSource(BlockTable.decode(data), file_table.names, files) for data in block_data
    ]
    held_out = sources[1::2]
    return TokenStore(
        folders=[folder],
        counts=Counter(description["counts"]),
        notes=description["notes"],
        tokens=description["tokens"],
        kept=sources[::2],
        held_out=held_out if any(source.blocks for source in held_out) else None,
        withheld=description["withheld"],
        duplicates=description["duplicates"],
        read_hashes=partial(_read_hashes, file_table, files),
    )


def read_summaries(extents: Sequence[Extent], files: StoreFiles) -> Iterator[ShardSummary]:
    return map(ShardSummary.decode, read_each_once(extents, files))


def read_each_once(extents: Sequence[Extent], files: StoreFiles) -> Iterator[memoryview]:
    """The bytes of each extent in turn. Only a few are in memory at a time."""
    read = partial(files.read, keep=False)
    with closing(map_ahead(read, _batches(extents), workers=_BATCHES_AHEAD, ahead=_BATCHES_AHEAD)) as batches:
        for batch in batches:
            yield from batch


def _batches(extents: Sequence[Extent]) -> Iterator[list[Extent]]:
    batch: list[Extent] = []
    for extent in extents:
        batch.append(extent)
        if len(batch) == _BATCH_EXTENTS or sum(member.size for member in batch) >= _BATCH_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


def _read_hashes(table: FileTable, files: StoreFiles) -> Iterator[Hashes]:
    shards = np.arange(len(table.summaries.files))
    for summary in read_summaries(table.summaries.extents(shards, table.names), files):
        yield summary.hashes
