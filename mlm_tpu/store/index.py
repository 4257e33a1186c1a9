"""Reading a store's index: which blocks each source has, and which of their records are in which split.

stores/KEY/store.json           the counts, the files, and the extents of the block tables; written last
stores/KEY/tables-NNNNN.bin     for each source and split, a block table and a length histogram
stores/KEY/entries-NNNNN.bin    for each block, its length histogram and its excluded records
stores/KEY/held-out-NNNNN.bin   blocks with copies of the held-out records
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.cache import digest
from mlm_tpu.errors import require_format
from mlm_tpu.prefetch import map_ahead
from mlm_tpu.storage import Location
from mlm_tpu.store.arrays import Hashes, Ints, pack_arrays, unpack_arrays
from mlm_tpu.store.blocks import TEXT, decode_block
from mlm_tpu.store.extents import Extent
from mlm_tpu.store.files import StoreFiles
from mlm_tpu.store.histograms import LengthHistogram
from mlm_tpu.store.parts import ShardSummary
from mlm_tpu.store.records import Records
from mlm_tpu.store.token_store import FORMAT, StoredSource, TokenStore

MANIFEST = "store.json"
Manifest = dict[str, Any]

_READS_AHEAD = 4
_ENTRIES_PER_READ = 1024


class ExtentTable(NamedTuple):
    """Extents as columns, since a store may have millions."""

    files: NDArray[np.uint32]  # [extents]: places in the manifest's "files"
    offsets: NDArray[np.uint64]  # [extents]
    sizes: NDArray[np.uint32]  # [extents]
    checksums: Hashes  # [extents]

    def extents(self, rows: Ints, file_names: Sequence[str]) -> list[Extent]:
        columns = (column[rows].tolist() for column in self)
        return [Extent(file_names[file], *rest) for file, *rest in zip(*columns, strict=True)]


class BlockTable(NamedTuple):
    """The blocks of one source in one split."""

    blocks: ExtentTable
    entries: ExtentTable
    has_exclusions: NDArray[np.bool_]  # [blocks]
    histogram: LengthHistogram  # of all the records that are not excluded

    def encode(self) -> bytes:
        arrays = {f"blocks.{name}": column for name, column in self.blocks._asdict().items()}
        arrays |= {f"entries.{name}": column for name, column in self.entries._asdict().items()}
        arrays["has_exclusions"] = self.has_exclusions
        arrays["lengths"] = self.histogram.lengths
        arrays["counts"] = self.histogram.counts
        return pack_arrays(arrays)

    @classmethod
    def decode(cls, data: memoryview) -> "BlockTable":
        arrays = unpack_arrays(data)
        return cls(
            blocks=ExtentTable(*(arrays[f"blocks.{name}"] for name in ExtentTable._fields)),
            entries=ExtentTable(*(arrays[f"entries.{name}"] for name in ExtentTable._fields)),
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

    def __init__(self, table: BlockTable, file_names: Sequence[str], files: StoreFiles) -> None:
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


def encode_manifest(manifest: Manifest) -> bytes:
    return json.dumps(manifest | {"checksum": digest(manifest)}).encode()


def read_manifest(folder: Location) -> Manifest:
    """The contents of a store's `store.json`. A ValueError says how it is damaged."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise ValueError("it has no format")
    require_format(manifest["format"], [FORMAT], folder)
    checksum = manifest.pop("checksum", None)
    if checksum != digest(manifest):
        raise ValueError("its checksum is wrong")
    if manifest["key"] != folder.name:
        raise ValueError("it is another store's")
    return manifest


def open_store(folder: Location, manifest: Manifest, files: StoreFiles) -> TokenStore:
    table_extents = [Extent(*source[split]) for source in manifest["sources"] for split in ("kept", "held_out")]
    tables = [BlockTable.decode(data) for data in files.read(table_extents, keep=False)]
    sources: list[StoredSource] = [IndexedSource(table, manifest["files"], files) for table in tables]
    held_out = sources[1::2]
    summaries = [Extent(*summary) for summary in manifest["summaries"]]
    return TokenStore(
        folders=[folder],
        counts=Counter(manifest["counts"]),
        notes=manifest["notes"],
        tokens=manifest["tokens"],
        kept=sources[::2],
        held_out=held_out if any(source.blocks for source in held_out) else None,
        withheld=manifest["withheld"],
        duplicates=manifest["duplicates"],
        read_hashes=lambda: (summary.hashes for summary in read_summaries(summaries, files)),
    )


def read_summaries(extents: Sequence[Extent], files: StoreFiles) -> Iterator[ShardSummary]:
    return map(ShardSummary.decode, read_each_once(extents, files))


def read_each_once(extents: Sequence[Extent], files: StoreFiles) -> Iterator[memoryview]:
    """The bytes of each extent in turn. Only a few are in memory at a time."""

    def read(extent: Extent) -> memoryview:
        return files.read([extent], keep=False)[0]

    with closing(map_ahead(read, extents, workers=_READS_AHEAD, ahead=_READS_AHEAD)) as contents:
        yield from contents
