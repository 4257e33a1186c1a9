"""Where weights and batches lie on the devices."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mlm_tpu.batching.loader import Arrays
from mlm_tpu.config.schema import MeshConfig
from mlm_tpu.errors import UserError
from mlm_tpu.models.network import Weights
from mlm_tpu.models.spec import ModelSpec

ROWS = ("data", "fsdp")  # the mesh axes that divide a batch

# The end of a weight's name: the mesh axes that divide its last dimensions. Any other weight is copied to all devices.
_RULES: dict[str, tuple[str | None, ...]] = {
    r"(query|key|value|up|gate)\.kernel": ("fsdp", "tensor"),
    r"(query|key|value|up|gate)\.bias": ("tensor",),
    r"(output|down)\.kernel": ("tensor", "fsdp"),
    r"(tokens|output)\.embedding": ("tensor", "fsdp"),
    r"output_bias": ("tensor",),
    r"positions\.embedding": (None, "fsdp"),
    r"head\.kernel": ("fsdp", None),
}


def row_grid(rows: int, shards: int, passes: int) -> np.ndarray:
    """[passes, rows a pass]: the row numbers of a batch, and after them as many empty rows as make it divide."""
    each = -(-rows // shards)
    each_pass = -(-each // passes)
    return np.arange(-(-each // each_pass) * each_pass * shards).reshape(-1, each_pass * shards)


def require_divisible(spec: ModelSpec, settings: MeshConfig) -> None:
    for axis, size in (("fsdp", "width"), ("tensor", "heads"), ("tensor", "ffn")):
        if getattr(spec, size) % getattr(settings, axis):
            raise UserError(
                f"mesh.{axis} ({getattr(settings, axis)}) does not divide model.{size} ({getattr(spec, size)}).\n"
                f"Choose a mesh.{axis} that does."
            )


class Placement:
    """A batch is [passes, rows, ...], with the rows of each pass divided among the devices."""

    def __init__(self, devices: Sequence[Any], settings: MeshConfig) -> None:
        data, left_over = divmod(len(devices), settings.fsdp * settings.tensor)
        if left_over:
            raise UserError(
                f"mesh.fsdp ({settings.fsdp}) x mesh.tensor ({settings.tensor}) does not divide the {len(devices)} "
                "device(s) here.\nLower them: a run carries on with any mesh."
            )
        shape = data, settings.fsdp, settings.tensor
        # pmap takes the devices host by host; otherwise neighbours on the chips' network go side by side.
        by_host = np.array(sorted(devices, key=lambda device: device.process_index)).reshape(shape)
        grid = (
            by_host if settings.pmap else mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        )
        self.mesh = Mesh(grid, (*ROWS, "tensor"))
        self.platform: str = devices[0].platform
        self.row_shards = data * settings.fsdp
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.batch = NamedSharding(self.mesh, PartitionSpec(None, ROWS))

    def shaped(self, tree: Any, weights: Weights) -> Any:
        """The shapes in `tree`, each with its sharding. A moment lies as its weight does, if it has the same shape."""

        def place(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
            name = next((key.key for key in path if isinstance(key, jax.tree_util.DictKey)), None)
            follows = name in weights and weights[name].shape == leaf.shape
            sharding = self._sharding(str(name), leaf.shape) if follows else self.replicated
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(place, tree)

    def put_weights(self, weights: Weights) -> Weights:
        """From the host's memory. Each device gets only its own part."""
        return {
            name: jax.make_array_from_callback(array.shape, self._sharding(name, array.shape), array.__getitem__)
            for name, array in weights.items()
        }

    def pin_rows(self, x: jax.Array) -> jax.Array:
        """Keep activations divided by row, so that under FSDP it is the weights that travel."""
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(ROWS)))

    def per_device(self, attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """`attend(query, key, value, segments)`, run by each device on its own rows and heads."""
        if jax.sharding.get_abstract_mesh().manual_axes:  # Under pmap it already is.
            return attend
        rows, heads = PartitionSpec(ROWS), PartitionSpec(ROWS, "tensor")
        return jax.shard_map(attend, mesh=self.mesh, in_specs=(heads,) * 3 + (rows,), out_specs=heads, check_vma=False)

    def own_rows(self, grid: np.ndarray) -> np.ndarray:
        """The columns of `grid` that this host's devices hold."""
        held = np.zeros(grid.shape[1], bool)
        for index in self.batch.addressable_devices_indices_map(grid.shape).values():
            held[index[1] if index else slice(None)] = True
        return grid[:, held]

    def put_batch(self, own: Arrays, grid: np.ndarray) -> dict[str, jax.Array]:
        """`own` has the rows that `own_rows` names."""
        return {
            name: jax.make_array_from_process_local_data(
                self.batch, array.reshape(len(grid), -1, array.shape[1]), (*grid.shape, array.shape[1])
            )
            for name, array in own.items()
        }

    def _sharding(self, name: str, shape: tuple[int, ...]) -> NamedSharding:
        rule = next((axes for pattern, axes in _RULES.items() if re.search(f"{pattern}$", name)), ())
        axes = (None,) * (len(shape) - len(rule)) + rule
        # Only the vocabulary can fail to divide, and then it stays whole.
        fitting = [
            axis if axis and size % self.mesh.shape[axis] == 0 else None for axis, size in zip(axes, shape, strict=True)
        ]
        return NamedSharding(self.mesh, PartitionSpec(*fitting))
