"""Attention within segments, and the ways in which position enters it."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.kernels.splash import Splash
from mlm_tpu.models.layers import Parts

_EXCLUDED = -1e30  # Finite, so that a query with nothing to attend to gives no NaN.


@dataclass(frozen=True)
class Scope:
    """What a query may see: keys of its own segment, and of those perhaps only the near or the earlier ones."""

    query_segments: jax.Array  # [rows, queries]
    key_segments: jax.Array  # [rows, keys]
    reach: int | None = None
    causal: bool = False
    bias: jax.Array | None = None  # [heads, queries, keys]

    def mask(self) -> jax.Array:
        """[rows, queries, keys]."""
        allowed = self.query_segments[:, :, None] == self.key_segments[:, None, :]
        ahead = jnp.arange(allowed.shape[2]) - jnp.arange(allowed.shape[1])[:, None]
        if self.reach is not None:
            allowed &= abs(ahead) <= self.reach
        if self.causal:
            allowed &= ahead <= 0
        return allowed


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, scope: Scope, dropout: Dropout, splash: Splash | None = None
) -> jax.Array:
    """Each [rows, heads, length, head_dim]. `query` is already scaled."""
    if splash and splash.takes(query.shape[2]):
        assert (scope.bias, scope.causal, dropout.attention_rate) == (None, False, 0), "the kernel would ignore it"
        return splash(query, key, value, scope.query_segments, scope.reach)
    scores = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32)
    if scope.bias is not None:
        scores += scope.bias
    # Adding the mask, and dividing after the matmul, each spare both passes a trip through all the scores.
    scores += jnp.where(scope.mask()[:, None], 0, _EXCLUDED)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True))
    total = jnp.einsum("bhqk,bhkd->bhqd", dropout.of_attention(weights.astype(value.dtype)), value)
    return (total / weights.sum(axis=-1, keepdims=True)).astype(value.dtype)


@dataclass(frozen=True)
class Rotary:
    cos: jax.Array  # [rows, 1, length, head_dim / 2]
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, frequencies: tuple[float, ...]) -> "Rotary":
        angles = positions[:, None, :, None] * np.array(frequencies, np.float32)
        return cls(jnp.cos(angles), jnp.sin(angles))

    def __call__(self, x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, axis=-1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        spec, inner = parts.spec, parts.spec.heads * parts.spec.head_dim
        self.heads, self.splash = spec.heads, parts.compute.splash
        # T5 leaves the scores unscaled, and starts with smaller queries instead.
        self.scale = 1.0 if spec.arch == "t5" else spec.head_dim**-0.5
        self.query = parts.linear(spec.width, inner, gain=spec.head_dim**-0.5 / self.scale)
        self.key = parts.linear(spec.width, inner)
        self.value = parts.linear(spec.width, inner)
        self.output = parts.linear(inner, spec.width, gain=parts.output_gain)

    def __call__(
        self, x: jax.Array, context: jax.Array, scope: Scope, dropout: Dropout, rotary: Rotary | None = None
    ) -> jax.Array:
        """x [rows, queries, width] attends to context [rows, keys, width]."""
        query, key, value = (
            projected.reshape(*projected.shape[:2], self.heads, -1).swapaxes(1, 2)
            for projected in (self.query(x), self.key(context), self.value(context))
        )
        if rotary:
            query, key = rotary(query), rotary(key)
        attended = attend(query * self.scale, key, value, scope, dropout, self.splash)
        return self.output(attended.swapaxes(1, 2).reshape(*x.shape[:2], -1))


class RelativeBias(nnx.Module):
    """T5's learnt bias for each head and range of distances."""

    def __init__(self, parts: Parts, *, causal: bool) -> None:
        spec = parts.spec
        self.causal, self.max_distance = causal, spec.relative_max_distance
        self.bias = nnx.Param(parts.rngs.params.normal((spec.relative_buckets, spec.heads)) * spec.width**-0.5)

    def __call__(self, length: int) -> jax.Array:
        """[heads, length, length]."""
        ahead = np.arange(1 - length, length + 1)
        by_distance = self.bias[...][distance_buckets(ahead, self.bias.shape[0], self.max_distance, self.causal)].T
        # Each row is the one above, moved by one. Reading copies of it at a shorter stride makes that without a
        # gather, whose gradient would be a scatter of length x length values.
        skewed = jnp.tile(by_distance, length)[:, : length * (2 * length - 1)].reshape(-1, length, 2 * length - 1)
        return skewed[:, :, length - 1 :]


def distance_buckets(ahead: np.ndarray, buckets: int, max_distance: int, causal: bool) -> np.ndarray:
    """The bucket of a key so far ahead of its query: one for each short distance, then logarithmic ones."""
    if not causal:
        buckets //= 2
    distance = np.maximum(-ahead, 0) if causal else abs(ahead)
    near = buckets // 2
    # In float32, as the published models were trained: a distance on a bucket's edge could fall either way.
    logarithm = np.log(np.maximum(distance, near).astype(np.float32) / near) / math.log(max_distance / near)
    far = np.minimum(near + (logarithm * (buckets - near)).astype(int), buckets - 1)
    return np.where(distance < near, distance, far) + (0 if causal else (ahead > 0) * buckets)
