"""Feeding the devices: each host loads its own rows of the next few batches, on another thread."""

from collections.abc import Generator, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from mlm_tpu.batching.loader import PREFETCHED_BATCHES, Loader
from mlm_tpu.batching.packing import Bucket
from mlm_tpu.batching.planner import START, Cursor
from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.models.objective import Batch
from mlm_tpu.prefetch import map_ahead


class DeviceBatch(NamedTuple):
    bucket: Bucket
    arrays: Batch  # [microbatches, rows, ...]
    tokens: int  # input tokens without padding, over all hosts
    cursor: Cursor = START


def device_batches(
    loader: Loader, numbers: Iterable[int], row_grids: Mapping[Bucket, np.ndarray], placement: Placement
) -> Generator[DeviceBatch, None, None]:
    """The batches of these numbers, cut into microbatches as each bucket's row grid says."""

    def load(number: int) -> DeviceBatch:
        info = loader.planner.describe(number)
        row_grid = row_grids[info.bucket]
        local_arrays = loader.batch(number, placement.local_rows(row_grid))
        return DeviceBatch(info.bucket, placement.put_batch(local_arrays, row_grid), info.real_tokens, info.cursor)

    return map_ahead(load, numbers, workers=1, ahead=PREFETCHED_BATCHES)
