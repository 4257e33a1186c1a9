"""The train step and the evaluation step, as pure functions. A batch's arrays are [microbatches, rows, ...]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from mlm_tpu.models import prng
from mlm_tpu.models.dropout import NO_DROPOUT, Dropout, DropoutRates
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.objective import Batch, Objective, Sums
from mlm_tpu.training.gradient_accumulation import sum_over_microbatches
from mlm_tpu.training.optimizer import Optimizer
from mlm_tpu.training.spike_guard import check_for_spike, window_of
from mlm_tpu.training.state import TrainState

StepMetrics = dict[str, jax.Array]
GradientFn = Callable[[Weights, Batch, jax.Array], tuple[StepMetrics, Weights]]
CountFn = Callable[[Batch], jax.Array]
DiagnosticsFn = Callable[[Weights, Weights], StepMetrics]  # of the weights and their gradients
TrainStep = Callable[[TrainState, Batch], tuple[TrainState, StepMetrics]]
EvalStep = Callable[[Weights, Batch], tuple[Sums, jax.Array]]


def initial_state(network: Network, optimizer: Optimizer, seed: int, weights: Weights | None = None) -> TrainState:
    """`weights` are those that were loaded. Any others, such as a new head's, are drawn."""
    weights = weights or {}
    if weights.keys() != network.shapes.keys():
        weights = network.initial_weights(_key_for_step(seed, 0)) | weights
    return TrainState(
        weights=weights,
        opt_state=optimizer.init(weights),
        step=jnp.zeros((), jnp.int32),
        skipped_steps=jnp.zeros((), jnp.int32),
        skipped_in_a_row=jnp.zeros((), jnp.int32),
        skipped_spikes=jnp.zeros((), jnp.int32),
        recent_grad_norms=jnp.asarray(window_of()),
    )


def make_gradient_fn(
    network: Network,
    dropout_rates: DropoutRates = NO_DROPOUT,
    *,
    frozen: frozenset[str] = frozenset(),
    row_shards: int = 1,
    pmap_axis: str | None = None,
) -> GradientFn:
    """A function of the weights, a batch and a dropout key, which gives the losses and the gradients.

    The losses are `loss` and, if the objective has several terms, the mean of each before its weight.
    The `frozen` weights have none, so nothing is computed or saved for them in the backward pass.
    """
    objective = network.objective

    def sum_over_devices(tree: Any) -> Any:
        return jax.lax.psum(tree, pmap_axis) if pmap_axis else tree  # Under jit, the compiler adds these sums itself.

    def loss_and_gradients(weights: Weights, batch: Batch, step_key: jax.Array) -> tuple[StepMetrics, Weights]:
        # One count for all microbatches and devices: a mean of their means would overweight those with few targets.
        counts = {term.name: jnp.maximum(sum_over_devices(term.count(batch)), 1) for term in objective.loss_terms}

        def microbatch_loss(trained: Weights, microbatch: Batch, key: jax.Array) -> tuple[jax.Array, StepMetrics]:
            model = network.model(weights | trained)
            sums = objective.loss_sums(model, microbatch, Dropout(dropout_rates, key, step_key), row_shards)
            terms = [term.weight * sums[term.name] / counts[term.name] for term in objective.loss_terms]
            means = {name: sums[name] / count for name, count in counts.items()} if len(terms) > 1 else {}
            return sum(terms[1:], start=terms[0]), means

        key = jax.random.fold_in(step_key, jax.lax.axis_index(pmap_axis)) if pmap_axis else step_key
        keys = jax.random.split(key, len(batch["input_ids"]))
        trained = {name: weight for name, weight in weights.items() if name not in frozen}
        microbatch_gradients = partial(jax.value_and_grad(microbatch_loss, has_aux=True), trained)
        (loss, means), gradients = sum_over_devices(sum_over_microbatches(microbatch_gradients, batch, keys))
        return {"loss": loss, **means}, gradients

    return loss_and_gradients


def make_count_fn(objective: Objective, pmap_axis: str | None = None) -> CountFn:
    """A function of a batch, which counts the targets of the objective's first loss term on all devices."""
    count = objective.loss_terms[0].count
    return lambda batch: jax.lax.psum(count(batch), pmap_axis) if pmap_axis else count(batch)


def make_train_step(
    gradient_fn: GradientFn,
    count_fn: CountFn,
    optimizer: Optimizer,
    seed: int,
    first_step: int = 0,
    diagnostics_fn: DiagnosticsFn | None = None,
) -> TrainStep:
    """`first_step` counts the steps of earlier phases."""

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
        losses, gradients = gradient_fn(state.weights, batch, _key_for_step(seed, state.step + 1))
        learning_rate = jnp.asarray(optimizer.schedule(state.step - first_step))
        updated = optimizer.update(state.weights, state.opt_state, gradients, learning_rate)

        # A step whose gradient is not finite, or whose norm spikes, is skipped.
        grad_norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(losses["loss"]) & jnp.isfinite(grad_norm)
        is_spike, recent_grad_norms = check_for_spike(state.recent_grad_norms, grad_norm, optimizer.skip_spikes_above)
        weights, opt_state = optax.tree.where(is_finite & ~is_spike, updated, (state.weights, state.opt_state))
        new_state = TrainState(
            weights=weights,
            opt_state=opt_state,
            step=state.step + 1,
            skipped_steps=state.skipped_steps + ~is_finite,
            skipped_in_a_row=jnp.where(is_finite, 0, state.skipped_in_a_row + 1),
            skipped_spikes=state.skipped_spikes + is_spike,
            recent_grad_norms=recent_grad_norms,
        )
        metrics = {**losses, "lr": learning_rate, "grad_norm": grad_norm, "targets": count_fn(batch)}
        if optimizer.skip_spikes_above:
            metrics["skipped_spikes"] = new_state.skipped_spikes
        if diagnostics_fn:
            metrics |= diagnostics_fn(state.weights, gradients)
        return new_state, metrics

    return train_step


def make_eval_step(network: Network, row_shards: int) -> EvalStep:
    def eval_step(weights: Weights, batch: Batch) -> tuple[Sums, jax.Array]:
        """The objective's sums over the batch, and the predictions [microbatches, rows, targets]."""

        def evaluate(microbatch: Batch) -> tuple[Sums, jax.Array]:
            return network.objective.evaluate(network.model(weights), microbatch, row_shards)

        sums, predictions = jax.lax.map(evaluate, batch)
        return jax.tree.map(jnp.sum, sums), predictions

    return eval_step


def _key_for_step(seed: int, step: int | jax.Array) -> jax.Array:
    """Step 0 is the initialisation."""
    return jax.random.fold_in(prng.key(seed), step)
