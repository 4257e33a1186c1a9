"""Reading parts back, straight from their files."""

import numpy as np

from mlm_tpu.store.blocks import TEXT, decode_block
from mlm_tpu.store.parts import ShardSummary
from tests.support import contents


def part_files(home):
    """The bytes of every file of every part, by name."""
    return {name: data for name, data in contents(home / "parts").items() if not name.endswith(".lock")}


def _shards(cache, parts):
    for part in parts:
        for shard in part.shards:
            data = (cache.home / shard.summary.file).read_bytes()
            assert shard.summary.matches(data[shard.summary.offset :])
            yield data, ShardSummary.decode(data[shard.summary.offset :])


def stored_summary(cache, parts, name):
    return [value for _, summary in _shards(cache, parts) for value in getattr(summary, name).tolist()]


def stored_blocks(cache, parts):
    return [
        decode_block(data[offset : offset + size])[TEXT]
        for data, summary in _shards(cache, parts)
        for offset, size in zip(summary.block_offsets.tolist(), summary.block_sizes.tolist(), strict=True)
    ]


def stored_ids(cache, parts):
    blocks = stored_blocks(cache, parts)
    return [ids.tolist() for block in blocks for ids in np.split(block.values, np.cumsum(block.lengths)[:-1])]
