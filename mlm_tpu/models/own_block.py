"""`model.block`: the user's own layer. `BlockParts`, `BlockContext` and the parts' calls are public.

docs/own-code.md describes them.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mlm_tpu.models.attention import Attention
from mlm_tpu.models.blocks import BlockInputs, input_is_normed, mask_and_rotary
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.layers import FeedForward, LayerFactory
from mlm_tpu.readers.model_code import ModelCode

_INIT_REMEDY = "A block is made as Block(parts, **model.block_args), and keeps a list of modules in an nnx.List."
_CALL_REMEDY = "A block is called as block(x, context). docs/own-code.md has their shapes, and the calls of the parts."


class BlockContext:
    """What a block is called with, besides the hidden states."""

    def __init__(self, inputs: BlockInputs, dropout: Dropout, layer: int | jax.Array) -> None:
        self._inputs = inputs
        self._dropout = dropout
        self.layer = jnp.asarray(layer)  # from 0. It is an array, since layers run under `scan`.
        self.segment_ids = inputs.mask.query_segment_ids  # [rows, length]: a number for each record, and 0 for padding
        self.positions = _positions_in_records(self.segment_ids)  # [rows, length]
        self.mask = inputs.mask.allowed()  # [rows, length, length]: whether two tokens are of the same record

    def dropout(self, x: jax.Array) -> jax.Array:
        """At the rate `model.dropout` in training, with a new mask at each call."""
        return self._dropout(x)


class SelfAttention(Attention):
    """The architecture's attention within each record, with its positions, its local window and its kernel."""

    def __init__(self, factory: LayerFactory, layer: int) -> None:
        super().__init__(factory)
        self.spec = factory.spec
        self.layer = layer

    def __call__(self, x: jax.Array, context: BlockContext) -> jax.Array:  # type: ignore[override]
        """[rows, length, width] -> the same."""
        return self.attend(*self.project(x), context)

    def project(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The queries, keys and values, each [rows, heads, length, head_dim]."""
        return self.queries(x), *self.keys_and_values(x)

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array, context: BlockContext) -> jax.Array:
        """Positions, attention and the output projection: [rows, length, width]."""
        mask, rotary = mask_and_rotary(self.spec, self.layer, context._inputs)
        if rotary:
            query = rotary(query)
            key = rotary(key)
        return self.combine(query, key, value, mask, context._dropout)


class BlockFeedForward(FeedForward):
    def __call__(self, x: jax.Array, context: BlockContext) -> jax.Array:  # type: ignore[override]
        """[rows, length, width] -> the same."""
        return super().__call__(x, context._dropout)


class BlockParts:
    """What a block is built from. Each part has the architecture's biases, initialisation and precision."""

    def __init__(self, factory: LayerFactory, layer: int) -> None:
        spec = factory.spec
        self._factory = factory
        self._layer = layer
        self.layers = spec.layers
        self.width = spec.width
        self.heads = spec.heads
        self.head_dim = spec.head_dim
        self.ffn = spec.ffn
        self.input_is_normed = input_is_normed(spec, layer)
        self.dtype = factory.compute.dtype
        self.rngs = factory.rngs

    def attention(self) -> SelfAttention:
        return SelfAttention(self._factory, self._layer)

    def feed_forward(self) -> BlockFeedForward:
        return BlockFeedForward(self._factory)

    def norm(self, width: int | None = None) -> nnx.LayerNorm | nnx.RMSNorm:
        return self._factory.norm(width)

    def linear(self, inputs: int, outputs: int) -> nnx.Linear:
        return self._factory.linear(inputs, outputs)


@dataclass(frozen=True)
class OwnBlocks:
    """How a stack makes and calls the user's blocks."""

    code: ModelCode

    def make(self, factory: LayerFactory, layer: int) -> nnx.Module:
        block_class = self.code.load()
        if not (isinstance(block_class, type) and issubclass(block_class, nnx.Module)):
            raise self.code.error("is not a Flax NNX module.\nName a subclass of flax.nnx.Module.")
        make_block: Any = block_class
        with self.code.explaining_errors(_INIT_REMEDY):
            block = make_block(BlockParts(factory, layer), **self.code.arguments)
        self._require_only_weights(block)
        return block

    def call(
        self, block: Any, x: jax.Array, inputs: BlockInputs, dropout: Dropout, layer: int | jax.Array
    ) -> jax.Array:
        with self.code.explaining_errors(_CALL_REMEDY):
            output = block(x, BlockContext(inputs, dropout, layer))
        if getattr(output, "shape", None) != x.shape:
            found = getattr(output, "shape", type(output).__name__)
            raise self.code.error(f"returned {found} for an input of shape {x.shape}.\nReturn one array of that shape.")
        return output.astype(x.dtype)  # A float32 weight would otherwise undo mixed precision.

    def _require_only_weights(self, block: nnx.Module) -> None:
        """All that a model holds is trained and saved as float32 weights."""
        state = nnx.to_flat_state(nnx.state(block))
        if not state:
            raise self.code.error("has no weights.\nKeep its parts as attributes, and a list of them in an nnx.List.")
        for path, value in state:
            name = ".".join(map(str, path))
            if not isinstance(value, nnx.Param):
                raise self.code.error(
                    f"holds {name}, which is no nnx.Param, and a block can keep no other state.\n"
                    "Make a constant in __call__, use context.dropout for dropout, and parts.norm() for a norm."
                )
            dtype = getattr(value.get_value(), "dtype", type(value.get_value()).__name__)
            if dtype != jnp.float32:
                raise self.code.error(f"has a weight {name} of type {dtype}.\nMake it a float32 array.")


def _positions_in_records(segment_ids: jax.Array) -> jax.Array:
    """[rows, length]: each token's distance from the first of its record."""
    columns = jnp.arange(segment_ids.shape[1])
    is_first = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return columns - jax.lax.cummax(jnp.where(is_first, columns, 0), axis=1)
