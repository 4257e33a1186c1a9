"""The train step under `jax.pmap`, taking and giving the same arrays as under `jit`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.multihost_utils import global_array_to_host_local_array, host_local_array_to_global_array
from jax.sharding import PartitionSpec

from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.training.step import Batch, Learner, State

_AXIS = "devices"


def pmapped(learner: Learner, placement: Placement) -> Callable[[State, Batch], Any]:
    def train_step(state: State, batch: Batch) -> Any:
        return learner.train_step(state, batch, axis=_AXIS)

    mesh, whole, by_row = placement.mesh, PartitionSpec(), placement.batch.spec
    step = jax.pmap(
        train_step, _AXIS, in_axes=(None, 1), out_axes=None, devices=list(mesh.devices.flat), donate_argnums=0
    )

    def by_device(batch: Batch) -> Batch:
        return {name: array.reshape(len(array), mesh.size, -1, array.shape[2]) for name, array in batch.items()}

    split = jax.jit(by_device, out_shardings=placement.batch)

    def run(state: State, batch: Batch) -> Any:
        # pmap sees only this host's part of each array.
        own = global_array_to_host_local_array((state, split(batch)), mesh, (whole, by_row))
        return host_local_array_to_global_array(step(*own), mesh, whole)

    return run
