"""The train step under `jax.pmap`, taking and giving the same arrays as under `jit`."""

import jax
from jax.experimental.multihost_utils import global_array_to_host_local_array, host_local_array_to_global_array
from jax.sharding import PartitionSpec

from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.models.objective import Batch
from mlm_tpu.training.state import TrainState
from mlm_tpu.training.step import StepMetrics, TrainStep

PMAP_AXIS = "devices"


def pmap_train_step(train_step: TrainStep, placement: Placement) -> TrainStep:
    """`train_step` sums its gradients over `PMAP_AXIS`."""
    mesh = placement.mesh
    replicated = PartitionSpec()
    devices = list(mesh.devices.flat)
    pmapped = jax.pmap(train_step, PMAP_AXIS, in_axes=(None, 1), out_axes=None, devices=devices, donate_argnums=0)

    def add_device_axis(batch: Batch) -> Batch:
        """[microbatches, rows, width] -> [microbatches, devices, rows of each, width]."""
        return {name: array.reshape(len(array), mesh.size, -1, *array.shape[2:]) for name, array in batch.items()}

    by_device = jax.jit(add_device_axis, out_shardings=placement.batch)

    def run(state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
        # pmap sees only this host's part of each array.
        local = global_array_to_host_local_array((state, by_device(batch)), mesh, (replicated, placement.batch.spec))
        return host_local_array_to_global_array(pmapped(*local), mesh, replicated)

    return run
