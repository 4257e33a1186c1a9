"""`train`: from a config to a Hugging Face folder, resuming where an earlier start left off."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import jax

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache, digest
from mlm_tpu.commands.data_stats import describe_run_data
from mlm_tpu.commands.export import export_step, warn_of_own_block
from mlm_tpu.commands.plan_stats import phase_stats, run_stats
from mlm_tpu.commands.plan_text import describe_plan, warn_about_run
from mlm_tpu.commands.report import write_overview, write_report
from mlm_tpu.commands.stages import hosts
from mlm_tpu.commands.stages.branching import open_branch_point
from mlm_tpu.commands.stages.checks import check_config, check_plan
from mlm_tpu.commands.stages.dataset import Dataset
from mlm_tpu.commands.stages.evaluations import LoadedEvaluations, load_evaluations_together
from mlm_tpu.commands.stages.phase_plan import PhasePlan
from mlm_tpu.commands.stages.phase_scoring import PhaseScoring
from mlm_tpu.commands.stages.phase_training import PhaseTraining, trainer_for
from mlm_tpu.commands.stages.python_arguments import Data, config_from_arguments
from mlm_tpu.commands.stages.resuming import check_plan_resumes
from mlm_tpu.commands.stages.run_plan import RunPlan, write_manifest_and_tokenizer
from mlm_tpu.commands.stages.trackers import RunTrackers
from mlm_tpu.commands.stages.weights import load_initial_weights
from mlm_tpu.config.loading import ConfigSource, Overrides
from mlm_tpu.config.schema import Config
from mlm_tpu.distributed import cluster, devices, faults, memory, preemption
from mlm_tpu.errors import UserError, in_phase
from mlm_tpu.models.network import Weights
from mlm_tpu.readers.in_memory import naming_rows
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.side_files import read_summary
from mlm_tpu.runs.versions import record_versions
from mlm_tpu.store.statistics import unigram_entropy
from mlm_tpu.tracking.callbacks import Callback
from mlm_tpu.tracking.tracker import Tracker
from mlm_tpu.tracking.uploads import best_effort
from mlm_tpu.tracking.wandb import require_wandb
from mlm_tpu.training.checkpoint_format import host_checksums
from mlm_tpu.training.checkpoints import Checkpoints
from mlm_tpu.training.compiling import record_compilations
from mlm_tpu.training.compute_choices import describe_attention
from mlm_tpu.training.state import TrainProgress, TrainState
from mlm_tpu.training.trainer import (
    Trainer,
    create_state,
    require_state_fits,
)

Summary = dict[str, Any]
_FLOAT32_BYTES = 4


def train(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    restart: bool = False,
    data: Data | None = None,
    callbacks: Sequence[Callback] = (),
) -> Summary:
    """Train or resume, and return the summary.

    Args:
        config, overrides: a loaded config, or what `load_config` takes.
        restart: set an earlier run aside first.
        data: records in memory, by split: a list, a `datasets.Dataset` or a DataFrame.
        callbacks: each gets every line of metrics.jsonl as a dict, and returns True to stop the run at that step.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError("callbacks is not a list of functions.\nGive it as callbacks=[print].")
    config = config_from_arguments(config, overrides, data)
    with naming_rows(Cache.at(config.data.cache_dir)):
        summary = _plan_and_train(config, callbacks, restart=restart)
    devices.release_freed_memory()
    return summary


def _plan_and_train(config: Config, callbacks: Sequence[Callback], *, restart: bool) -> Summary:
    with faults.explained(), ExitStack() as exit_stack:
        hosts.start(config)
        check_config(config, jax.device_count())
        if "wandb" in config.train.report_to:
            cluster.on_leader(require_wandb)
        with preemption.stop_at_once_on_sigterm():
            plan = hosts.plan_together(config, exit_stack, restart=restart)
            check_plan(plan)
            devices.enable_compilation_cache(plan.inputs.sources.cache.programs)
            trainers = [_build_trainer(phase) for phase in plan.phases]
            evaluations = load_evaluations_together(config.evaluations, plan.phases[0].spec, plan.inputs.tokenizer)
            if restart:  # Only now, so that a config which cannot train leaves the earlier run where it is.
                cluster.on_leader(lambda: _set_earlier_run_aside(plan))
            return _train(plan, trainers, evaluations, callbacks)


def _build_trainer(phase: PhasePlan) -> Trainer:
    with in_phase(phase.inputs.phase_name):
        trainer = trainer_for(phase, phase.config, jax.devices(), memory.cluster_limit())
        require_state_fits(trainer)
    return trainer


def _set_earlier_run_aside(plan: RunPlan) -> None:
    folder = plan.inputs.folder
    config = plan.inputs.config
    for key in ("model.init_from", "model.block", "tokenizer.source"):
        source = config.flat()[key]
        if source and folder.contains(source):
            raise UserError(f"{key} lies in the run that --restart would move.\nChoose another output_dir.")
    folder.set_aside()


def _train(
    plan: RunPlan, trainers: list[Trainer], evaluations: LoadedEvaluations, callbacks: Sequence[Callback]
) -> Summary:
    folder = plan.inputs.folder
    settings = plan.inputs.config.train
    checkpoints = Checkpoints(folder.checkpoints, settings.save_total_limit, partial(_is_kept_for_good, plan))

    # See what an earlier start has left.
    progress = checkpoints.latest_progress()
    plan.timeline.resume_from(progress.cursors)
    cluster.on_leader(lambda: check_plan_resumes(plan, progress.step, has_steps_left=_has_steps_left(plan, progress)))
    earlier_summary = cluster.on_leader(lambda: _summary_if_ended(plan, progress))
    if earlier_summary:
        console.say(f"The run has already ended, at step {progress.step:,}. Its model is in {folder.hf}")
        if progress.step < plan.phase_at(progress.step).last_step < plan.last_step:
            console.warn("It stopped early, so its later phases are left out. To run them, end its phase at that step.")
        cluster.on_leader(lambda: _warn_of_broken_export(folder, earlier_summary["parameters"]))
        return earlier_summary

    # Say what will happen.
    stats = run_stats(plan, list(map(_training_stats, plan.phases, trainers)))
    description = [*describe_run_data(plan), *describe_plan(stats)]
    console.say("\n".join(description))
    warn_about_run(stats, plan)
    entropy = cluster.on_leader(lambda: _unigram_entropy(plan.phases[-1]))

    # Resume, or start from a parent's state, or from new or loaded weights.
    is_new = not progress.step
    state, progress = _first_state(plan, trainers[0], checkpoints, progress)
    plan.timeline.resume_from(progress.cursors)  # Those of an earlier checkpoint, if the latest is damaged.
    cluster.on_leader(lambda: write_manifest_and_tokenizer(plan))
    cluster.on_leader(lambda: record_versions(folder, progress.step))
    cluster.on_leader(lambda: write_overview(folder, plan.phases[-1].loader, stats, description, entropy))
    cluster.on_leader(checkpoints.remove_unfinished_saves)
    if is_new and plan.inputs.parent:  # From here on the branch does not depend on what its parent keeps.
        with checkpoints.finishing():
            checkpoints.save(state, progress)

    with closing(RunTrackers(plan, progress.step, callbacks)) as tracker:
        # Compile every phase that is left, so that none turns out days later not to fit. Then train.
        with record_compilations() as compilations:
            scorings, trainings = _compile_phases(plan, trainers, evaluations, tracker, progress)
            for training in trainings:
                if _has_steps_left(plan, progress) and not tracker.wants_to_stop():
                    state, progress = training.train(state, progress, checkpoints, tracker)
        tracker.raise_if_callback_failed()
        _explain_end(plan, progress)

        # Score and export the last step, or the best one of its phase. The model card reads the logged scores.
        step = progress.step_to_export(settings)
        weights = state.weights
        if step != progress.step:
            stopped = "Stopped early: the" if progress.step < plan.last_step else "The"
            console.say(f"{stopped} validation {settings.best_metric or 'loss'} was best at step {step:,}")
            weights = checkpoints.weights(step, trainers[0].state_shapes.weights)
        final_scores = scorings[plan.phase_at(step).inputs.phase_name].summarize(step, weights, entropy)
        tracker.raise_if_callback_failed()
    cluster.on_leader(lambda: export_step(folder, plan.manifest, step, folder.hf), "the export")
    warn_of_own_block(plan.manifest.spec)

    summary = {
        "steps": progress.step,
        "train_programs": len(compilations),
        "buckets": stats["buckets"],
        "fill": stats["fill"],
        "parameters": stats["parameters"],
        "tokens": progress.tokens,
        "skipped_steps": progress.skipped_steps,
        "exported_step": step,
        **final_scores,
    }
    if progress.skipped_spikes:
        summary["skipped_spikes"] = progress.skipped_spikes
    cluster.on_leader(lambda: storage.write_json(folder.summary, summary))
    cluster.on_leader(lambda: _try_to_write_report(folder))
    console.say(f"The model is in {folder.hf}, and the curves in {folder.report}")
    return summary


def _explain_end(plan: RunPlan, progress: TrainProgress) -> None:
    if _has_steps_left(plan, progress):
        console.say(f"A callback has stopped the run at step {progress.step:,}. The same call would resume it.")
    if progress.skipped_steps == progress.step:
        console.warn("No step had a finite gradient, so the model is untrained. Check your own code, if it has any.")


def _is_kept_for_good(plan: RunPlan, step: int) -> bool:
    every = plan.inputs.config.train.keep_every
    ends_a_phase = any(step == phase.first_step for phase in plan.phases[1:])
    return ends_a_phase or bool(every and step % every == 0)


def _first_state(
    plan: RunPlan, trainer: Trainer, checkpoints: Checkpoints, progress: TrainProgress
) -> tuple[TrainState, TrainProgress]:
    config = plan.inputs.config
    if progress.step:
        with console.progress_bar(f"Resuming from step {progress.step:,}"):
            return checkpoints.resume(trainer.state_shapes)
    if plan.inputs.parent:
        parent = open_branch_point(config, plan.first_step)
        with console.progress_bar(f"Branching from step {parent.step:,} of {parent.run.path}"):
            state, progress = Checkpoints(parent.run.checkpoints).restore(parent.step, trainer.state_shapes)
        return state, progress.without_best_steps()
    weights = _load_weights_together(plan.phases[0]) if config.model.init_from else None
    return create_state(trainer, weights), progress


def _compile_phases(
    plan: RunPlan, trainers: list[Trainer], evaluations: LoadedEvaluations, tracker: Tracker, progress: TrainProgress
) -> tuple[dict[str | None, PhaseScoring], list[PhaseTraining]]:
    """The scoring, by the phase's name, and the training of each phase that has steps left.

    A run with none left only scores its last step.
    """
    has_steps_left = _has_steps_left(plan, progress)
    scorings = {}
    trainings = []
    for phase, trainer in zip(plan.phases, trainers, strict=True):
        is_needed = progress.step < phase.last_step if has_steps_left else phase is plan.phase_at(progress.step)
        if not is_needed:
            continue
        with in_phase(phase.inputs.phase_name):
            scorings[phase.inputs.phase_name] = scoring = PhaseScoring(phase, trainer, evaluations, tracker)
            if has_steps_left:
                trainings.append(PhaseTraining(plan, phase, trainer, scoring, progress.step))
    return scorings, trainings


def _load_weights_together(phase: PhasePlan) -> Weights:
    """Hosts could find different steps of a run that is still training."""
    weights = load_initial_weights(phase.inputs, phase.spec)
    if jax.process_count() > 1:
        key = "the weights of model.init_from (name a step of a run, as RUN@STEP)"
        hosts.require_alike(cluster.gather(lambda: {key: digest(host_checksums({"weights": weights}))}))
    return weights


def _try_to_write_report(folder: RunFolder) -> None:
    """The run has ended with its summary, and `mlm-tpu report` can write the page later."""
    with best_effort(folder.report):
        write_report(folder)


def _has_steps_left(plan: RunPlan, progress: TrainProgress) -> bool:
    """Early stopping ends the run, unless the next phase was due anyway."""
    begins_phase = any(progress.step == phase.first_step for phase in plan.phases)
    stops_early = progress.should_stop_early(plan.inputs.config.train.early_stopping_patience)
    return progress.step < plan.last_step and (begins_phase or not stops_early)


def _summary_if_ended(plan: RunPlan, progress: TrainProgress) -> Summary | None:
    """The summary of a run that has no step left and has been exported."""
    folder = plan.inputs.folder
    if _has_steps_left(plan, progress) or not folder.hf.exists():
        return None
    summary = read_summary(folder)
    return summary if summary and summary["steps"] == progress.step else None


def _warn_of_broken_export(folder: RunFolder, parameters: int) -> None:
    """It is not written over, since the user may have changed it on purpose."""
    weights = folder.hf / "model.safetensors"
    if not weights.exists() or weights.stat().st_size < parameters * _FLOAT32_BYTES:
        console.warn(
            f"{weights} is missing or too short. To export again, delete {folder.hf} and run the same command."
        )


def _training_stats(phase: PhasePlan, trainer: Trainer) -> dict[str, Any]:
    """The phase's statistics on these devices."""
    stats = phase_stats(phase, jax.device_count())
    return stats | {"attention": describe_attention(phase.config.model, trainer.placement, stats["buckets"])}


def _unigram_entropy(phase: PhasePlan) -> float | None:
    """The loss to beat in pretraining."""
    return unigram_entropy(phase.dataset.train.sources) if isinstance(phase.dataset, Dataset) else None
