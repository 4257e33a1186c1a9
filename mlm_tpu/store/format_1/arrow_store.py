"""Reading a token store of format 1, which is mapped into memory whole. It has no checksums.

It is a folder of Arrow files, and is complete once it has `store.json`, which lists them. Each has one record per row:
`tokens`, its ids; `hash`, the hash of its text; and with `data.holdout_by` also `group`, the hash of its holdout group.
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

from mlm_tpu.errors import UserError, first_line, require_format
from mlm_tpu.storage import Location
from mlm_tpu.store.arrays import Hashes, Ints

FORMAT = 1
INDEX = "store.json"
_COUNTS_KEY = "tally"


class ArrowStore:
    """The stores of one or more sources, concatenated.

    Attributes:
        counts: what was counted while the sources were read and tokenized, such as "words" and "skipped".
        notes: what the readers detected by themselves, such as a delimiter, for the user to check.
        source_ends: [sources], the index after each source's last record.
        hashes: [records], the hash of each record's text.
        lengths: [records], each record's number of tokens.
        shard_tokens: the tokens of each shard.
    """

    def __init__(self, *folders: Path) -> None:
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
        self.shard_tokens = [shard["tokens"].values.to_numpy() for shard in self._shards]

    def groups(self) -> Hashes:
        """[records]: the hash of each record's holdout group. Without any `data.holdout_by`, it is `hashes` itself."""
        columns = ["group" if "group" in shard.schema.names else "hash" for shard in self._shards]
        if "group" not in columns:
            return self.hashes
        return np.concatenate([shard[column].to_numpy() for shard, column in zip(self._shards, columns, strict=True)])


@dataclass(frozen=True)
class RecordSubset:
    """A subset of a store's records, such as the training split."""

    indices: Ints  # [records], ascending


def read_index(file: Location) -> dict[str, Any]:
    """A ValueError says how it is damaged."""
    index = json.loads(file.read_bytes())
    if not isinstance(index, dict):
        raise ValueError(f"{file.name} is not an object")
    if not isinstance(index.get("format"), int):
        raise ValueError(f"{file.name} has no format")
    require_format(index["format"], [FORMAT], file.parent)
    for key in ("shards", "notes"):
        if not isinstance(index.get(key), list) or not all(isinstance(item, str) for item in index[key]):
            raise ValueError(f"{file.name} has no list of {key}")
    counts = index.get(_COUNTS_KEY)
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
        mapped_shards = [_memory_map(folder / name) for name in index["shards"]]
        if not any(len(shard) for shard in mapped_shards):
            raise ValueError(f"{INDEX} lists no record")
    return mapped_shards, index[_COUNTS_KEY], index["notes"]


def _memory_map(file: Path) -> pa.RecordBatch:
    # The mapping outlives the file descriptor, and a store may have more shards than a process has descriptors.
    with pa.memory_map(str(file)) as source:
        return pa.ipc.open_file(source).get_batch(0)
