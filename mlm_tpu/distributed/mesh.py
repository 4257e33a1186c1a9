"""The device mesh, and how batches and activations are divided on it. `sharding.py` has the rules for weights."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mlm_tpu.batching.loader import Arrays
from mlm_tpu.config.schema import MeshConfig
from mlm_tpu.errors import UserError
from mlm_tpu.models.kernels.splash import AttendFn

_ROW_AXES = ("data", "fsdp")  # the mesh axes that divide a batch


def require_whole_mesh(settings: MeshConfig, devices: int) -> None:
    if devices % (settings.fsdp * settings.tensor):
        raise UserError(
            f"mesh.fsdp ({settings.fsdp}) x mesh.tensor ({settings.tensor}) does not divide the {devices} "
            "device(s).\nChoose sizes that do: a run resumes on any mesh."
        )


def create_mesh(devices: Sequence[Any], settings: MeshConfig) -> Mesh:
    """Its axes are data, fsdp and tensor. Data parallelism takes the devices that the other two leave."""
    require_whole_mesh(settings, len(devices))
    shape = (len(devices) // (settings.fsdp * settings.tensor), settings.fsdp, settings.tensor)
    if settings.pmap:  # It takes the devices host by host.
        grid = np.array(sorted(devices, key=lambda device: device.process_index)).reshape(shape)
    else:  # Neighbours on the chips' network go side by side.
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, (*_ROW_AXES, "tensor"))


class Placement:
    """On the devices, a batch is [microbatches, rows, ...], with the rows of each microbatch divided among them."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.platform: str = mesh.devices.flat[0].platform
        self.row_shards: int = mesh.shape["data"] * mesh.shape["fsdp"]
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.batch = NamedSharding(mesh, PartitionSpec(None, _ROW_AXES))

    def local_rows(self, row_grid: np.ndarray) -> np.ndarray:
        """Of the row numbers [microbatches, rows], those that this host's devices hold, as one flat array."""
        is_local = np.zeros(row_grid.shape[1], bool)
        for index in self.batch.addressable_devices_indices_map(row_grid.shape).values():
            is_local[index[1] if index else slice(None)] = True
        return row_grid[:, is_local].ravel()

    def put_batch(self, local: Arrays, row_grid: np.ndarray) -> dict[str, jax.Array]:
        """The global batch on the devices, from the rows that `local_rows` names."""
        batch = {}
        for name, array in local.items():
            row_shape = array.shape[1:]
            by_microbatch = array.reshape(len(row_grid), -1, *row_shape)
            batch[name] = jax.make_array_from_process_local_data(self.batch, by_microbatch, row_grid.shape + row_shape)
        return batch

    def shard_activations(self, x: jax.Array) -> jax.Array:
        """Keep activations [rows, ...] divided by row, so that under FSDP it is the weights that travel."""
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(_ROW_AXES)))

    def per_device(self, attend: AttendFn) -> AttendFn:
        """`attend(query, key, value, segment_ids)`, run by each device on its own rows and heads."""
        if jax.sharding.get_abstract_mesh().manual_axes:  # Under pmap it already is.
            return attend
        by_row = PartitionSpec(_ROW_AXES)
        by_head = PartitionSpec(_ROW_AXES, "tensor")
        in_specs = (by_head, by_head, by_head, by_row)
        return jax.shard_map(attend, mesh=self.mesh, in_specs=in_specs, out_specs=by_head, check_vma=False)
