"""Putting a batch that every host has whole on the devices, divided by row."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.models.objective import Batch


def put_rows(arrays: Mapping[str, np.ndarray], placement: Placement) -> Batch:
    by_row = NamedSharding(placement.mesh, PartitionSpec(*placement.batch.spec[1:]))
    return {
        name: jax.make_array_from_callback(array.shape, by_row, array.__getitem__) for name, array in arrays.items()
    }
