"""A part: the tokens of one file, or of one piece of a large file. Stores that have the same file share its parts.

parts/KEY/shard-NNNNN.bin    blocks end to end, and then their summary
parts/KEY/shard-NNNNN.json   where that summary is, and the shard's counts; marks the shard as finished
parts/KEY/part.json          the same for all the shards, and the reader's counts and notes; written last
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.store.arrays import Hashes, pack_arrays, unpack_arrays
from mlm_tpu.store.blocks import TEXT, Field, encode_block
from mlm_tpu.store.extents import Extent


class Shard(NamedTuple):
    summary: Extent  # Its file is the shard's.
    records: int
    tokens: int


@dataclass(frozen=True)
class Part:
    folder: str  # from the cache's folder: "parts/KEY"
    shards: list[Shard]  # each with at least one record
    counts: Counter[str]  # of what was read and tokenized, such as "words" and "skipped"
    notes: list[str]  # what the reader detected by itself, such as a delimiter


class ShardSummary(NamedTuple):
    """All that splitting and indexing need of a shard, so that neither reads its tokens."""

    hashes: Hashes  # [records]: of each record's text
    groups: Hashes  # [records]: of each record's holdout group. Empty without data.holdout_by.
    lengths: NDArray[np.uint32]  # [records]: in tokens
    block_records: NDArray[np.uint32]  # [blocks]
    block_offsets: NDArray[np.uint64]  # [blocks]
    block_sizes: NDArray[np.uint32]  # [blocks]
    block_checksums: Hashes  # [blocks]

    @classmethod
    def decode(cls, data: bytes | memoryview) -> "ShardSummary":
        return cls(**unpack_arrays(data))


def encode_shard(file: str, blocks: Sequence[dict[str, Field]], hashes: Hashes, groups: Hashes) -> tuple[bytes, Shard]:
    """The bytes to write to `file`, and their description."""
    encoded_blocks = [encode_block(block) for block in blocks]
    offsets = np.cumsum([0, *map(len, encoded_blocks)], dtype=np.uint64)
    summary = ShardSummary(
        hashes=hashes,
        groups=groups,
        lengths=np.concatenate([block[TEXT].lengths for block in blocks]).astype(np.uint32),
        block_records=np.array([len(block[TEXT].lengths) for block in blocks], np.uint32),
        block_offsets=offsets[:-1],
        block_sizes=np.diff(offsets).astype(np.uint32),
        block_checksums=np.array([Extent.of(block, file).checksum for block in encoded_blocks], np.uint64),
    )
    encoded_summary = pack_arrays(summary._asdict())
    shard = Shard(Extent.of(encoded_summary, file, int(offsets[-1])), len(hashes), int(summary.lengths.sum()))
    return b"".join([*encoded_blocks, encoded_summary]), shard
