"""Dropout, with a rate of its own for attention."""

from collections.abc import Callable

import jax
import jax.numpy as jnp


class Dropout:
    """Drops anew at each call. Without a key, as in evaluation, it changes nothing."""

    def __init__(self, rate: float = 0.0, key: jax.Array | None = None, attention_rate: float = 0.0) -> None:
        self.rate, self.attention_rate = rate, attention_rate
        self._key = key if rate or attention_rate else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._drop(x, self.rate)

    def of_attention(self, weights: jax.Array) -> jax.Array:
        return self._drop(weights, self.attention_rate)

    def by_layer(self) -> Callable[[int | jax.Array], "Dropout"]:
        """Independent dropouts for a stack's layers, whose numbers may be traced."""
        if self._key is None:
            return lambda number: self
        self._key, key = jax.random.split(self._key)
        return lambda number: Dropout(self.rate, jax.random.fold_in(key, number), self.attention_rate)

    def _drop(self, x: jax.Array, rate: float) -> jax.Array:
        if self._key is None or not rate:
            return x
        self._key, key = jax.random.split(self._key)
        return jnp.where(jax.random.bits(key, x.shape) >= jnp.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)
