"""Multi-head attention within the segments of packed rows."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.kernels.splash import Splash
from mlm_tpu.models.layers import LayerFactory
from mlm_tpu.models.positions import Rotary

_MASKED_SCORE = -1e30  # Finite, so that a query with nothing to attend to gives no NaN.


@dataclass(frozen=True)
class AttentionMask:
    """A query attends to the keys of its own segment, and of those perhaps only the near or the earlier ones."""

    query_segment_ids: jax.Array  # [rows, queries]
    key_segment_ids: jax.Array  # [rows, keys]
    window: int | None = None  # the largest distance, to either side
    causal: bool = False
    bias: jax.Array | None = None  # [heads, queries, keys], or one for each row: added to the scores

    def allowed(self) -> jax.Array:
        """[rows, queries, keys]."""
        allowed = self.query_segment_ids[:, :, None] == self.key_segment_ids[:, None, :]
        _, queries, keys = allowed.shape
        offsets = jnp.arange(keys) - jnp.arange(queries)[:, None]
        if self.window is not None:
            allowed &= abs(offsets) <= self.window
        if self.causal:
            allowed &= offsets <= 0
        return allowed


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: AttentionMask,
    dropout: Dropout,
    splash: Splash | None = None,
) -> jax.Array:
    """Dot-product attention. All are [rows, heads, length, head_dim], and `query` is already scaled."""
    if splash and splash.supports(query.shape[2]):
        needs_xla = mask.bias is not None or mask.causal or dropout.rates.attention
        assert not needs_xla, "the kernel would ignore a bias, a causal mask or dropout"
        return splash(query, key, value, mask.query_segment_ids, mask.window)

    scores = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32)
    if mask.bias is not None:
        scores += mask.bias
    # Adding the mask, and normalising after the matmul, each save both passes a trip through all the scores.
    scores += jnp.where(mask.allowed()[:, None], 0, _MASKED_SCORE)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True))
    weighted_sum = jnp.einsum("bhqk,bhkd->bhqd", dropout.on_attention(weights.astype(value.dtype)), value)
    return (weighted_sum / weights.sum(axis=-1, keepdims=True)).astype(value.dtype)


class Attention(nnx.Module):
    def __init__(self, factory: LayerFactory) -> None:
        spec = factory.spec
        self.heads = spec.heads
        self.splash = factory.compute.splash
        # A model that leaves its scores unscaled starts with smaller queries instead.
        self.scale = spec.head_dim**-0.5 if spec.traits.scales_attention else 1.0
        query_gain = 1.0 if spec.traits.scales_attention else spec.head_dim**-0.5

        all_heads = spec.heads * spec.head_dim
        self.query = factory.linear(spec.width, all_heads, gain=query_gain)
        self.key = factory.linear(spec.width, all_heads)
        self.value = factory.linear(spec.width, all_heads)
        self.output = factory.output_linear(all_heads)

    def __call__(
        self, x: jax.Array, memory: jax.Array, mask: AttentionMask, dropout: Dropout, rotary: Rotary | None = None
    ) -> jax.Array:
        """x [rows, queries, width] attends to memory [rows, keys, width]."""
        query = self.queries(x)
        key, value = self.keys_and_values(memory)
        if rotary:
            query = rotary(query)
            key = rotary(key)
        return self.combine(query, key, value, mask, dropout)

    def queries(self, x: jax.Array) -> jax.Array:
        """[rows, queries, width] -> [rows, heads, queries, head_dim]."""
        return self._split_heads(self.query(x))

    def keys_and_values(self, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        """[rows, keys, width] -> twice [rows, heads, keys, head_dim]."""
        return self._split_heads(self.key(memory)), self._split_heads(self.value(memory))

    def combine(
        self, query: jax.Array, key: jax.Array, value: jax.Array, mask: AttentionMask, dropout: Dropout
    ) -> jax.Array:
        """Attention and the output projection, [rows, queries, width]."""
        attended = attend(query * self.scale, key, value, mask, dropout, self.splash)
        rows, _, queries, _ = attended.shape
        merged_heads = attended.swapaxes(1, 2).reshape(rows, queries, -1)
        return dropout(self.output(merged_heads))

    def _split_heads(self, x: jax.Array) -> jax.Array:
        """[rows, length, heads * head_dim] -> [rows, heads, length, head_dim]."""
        return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)
