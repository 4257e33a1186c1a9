"""The train step and the evaluation step, as pure functions of arrays [passes, rows, ...]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mlm_tpu.models import prng
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.tasks.task import IGNORED
from mlm_tpu.training.loss import loss_sum, loss_sum_and_guesses, piece_count
from mlm_tpu.training.optimizer import Moments, Optimizer

Batch = dict[str, jax.Array]


class State(NamedTuple):
    weights: Weights
    moments: Moments
    step: jax.Array
    skipped: jax.Array  # steps whose gradient was not finite, and which changed nothing
    skipped_in_a_row: jax.Array


@dataclass(frozen=True)
class Learner:
    network: Network
    optimizer: Optimizer
    dropout: float = 0.0
    attention_dropout: float = 0.0
    seed: int = 0
    row_shards: int = 1

    def initial_state(self, weights: Weights | None = None) -> State:
        if weights is None:
            weights = self.network.initial_weights(self._key(0))
        return State(weights, self.optimizer.init(weights), *(jnp.zeros((), jnp.int32) for _ in range(3)))

    def train_step(self, state: State, batch: Batch, axis: str | None = None) -> tuple[State, dict[str, jax.Array]]:
        """`axis` is pmap's. Under `jit` the compiler adds the sums over devices itself."""
        loss, gradients = self.loss_and_gradients(state.weights, batch, self._key(state.step + 1), axis)
        rate, norm = jnp.asarray(self.optimizer.rate(state.step)), optax.tree.norm(gradients)
        good = jnp.isfinite(loss) & jnp.isfinite(norm)
        updated = self.optimizer.update(state.weights, state.moments, gradients, rate)
        weights, moments = optax.tree.where(good, updated, (state.weights, state.moments))
        in_a_row = jnp.where(good, 0, state.skipped_in_a_row + 1)
        figures = {"loss": loss, "lr": rate, "grad_norm": norm}
        return State(weights, moments, state.step + 1, state.skipped + ~good, in_a_row), figures

    def loss_and_gradients(
        self, weights: Weights, batch: Batch, key: jax.Array, axis: str | None = None
    ) -> tuple[jax.Array, Weights]:
        def over_devices(tree: Any) -> Any:
            return jax.lax.psum(tree, axis) if axis else tree

        # One count for all passes and devices: a mean of their own means would overweight those with few targets.
        targets = jnp.maximum(over_devices((batch["labels"] != IGNORED).sum()), 1)

        def share(weights: Weights, part: Batch, key: jax.Array) -> jax.Array:
            states, project = self.network.model(weights)(part, Dropout(self.dropout, key, self.attention_dropout))
            pieces = piece_count(part["labels"], 1 if axis else self.row_shards)
            return loss_sum(states, project, part["labels"], pieces) / targets

        keys = jax.random.split(
            jax.random.fold_in(key, jax.lax.axis_index(axis)) if axis else key, len(batch["labels"])
        )
        return over_devices(_sum_over_passes(partial(jax.value_and_grad(share), weights), batch, keys))

    def evaluation_step(self, weights: Weights, batch: Batch) -> dict[str, jax.Array]:
        def one_pass(part: Batch) -> tuple[jax.Array, jax.Array]:
            states, project = self.network.model(weights)(part, Dropout())
            return loss_sum_and_guesses(states, project, part["labels"], piece_count(part["labels"], self.row_shards))

        losses, guesses = jax.lax.map(one_pass, batch)
        correct, targets = (guesses == batch["labels"]).sum(), (batch["labels"] != IGNORED).sum()
        return {"loss": losses.sum(), "correct": correct, "targets": targets, "guesses": guesses}

    def _key(self, number: int | jax.Array) -> jax.Array:
        return jax.random.fold_in(prng.key(self.seed), number)


def _sum_over_passes(function: Callable[..., Any], *arguments: Any) -> Any:
    first = jax.tree.map(lambda array: array[0], arguments)
    if len(jax.tree.leaves(arguments)[0]) == 1:
        return function(*first)  # No second copy of the gradients to add to.
    zeros = optax.tree.zeros_like(jax.eval_shape(function, *first))
    return jax.lax.scan(lambda total, one: (optax.tree.add(total, function(*one)), None), zeros, arguments)[0]
