"""The sharding rules: how FSDP and tensor parallelism divide each weight and its optimizer state."""

import re
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mlm_tpu.config.schema import MeshConfig, ModelConfig
from mlm_tpu.errors import UserError
from mlm_tpu.models.network import Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.models.stack import is_stacked, parse_layer_weight

# The end of a weight's name: the mesh axes that divide its last dimensions. Any other weight is replicated.
SHARDING_RULES: dict[str, tuple[str | None, ...]] = {
    r"(query|key|value|up|gate)\.kernel": ("fsdp", "tensor"),
    r"(query|key|value|up|gate)\.bias": ("tensor",),
    r"(output|down)\.kernel": ("tensor", "fsdp"),
    r"(tokens|output)\.embedding": ("tensor", "fsdp"),
    r"output_bias": ("tensor",),
    r"positions\.embedding": (None, "fsdp"),
    r"(head|embedding_projection)\.kernel": ("fsdp", None),
}
_OTHER_LAYER_MATRIX = ("fsdp", None)  # Only the user's own block has one.


def weight_sharding(mesh: Mesh, name: str, shape: tuple[int, ...]) -> NamedSharding:
    rule = _rule(name, shape)
    axes = ((None,) * len(shape) + rule)[len(rule) :]
    # The vocabulary, and ELECTRA's embeddings and generator, can fail to divide. Such an axis stays whole.
    dividing_axes = [
        axis if axis and size % mesh.shape[axis] == 0 else None for axis, size in zip(axes, shape, strict=True)
    ]
    return NamedSharding(mesh, PartitionSpec(*dividing_axes))


def _rule(name: str, shape: tuple[int, ...]) -> tuple[str | None, ...]:
    for pattern, axes in SHARDING_RULES.items():
        if re.search(f"{pattern}$", name):
            return axes
    is_matrix = len(shape) - is_stacked(name) >= 2
    return _OTHER_LAYER_MATRIX if is_matrix and parse_layer_weight(name) else ()


def with_shardings(mesh: Mesh, tree: Any, weights: Weights) -> Any:
    """The shapes in `tree`, each with its sharding.

    A leaf that is under a weight's name and has its shape, such as Adam's moments, is sharded like that weight.
    """

    def sharded_shape(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
        name = next((str(key.key) for key in path if isinstance(key, jax.tree_util.DictKey)), "")
        if name in weights and weights[name].shape == leaf.shape:
            sharding = weight_sharding(mesh, name, leaf.shape)
        else:
            sharding = NamedSharding(mesh, PartitionSpec())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map_with_path(sharded_shape, tree)


def shard_weights(mesh: Mesh, weights: Weights) -> Weights:
    """From the host's memory to the devices. Each gets only its own shard."""
    return {
        name: jax.make_array_from_callback(array.shape, weight_sharding(mesh, name, array.shape), array.__getitem__)
        for name, array in weights.items()
    }


def require_divisible(model: ModelConfig | ModelSpec, settings: MeshConfig) -> None:
    for axis, dimension in (("fsdp", "width"), ("tensor", "heads"), ("tensor", "ffn")):
        shards = getattr(settings, axis)
        size = getattr(model, dimension)
        if size % shards:
            raise UserError(
                f"mesh.{axis} ({shards}) does not divide model.{dimension} ({size}).\nChoose a mesh.{axis} that does."
            )
