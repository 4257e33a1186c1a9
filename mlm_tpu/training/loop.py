"""The training loop. It knows no task and no architecture: it is handed its step function."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, NoReturn

import jax

from mlm_tpu import console
from mlm_tpu.config.schema import TrainConfig
from mlm_tpu.distributed import cluster
from mlm_tpu.distributed.preemption import StopRequest
from mlm_tpu.errors import UserError
from mlm_tpu.models.network import Weights
from mlm_tpu.models.objective import Metric, Scores
from mlm_tpu.tracking.tracker import Tracker
from mlm_tpu.training.checkpoints import Checkpoints
from mlm_tpu.training.evaluation import NO_TARGETS_REMEDY
from mlm_tpu.training.feeding import DeviceBatch
from mlm_tpu.training.speed import Speedometer
from mlm_tpu.training.spike_guard import norms_in
from mlm_tpu.training.state import TrainProgress, TrainState
from mlm_tpu.training.step import StepMetrics

MAX_SKIPPED_IN_A_ROW = 10
_MAX_QUEUED_STEPS = 3
_STEPS_BETWEEN_CLOCK_CHECKS = 10  # in a cluster, where each check is a message

StepFn = Callable[[TrainState, DeviceBatch], tuple[TrainState, StepMetrics]]


class Validation(NamedTuple):
    score: Callable[[int, Weights], Scores]  # of a step and its weights
    best_metric: Metric


def train_loop(
    state: TrainState,
    progress: TrainProgress,
    step_fn: StepFn,
    batches: Iterable[DeviceBatch],
    *,
    last_step: int,
    settings: TrainConfig,
    eval_every: int,
    validation: Validation | None,
    on_evaluation: Callable[[int, Weights], None] | None = None,
    checkpoints: Checkpoints,
    tracker: Tracker,
    speedometer: Speedometer,
    wants_to_stop: Callable[[], bool] = lambda: False,
) -> tuple[TrainState, TrainProgress]:
    """Train until `last_step`, early stopping or a preemption. The step at which it stops is always saved.

    `wants_to_stop` is asked after each line of metrics. It makes that step the last.
    """
    stop_request = StopRequest()
    save_timer = _SaveTimer(settings.save_every_minutes)
    queued_losses: deque[jax.Array] = deque()
    is_preempted = False
    saved_step = progress.step

    def save() -> None:
        nonlocal saved_step
        if saved_step != progress.step:
            tracker.flush()
            checkpoints.save(state, progress)
            save_timer.reset()
            saved_step = progress.step

    with (
        stop_request.listening(),
        checkpoints.finishing(),
        console.progress_bar("Training", last_step, progress.step) as bar,
    ):
        for batch in speedometer.watch(batches):
            state, step_metrics = step_fn(state, batch)
            progress = progress.after_step(batch.tokens, batch.cursor)
            step = bar.done = progress.step
            is_last_step = step == last_step

            # The devices always have steps queued, but never so many that a preemption's save would come too late.
            queued_losses.append(step_metrics["loss"])
            if len(queued_losses) > _MAX_QUEUED_STEPS:
                queued_losses.popleft().block_until_ready()

            # Log.
            if is_last_step or step % settings.log_every == 0:
                progress = _check_health(state, progress, checkpoints)
                metrics = _fetch_metrics(step_metrics, step) | speedometer.read()
                metrics |= {"tokens": progress.tokens, "skipped_steps": progress.skipped_steps}
                tracker.log(step, "train", metrics)
                is_last_step = is_last_step or wants_to_stop()

            # Validate.
            is_evaluated = is_last_step or step % eval_every == 0
            if validation and is_evaluated:
                progress = _check_health(state, progress, checkpoints)
                with speedometer.paused():
                    scores = validation.score(step, state.weights)
                progress = _rank_step(progress, scores, validation.best_metric, settings.keep_best)
                tracker.log(step, "validation", scores)
                is_last_step = is_last_step or wants_to_stop()

            # Save.
            is_preempted = stop_request.is_due(step)
            should_stop = is_last_step or is_preempted or progress.should_stop_early(settings.early_stopping_patience)
            must_save = should_stop or step in progress.best_steps or checkpoints.is_kept_for_good(step)
            if must_save or step % settings.save_every == 0 or save_timer.is_due(step):
                progress = _check_health(state, progress, checkpoints)
                # Weights that give no finite gradient must not push the good checkpoints out.
                if must_save or not jax.device_get(state.skipped_in_a_row):
                    save()

            # Downstream scores may take minutes, for which neither a save nor a preemption can wait.
            if on_evaluation and is_evaluated and not is_preempted:
                progress = _check_health(state, progress, checkpoints)  # The queued steps must end before the pause.
                with speedometer.paused():
                    on_evaluation(step, state.weights)
                if not should_stop and wants_to_stop():
                    save()
                    break
            if should_stop:
                break

    if is_preempted:
        stop_request.stop(f"Stopped at step {progress.step:,}, which is saved.")
    return state, progress


def _fetch_metrics(step_metrics: StepMetrics, step: int) -> Scores:
    metrics: Scores = {name: value.item() for name, value in jax.device_get(step_metrics).items()}
    if not metrics["targets"]:
        console.warn(f"Step {step:,} has no targets, so it has no loss. {NO_TARGETS_REMEDY}")
        metrics["loss"] = None
    return metrics


def _rank_step(progress: TrainProgress, scores: Scores, metric: Metric, keep_best: int) -> TrainProgress:
    """Rank this step among the best. One without a score is not ranked, and does not count for early stopping."""
    loss = scores["loss"]
    if loss is not None and not math.isfinite(loss):
        _give_up("The validation loss is not finite", progress.step)
    score = scores[metric.name]
    return progress if score is None else progress.after_validation(metric.cost(score), keep_best)


def _check_health(state: TrainState, progress: TrainProgress, checkpoints: Checkpoints) -> TrainProgress:
    """Stop if a save has failed or training has diverged, and else copy the devices' counters to the progress.

    It waits for the devices, so it is not called at every step.
    """
    checkpoints.raise_if_save_failed()
    skipped_steps, skipped_in_a_row = map(int, jax.device_get((state.skipped_steps, state.skipped_in_a_row)))
    if skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
        _give_up(f"The last {skipped_in_a_row} steps had no finite gradient", progress.step)
    skipped_spikes, window = jax.device_get((state.skipped_spikes, state.recent_grad_norms))
    return replace(
        progress, skipped_steps=skipped_steps, skipped_spikes=int(skipped_spikes), recent_grad_norms=norms_in(window)
    )


def _give_up(cause: str, step: int) -> NoReturn:
    raise UserError(
        f"{cause}, so training stops at step {step:,}. Earlier checkpoints are intact.\n"
        "Lower optimizer.lr, or set optimizer.clip_norm or train.precision=float32, and run again."
    )


class _SaveTimer:
    """Whether `train.save_every_minutes` have passed. Clocks differ, so the first host's decides."""

    def __init__(self, minutes: float | None) -> None:
        self._minutes = minutes
        self.reset()

    def reset(self) -> None:
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._minutes is None:
            return False
        if jax.process_count() > 1 and step % _STEPS_BETWEEN_CLOCK_CHECKS:
            return False
        deadline = self._saved_at + 60 * self._minutes
        return cluster.on_leader(lambda: time.monotonic() >= deadline)
