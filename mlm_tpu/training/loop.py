"""The training loop."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import NoReturn

import jax

from mlm_tpu import console
from mlm_tpu.config.schema import TrainConfig
from mlm_tpu.distributed import cluster
from mlm_tpu.distributed.preemption import StopRequest
from mlm_tpu.errors import UserError
from mlm_tpu.training.checkpoints import Checkpoints, Position
from mlm_tpu.training.evaluation import Evaluation, Score
from mlm_tpu.training.log import Log
from mlm_tpu.training.profiling import Profiler
from mlm_tpu.training.programs import Programs
from mlm_tpu.training.speed import Speedometer
from mlm_tpu.training.step import State

MOST_SKIPPED_IN_A_ROW = 10
_STEPS_QUEUED = 3
_STEPS_BETWEEN_CLOCK_CHECKS = 10  # in a cluster, where each check is a message


def out_of_patience(position: Position, patience: int | None) -> bool:
    return patience is not None and position.evaluations_since_best >= patience


@dataclass
class Loop:
    settings: TrainConfig
    last_step: int
    programs: Programs
    evaluation: Evaluation | None
    checkpoints: Checkpoints
    log: Log
    speed: Speedometer
    profiler: Profiler
    position: Position
    on_validation: Callable[[Evaluation, Score], object]
    _saved_at: float = field(default_factory=time.monotonic)
    _queued: deque[jax.Array] = field(default_factory=deque)

    def run(self, state: State) -> State:
        request = StopRequest()
        with request.listening(), closing(self.profiler):
            try:
                state, interrupted = self._steps(state, request)
            except (UserError, OSError):
                self.checkpoints.wait()  # The last good one may still be on its way, or be what filled the disk.
                raise
            with console.progress_bar("Finishing the checkpoint"):
                self.checkpoints.wait()
        if interrupted:
            request.stop(f"Stopped at step {self.position.step:,}, which is saved.")
        return state

    def _steps(self, state: State, request: StopRequest) -> tuple[State, bool]:
        position, settings = self.position, self.settings
        batches = self.programs.batches(self.programs.loader, range(position.step, self.last_step))
        with closing(batches), console.progress_bar("Training", self.last_step, position.step) as bar:
            for batch in self.speed.watch(batches):
                self.profiler.before(position.step + 1, state)
                state, figures = self.programs(state, batch)
                self._keep_pace(figures)
                bar.done = position.step = position.step + 1
                position.tokens += batch.tokens
                if self._due(settings.log_every):
                    self._check_health(state)
                    self.log.train(jax.tree.map(float, jax.device_get(figures)) | self.speed.read())
                if self._due(settings.eval_every) and self.evaluation:
                    self._validate(self.evaluation, state)
                interrupted = request.is_due(position.step)
                is_last = interrupted or position.step == self.last_step
                is_last |= out_of_patience(position, settings.early_stopping_patience)
                if is_last or self._due(settings.save_every) or position.step in position.best_steps or self._is_time():
                    self._save(state, is_last=is_last)
                if is_last:
                    return state, interrupted
        return state, False

    def _keep_pace(self, figures: dict[str, jax.Array]) -> None:
        """The devices always have steps queued, but never so many that a preemption's save would come too late."""
        self._queued.append(figures["loss"])
        if len(self._queued) > _STEPS_QUEUED:
            self._queued.popleft().block_until_ready()

    def _due(self, every: int) -> bool:
        return self.position.step % every == 0 or self.position.step == self.last_step

    def _is_time(self) -> bool:
        minutes = self.settings.save_every_minutes
        if minutes is None or (jax.process_count() > 1 and self.position.step % _STEPS_BETWEEN_CLOCK_CHECKS):
            return False
        return cluster.on_leader(lambda: time.monotonic() - self._saved_at >= 60 * minutes)  # Clocks differ.

    def _check_health(self, state: State) -> bool:
        """Waits for the device, so it is called at log, evaluation and save steps only. True if the step was good."""
        self.checkpoints.raise_if_failed()
        self.position.skipped_steps, in_a_row = map(int, jax.device_get((state.skipped, state.skipped_in_a_row)))
        if in_a_row >= MOST_SKIPPED_IN_A_ROW:
            self._give_up(f"The last {in_a_row} steps had no finite gradient")
        return not in_a_row

    def _validate(self, evaluation: Evaluation, state: State) -> None:
        self._check_health(state)
        with self.speed.paused():
            score = evaluation.run(state.weights)
            self.on_validation(evaluation, score)
        if not math.isfinite(score.loss):
            self._give_up("The validation loss is not finite")
        self.position.note_validation(score.loss, self.settings.keep_best)
        self.log.score(self.position.step, "validation", score)

    def _save(self, state: State, *, is_last: bool) -> None:
        # Weights that give no finite gradient must not push the good checkpoints out.
        if self._check_health(state) or is_last or self.position.step in self.position.best_steps:
            self.log.flush()
            self.checkpoints.save(state, self.position)
            self._saved_at = time.monotonic()

    def _give_up(self, cause: str) -> NoReturn:
        raise UserError(
            f"{cause}, so training stops at step {self.position.step:,}. Earlier checkpoints are intact.\n"
            "Lower optimizer.lr, or set optimizer.clip_norm or train.precision=float32, and run again."
        )
