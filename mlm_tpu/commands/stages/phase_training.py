"""One phase on the devices: its trainer, its compiled steps, and its part of the training loop."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import jax

from mlm_tpu import console
from mlm_tpu.commands.stages.phase_plan import PhasePlan
from mlm_tpu.commands.stages.phase_scoring import PhaseScoring
from mlm_tpu.commands.stages.run_plan import RunPlan
from mlm_tpu.commands.stages.trackers import RunTrackers
from mlm_tpu.config.schema import Config
from mlm_tpu.distributed import cluster
from mlm_tpu.models.heads.objectives import objective_for
from mlm_tpu.tpu.chips import device_flops
from mlm_tpu.training.checkpoints import Checkpoints
from mlm_tpu.training.feeding import DeviceBatch, device_batches
from mlm_tpu.training.loop import StepFn, train_loop
from mlm_tpu.training.profiling import profiled
from mlm_tpu.training.speed import Speedometer
from mlm_tpu.training.spike_guard import window_of
from mlm_tpu.training.state import TrainProgress, TrainState
from mlm_tpu.training.trainer import Trainer, build_trainer, compile_train_step


def trainer_for(phase: PhasePlan, config: Config, devices: Sequence[Any], memory_limit: int) -> Trainer:
    """`config` is the phase's, or one that computes the same in another way."""
    objective = objective_for(phase.spec, config.objective)
    extensions = phase.manifest.lr_extensions
    origin = phase.schedule_origin
    config = config.replace({"optimizer.warmup_steps": origin.warmup_steps})
    return build_trainer(phase.spec, objective, config, devices, memory_limit, extensions, origin.first_step)


class PhaseTraining:
    """Making it compiles the train step for what is left of the phase after `steps_done`, and checks the memory."""

    def __init__(
        self, run: RunPlan, phase: PhasePlan, trainer: Trainer, scoring: PhaseScoring, steps_done: int
    ) -> None:
        self._run = run
        self._phase = phase
        self._trainer = trainer
        self._scoring = scoring
        self._batches = range(max(phase.first_step, steps_done), phase.last_step)
        levels = [period.buckets for period in run.timeline.periods_of(self._batches)]
        self._compiled = compile_train_step(trainer, phase.loader, levels)
        self._compiled.require_fit()

    def train(
        self, state: TrainState, progress: TrainProgress, checkpoints: Checkpoints, tracker: RunTrackers
    ) -> tuple[TrainState, TrainProgress]:
        phase = self._phase
        settings = phase.config.train
        if progress.step == phase.first_step:  # The last phase's scores and gradient norms say nothing of this one's.
            progress = progress.without_best_steps()
            state = state._replace(recent_grad_norms=jax.device_put(window_of(), state.recent_grad_norms.sharding))
        if phase.inputs.phase_name:
            console.say(f"Phase {phase.inputs.phase_name}: steps {progress.step + 1:,} to {phase.last_step:,}")
        if self._compiled.max_microbatches > 1:
            console.say(f"Gradient accumulation: {self._compiled.max_microbatches} microbatches per step")

        with ExitStack() as stack:
            step_fn: StepFn = self._compiled
            if settings.profile_steps and cluster.is_leader():
                folder = phase.inputs.folder.tensorboard
                step_fn = stack.enter_context(profiled(step_fn, settings.profile_steps, progress.step + 1, folder))
            return train_loop(
                state,
                progress,
                step_fn,
                stack.enter_context(closing(self._device_batches())),
                last_step=phase.last_step,
                settings=settings,
                eval_every=phase.eval_every,
                validation=self._scoring.validation,
                on_evaluation=self._scoring.log_evaluations,
                checkpoints=checkpoints,
                tracker=tracker,
                speedometer=self._speedometer(),
                wants_to_stop=tracker.wants_to_stop,
            )

    def _device_batches(self) -> Generator[DeviceBatch, None, None]:
        for loader, numbers in self._run.loaders(self._phase.loader, self._batches):
            yield from device_batches(loader, numbers, self._compiled.row_grids, self._trainer.placement)

    def _speedometer(self) -> Speedometer:
        peak_per_device = device_flops(jax.devices()[0].device_kind)
        peak_flops = peak_per_device * jax.device_count() if peak_per_device else None
        return Speedometer(self._phase.row_flops, peak_flops)
