"""The token store: a corpus tokenized once, and mapped into memory from then on.

A store is a folder of Arrow shards, and is whole once it has `store.json`, which lists them. A shard has a record to a
row: `tokens`, its ids without control tokens; `hash`, the hash of its text; and perhaps `group`, for the hold-out.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlm_tpu import storage
from mlm_tpu.errors import UserError, first_line, require_format
from mlm_tpu.store import shards

FORMAT = 1
INDEX = "store.json"
_ENTROPY_SAMPLE = 1 << 24

Ints = NDArray[np.int64]


class TokenStore:
    """The stores of some sources, end to end. Tokens are numbered through all, and a record is a range of them."""

    def __init__(self, *folders: Path) -> None:
        self.folders, self.counts = folders, Counter[str]()
        self.notes: list[str] = []
        by_source = [self._open(folder) for folder in folders]
        self._shards = [shard for source in by_source for shard in source if len(shard)]
        self.source_ends: Ints = np.cumsum([sum(map(len, source)) for source in by_source])
        self.hashes = np.concatenate([shard["hash"].to_numpy() for shard in self._shards])
        self.lengths: Ints = np.concatenate([np.diff(shard["tokens"].offsets.to_numpy()) for shard in self._shards])
        self.starts: Ints = np.cumsum(self.lengths) - self.lengths
        self._tokens = [shard["tokens"].values.to_numpy() for shard in self._shards]
        self._shard_starts = np.cumsum([0] + [len(tokens) for tokens in self._tokens[:-1]])

    def groups(self) -> NDArray[np.uint64]:
        """What is held out together: the records of a file or with one value in a column, or else a record's copies."""
        if not any("group" in shard.schema.names for shard in self._shards):
            return self.hashes
        return np.concatenate([s["group" if "group" in s.schema.names else "hash"].to_numpy() for s in self._shards])

    def _open(self, folder: Path) -> list[pa.RecordBatch]:
        try:
            about = storage.read_json(folder / INDEX)
            require_format(about["format"], FORMAT, folder)
            opened = [shards.mapped(folder / name) for name in about["shards"]]
        except (OSError, pa.ArrowInvalid) as error:
            raise UserError(
                f"The token store {folder} is damaged ({first_line(error)}).\nDelete that folder, and it is rebuilt."
            ) from None
        self.counts.update(about["tally"])
        self.notes += [note for note in about["notes"] if note not in self.notes]
        return opened

    def read(self, starts: Ints, lengths: Ints) -> NDArray[np.int32]:
        """Ranges, each inside one record, end to end."""
        homes = np.searchsorted(self._shard_starts, starts, side="right") - 1
        local = starts - self._shard_starts[homes]
        ranges = zip(homes.tolist(), local.tolist(), (local + lengths).tolist(), strict=True)
        return np.concatenate([np.empty(0, np.int32), *(self._tokens[s][a:b] for s, a, b in ranges)], dtype=np.int32)


@dataclass(frozen=True)
class Records:
    """Some records of a store: a split."""

    store: TokenStore
    indices: Ints

    @classmethod
    def whole(cls, store: TokenStore) -> "Records":
        return cls(store, np.arange(len(store.lengths)))

    @property
    def starts(self) -> Ints:
        return self.store.starts[self.indices]

    @property
    def lengths(self) -> Ints:
        return self.store.lengths[self.indices]

    @property
    def source_ends(self) -> Ints:
        """Where each source's records end among these."""
        return np.searchsorted(self.indices, self.store.source_ends)

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def unigram_entropy(self) -> float:
        """In nats: the loss of guessing by frequency alone. A large corpus is sampled."""
        stride = int(self.lengths.sum()) // _ENTROPY_SAMPLE + 1
        counts = np.bincount(self.store.read(self.starts[::stride], self.lengths[::stride]))
        shares = counts[counts > 0] / counts.sum()
        return float(-(shares * np.log(shares)).sum())
