"""Cross-entropy, a piece of the targets at a time, so that all their logits never exist at once.

These are sums. Dividing once by the global number of targets is left to the caller.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from mlm_tpu.models.layers import Projection
from mlm_tpu.tasks.task import IGNORED

# On one device. With fewer, adding up the table's gradient would take a TPU longer than the matmuls do.
TARGETS_AT_ONCE = 1024


def piece_count(labels: jax.Array, row_shards: int) -> int:
    targets = labels.shape[1]
    fitting = (n for n in range(1, targets) if targets % n == 0 and labels.size <= n * row_shards * TARGETS_AT_ONCE)
    return next(fitting, targets)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def loss_sum(states: jax.Array, project: Projection, labels: jax.Array, pieces: int) -> jax.Array:
    """states [rows, targets, width], labels [rows, targets]."""
    return loss_sum_and_guesses(states, project, labels, pieces)[0]


def loss_sum_and_guesses(
    states: jax.Array, project: Projection, labels: jax.Array, pieces: int
) -> tuple[jax.Array, jax.Array]:
    def one(states: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = project(states)
        return _sum(logits, labels), logits.argmax(axis=-1)

    return _in_pieces(one, states, labels, pieces)


def _loss_and_gradients(states: jax.Array, project: Projection, labels: jax.Array, pieces: int) -> Any:
    """A piece's gradients are taken while its logits are at hand, so they are neither kept nor worked out twice."""

    def one(states: jax.Array, labels: jax.Array) -> Any:
        loss, (of_states, of_project) = jax.value_and_grad(lambda x, p: _sum(p(x), labels), (0, 1))(states, project)
        return (loss, of_project), of_states

    (loss, of_project), of_states = _in_pieces(one, states, labels, pieces)
    return loss, (of_states, of_project)


def _scaled(pieces: int, gradients: Any, factor: jax.Array) -> Any:
    return *jax.tree.map(lambda gradient: (gradient * factor).astype(gradient.dtype), gradients), None


loss_sum.defvjp(_loss_and_gradients, _scaled)


def _in_pieces(function: Callable[..., Any], states: jax.Array, labels: jax.Array, pieces: int) -> Any:
    """`function` gives something to add up, and an array [rows, targets, ...] to put together."""
    if pieces == 1:
        return function(states, labels)
    parts = [array.reshape(len(array), pieces, -1, *array.shape[2:]).swapaxes(0, 1) for array in (states, labels)]

    def add(total: Any, part: list[jax.Array]) -> Any:
        summand, array = function(*part)
        return optax.tree.add(total, summand), array

    zeros = optax.tree.zeros_like(jax.eval_shape(function, parts[0][0], parts[1][0])[0])
    total, arrays = jax.lax.scan(add, zeros, parts)
    return total, arrays.swapaxes(0, 1).reshape(*labels.shape, *arrays.shape[3:])


def _sum(logits: jax.Array, labels: jax.Array) -> jax.Array:
    # A comparison, not a gather: its gradient needs no scatter, and it splits along the vocabulary.
    right = jnp.where(labels[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(axis=-1)
    return jnp.where(labels != IGNORED, jax.nn.logsumexp(logits, axis=-1) - right, 0).sum()
