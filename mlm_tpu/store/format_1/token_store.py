"""Reading a token store: a corpus that was tokenized once, and is mapped into memory from then on.

A store is a folder of Arrow files (see `shards`). It is complete once it has `store.json`, which lists them.
"""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlm_tpu.errors import UserError, first_line, require_format
from mlm_tpu.storage import Location
from mlm_tpu.store.format_1 import shards

FORMAT = 1
INDEX = "store.json"
_ENTROPY_SAMPLE_TOKENS = 1 << 24

Ints = NDArray[np.int64]
Hashes = NDArray[np.uint64]


class TokenStore:
    """The stores of one or more sources, concatenated. A record is a range of positions in all their tokens.

    Attributes:
        folders: the store of each source.
        counts: what was counted while the sources were read and tokenized, such as "words" and "skipped".
        notes: what the readers detected by themselves, such as a delimiter, for the user to check.
        source_ends: [sources], the index after each source's last record.
        hashes: [records], the hash of each record's text.
        lengths: [records], each record's number of tokens.
        starts: [records], the position of each record's first token.
    """

    def __init__(self, *folders: Path) -> None:
        self.folders = folders
        self.counts = Counter[str]()
        self.notes: list[str] = []
        self._shards: list[pa.RecordBatch] = []
        records_per_source = []
        for folder in folders:
            source_shards, counts, notes = _open_store(folder)
            self.counts.update(counts)
            self.notes += [note for note in notes if note not in self.notes]
            self._shards += [shard for shard in source_shards if len(shard)]
            records_per_source.append(sum(len(shard) for shard in source_shards))

        self.source_ends: Ints = np.cumsum(records_per_source)
        self.hashes: Hashes = np.concatenate([shard["hash"].to_numpy() for shard in self._shards])
        self.lengths: Ints = np.concatenate([np.diff(shard["tokens"].offsets.to_numpy()) for shard in self._shards])
        self.starts: Ints = np.cumsum(self.lengths) - self.lengths

        self._shard_tokens = [shard["tokens"].values.to_numpy() for shard in self._shards]
        shard_lengths = [len(tokens) for tokens in self._shard_tokens]
        self._shard_starts = np.cumsum([0, *shard_lengths[:-1]])

    def groups(self) -> Hashes:
        """[records]: the hash of each record's holdout group. Without any `data.holdout_by`, it is `hashes` itself."""
        columns = ["group" if "group" in shard.schema.names else "hash" for shard in self._shards]
        if "group" not in columns:
            return self.hashes
        return np.concatenate([shard[column].to_numpy() for shard, column in zip(self._shards, columns, strict=True)])

    def read(self, starts: Ints, lengths: Ints) -> NDArray[np.int32]:
        """[ranges], [ranges] -> [sum(lengths)]: the tokens of these ranges. Each must lie within one record."""
        shard_indices = np.searchsorted(self._shard_starts, starts, side="right") - 1
        local_starts = starts - self._shard_starts[shard_indices]
        local_ends = local_starts + lengths
        ranges = zip(shard_indices.tolist(), local_starts.tolist(), local_ends.tolist(), strict=True)
        pieces = [self._shard_tokens[shard][start:end] for shard, start, end in ranges]
        if not pieces:
            return np.empty(0, np.int32)
        return np.concatenate(pieces, dtype=np.int32)


@dataclass(frozen=True)
class Records:
    """A subset of a store's records, such as the training split."""

    store: TokenStore
    indices: Ints  # [records], ascending

    @classmethod
    def whole(cls, store: TokenStore) -> "Records":
        """All the records of a store."""
        return cls(store, np.arange(len(store.lengths)))

    @property
    def starts(self) -> Ints:
        """[records]: the position of each record's first token in the store."""
        return self.store.starts[self.indices]

    @property
    def lengths(self) -> Ints:
        """[records]: each record's number of tokens."""
        return self.store.lengths[self.indices]

    @property
    def source_ends(self) -> Ints:
        """[sources]: the index after each source's last record in this subset."""
        return np.searchsorted(self.indices, self.store.source_ends)

    def __len__(self) -> int:
        return len(self.indices)


def unigram_entropy(records: Records) -> float:
    """The entropy of the token frequencies in nats: the loss of a model that ignores context.

    Of a large corpus, only evenly spaced records are read.
    """
    lengths = records.lengths
    stride = int(lengths.sum()) // _ENTROPY_SAMPLE_TOKENS + 1
    tokens = records.store.read(records.starts[::stride], lengths[::stride])
    counts = np.bincount(tokens)
    probabilities = counts[counts > 0] / counts.sum()
    return float(-(probabilities * np.log(probabilities)).sum())


def read_index(file: Location) -> dict[str, Any]:
    """The JSON file of a store or of one of its parts. A ValueError says how it is damaged."""
    index = json.loads(file.read_bytes())
    if not isinstance(index, dict):
        raise ValueError(f"{file.name} is not an object")
    if file.name == INDEX:
        if not isinstance(index.get("format"), int):
            raise ValueError(f"{file.name} has no format")
        require_format(index["format"], [FORMAT], file.parent)
    for key in ("shards", "notes"):
        if not isinstance(index.get(key), list) or not all(isinstance(item, str) for item in index[key]):
            raise ValueError(f"{file.name} has no list of {key}")
    counts = index.get(shards.COUNTS_KEY)
    if not isinstance(counts, dict) or not all(isinstance(count, int) for count in counts.values()):
        raise ValueError(f"{file.name} has no counts")
    return index


@contextmanager
def reporting_damage(folder: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # Arrow's errors for a damaged file are among these.
        raise UserError(
            f"The token store {folder} is damaged ({first_line(error)}).\nDelete that folder, and it is rebuilt."
        ) from None


def _open_store(folder: Path) -> tuple[list[pa.RecordBatch], dict[str, int], list[str]]:
    """The memory-mapped shards, the counts and the notes of one source's store."""
    with reporting_damage(folder):
        index = read_index(folder / INDEX)
        mapped_shards = [shards.memory_map(folder / name) for name in index["shards"]]
        if not any(len(shard) for shard in mapped_shards):
            raise ValueError(f"{INDEX} lists no record")
    return mapped_shards, index[shards.COUNTS_KEY], index["notes"]
