"""Positions that enter through attention: rotary embeddings (RoPE), and T5's relative position bias."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mlm_tpu.models.layers import LayerFactory


@dataclass(frozen=True)
class Rotary:
    cos: jax.Array  # [rows, 1, length, head_dim / 2]
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, frequencies: tuple[float, ...]) -> "Rotary":
        """For positions [rows, length]."""
        angles = positions[:, None, :, None] * np.array(frequencies, np.float32)
        return cls(jnp.cos(angles), jnp.sin(angles))

    def __call__(self, x: jax.Array) -> jax.Array:
        """[rows, heads, length, head_dim] -> the same."""
        first, second = jnp.split(x, 2, axis=-1)
        rotated = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


class RelativeBias(nnx.Module):
    """A learned attention bias for each head and bucket of distances."""

    def __init__(self, factory: LayerFactory, *, causal: bool) -> None:
        spec = factory.spec
        self.causal = causal
        self.max_distance = spec.relative_max_distance
        self.bias = nnx.Param(factory.rngs.params.normal((spec.relative_buckets, spec.heads)) * spec.width**-0.5)

    def __call__(self, length: int) -> jax.Array:
        """[heads, length, length]."""
        by_offset = self._by_offset(length)
        # Each row is the one above, moved by one. Reading copies of it at a shorter stride makes that without a
        # gather, whose gradient would be a scatter of length x length values.
        stride = 2 * length - 1
        skewed = jnp.tile(by_offset, length)[:, : length * stride].reshape(-1, length, stride)
        return skewed[:, :, length - 1 :]

    def at(self, position: jax.Array, length: int) -> jax.Array:
        """[heads, length], for the one query at `position`."""
        return jax.lax.dynamic_slice_in_dim(self._by_offset(length), length - 1 - position, length, axis=1)

    def _by_offset(self, length: int) -> jax.Array:
        """[heads, 2 * length], from the key `length - 1` before its query onwards."""
        offsets = np.arange(1 - length, length + 1)
        buckets = relative_position_buckets(offsets, self.bias.shape[0], self.max_distance, self.causal)
        return self.bias[...][buckets].T


def relative_position_buckets(offsets: np.ndarray, buckets: int, max_distance: int, causal: bool) -> np.ndarray:
    """The bucket of a key that is so far after its query: one for each short distance, then logarithmic ones."""
    if causal:
        distances = np.maximum(-offsets, 0)
        first_bucket = np.zeros_like(offsets)
    else:
        buckets //= 2  # for each direction
        distances = abs(offsets)
        first_bucket = (offsets > 0) * buckets
    exact = buckets // 2
    # In float32, as the published models were trained: a distance on a bucket's edge could fall either way.
    logarithm = np.log(np.maximum(distances, exact).astype(np.float32) / exact) / math.log(max_distance / exact)
    logarithmic = np.minimum(exact + (logarithm * (buckets - exact)).astype(int), buckets - 1)
    return first_bucket + np.where(distances < exact, distances, logarithmic)
