"""`train`: from a config to a Hugging Face folder, resuming where an earlier start left off."""

from contextlib import ExitStack, closing
from typing import Any

import jax

from mlm_tpu import console, storage
from mlm_tpu.cache import digest
from mlm_tpu.commands.data_stats import describe_data, warn_about_data
from mlm_tpu.commands.export import export_step
from mlm_tpu.commands.plan_stats import plan_stats
from mlm_tpu.commands.plan_text import describe_plan, warn_about_plan
from mlm_tpu.commands.report import write_overview, write_report
from mlm_tpu.commands.stages import hosts
from mlm_tpu.commands.stages.checks import check_config, check_plan
from mlm_tpu.commands.stages.dataset import Dataset
from mlm_tpu.commands.stages.evaluations import EvaluationRunner, load_evaluations_together
from mlm_tpu.commands.stages.run_plan import RunPlan, write_manifest_and_tokenizer
from mlm_tpu.commands.stages.run_scoring import RunScoring
from mlm_tpu.commands.stages.weights import load_initial_weights
from mlm_tpu.config.schema import Config
from mlm_tpu.distributed import cluster, devices, faults, memory, preemption
from mlm_tpu.errors import UserError
from mlm_tpu.models.heads.objectives import objective_for
from mlm_tpu.models.network import Weights
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.resume import check_resume
from mlm_tpu.runs.side_files import read_summary
from mlm_tpu.store.statistics import unigram_entropy
from mlm_tpu.tpu.chips import device_flops
from mlm_tpu.tracking.jsonl import JsonlTracker
from mlm_tpu.tracking.printing import PrintingTracker
from mlm_tpu.tracking.tensorboard import TensorBoardTracker
from mlm_tpu.tracking.tracker import CompositeTracker, Tracker
from mlm_tpu.tracking.uploads import best_effort
from mlm_tpu.training.checkpoint_format import host_checksums
from mlm_tpu.training.checkpoints import Checkpoints
from mlm_tpu.training.compiling import record_compilations
from mlm_tpu.training.compute_choices import describe_attention
from mlm_tpu.training.feeding import device_batches
from mlm_tpu.training.loop import StepFn, train_loop
from mlm_tpu.training.profiling import profiled
from mlm_tpu.training.speed import Speedometer
from mlm_tpu.training.state import TrainProgress, TrainState
from mlm_tpu.training.trainer import (
    Trainer,
    build_trainer,
    compile_train_step,
    create_state,
    require_state_fits,
)

Summary = dict[str, Any]
_FLOAT32_BYTES = 4


def train(config: Config, *, restart: bool = False) -> Summary:
    """Train or resume, and return the summary. `restart` sets an earlier run aside first."""
    with faults.explained(), ExitStack() as exit_stack:
        hosts.start(config)
        check_config(config, jax.device_count())
        with preemption.stop_at_once_on_sigterm():
            plan = hosts.plan_together(config, exit_stack, restart=restart)
            check_plan(plan)
            trainer = _build_trainer(plan)
            evaluations = _prepare_evaluations(plan, trainer)
            if restart:  # Only now, so that a config which cannot train leaves the earlier run where it is.
                cluster.on_leader(lambda: _set_earlier_run_aside(plan))
            return _train(plan, trainer, evaluations)


def _build_trainer(plan: RunPlan) -> Trainer:
    devices.enable_compilation_cache(plan.inputs.sources.cache.programs)
    objective = objective_for(plan.spec)
    limit = memory.cluster_limit()
    trainer = build_trainer(plan.spec, objective, plan.config, jax.devices(), limit, plan.manifest.lr_extensions)
    require_state_fits(trainer)
    return trainer


def _prepare_evaluations(plan: RunPlan, trainer: Trainer) -> EvaluationRunner | None:
    tokenizer = plan.inputs.tokenizer
    loaded = load_evaluations_together(plan.config.evaluations, plan.spec, tokenizer)
    return EvaluationRunner(loaded, plan.spec, trainer.placement, tokenizer) if loaded else None


def _set_earlier_run_aside(plan: RunPlan) -> None:
    folder = plan.inputs.folder
    sources = {"model.init_from": plan.config.model.init_from, "tokenizer.source": plan.config.tokenizer.source}
    for key, source in sources.items():
        if source and folder.contains(source):
            raise UserError(f"{key} lies in the run that --restart would move.\nChoose another output_dir.")
    folder.set_aside()


def _train(plan: RunPlan, trainer: Trainer, evaluations: EvaluationRunner | None) -> Summary:
    config = plan.config
    folder = plan.inputs.folder
    checkpoints = Checkpoints(folder.checkpoints, config.train.save_total_limit)

    # See what an earlier start has left.
    progress = checkpoints.latest_progress()
    plan.loader.planner.resume_from(progress.cursor)
    cluster.on_leader(lambda: _check_resume(plan, progress))
    earlier_summary = cluster.on_leader(lambda: _summary_if_ended(plan, progress))
    if earlier_summary:
        console.say(f"The run has already ended, at step {progress.step:,}. Its model is in {folder.hf}")
        cluster.on_leader(lambda: _warn_of_broken_export(folder, earlier_summary["parameters"]))
        return earlier_summary

    # Say what will happen.
    stats = _training_stats(plan, trainer)
    description = [*describe_data(plan), *describe_plan(stats)]
    console.say("\n".join(description))
    warn_about_data(plan)
    warn_about_plan(stats, plan)
    entropy = cluster.on_leader(lambda: _unigram_entropy(plan))

    # Resume, or start from new or loaded weights.
    if progress.step:
        with console.progress_bar(f"Resuming from step {progress.step:,}"):
            state, progress = checkpoints.resume(trainer.state_shapes)
        plan.loader.planner.resume_from(progress.cursor)  # That of an earlier checkpoint, if the latest is damaged.
    else:
        state = create_state(trainer, _load_weights_together(plan) if config.model.init_from else None)
    cluster.on_leader(lambda: write_manifest_and_tokenizer(plan))
    cluster.on_leader(lambda: write_overview(folder, plan.loader, stats, description, entropy))

    with closing(_open_tracker(folder, progress.step, plan.steps)) as tracker:
        # Train.
        scoring = RunScoring(plan, trainer, evaluations, tracker)
        with record_compilations() as compilations:
            if _has_steps_left(plan, progress):
                state, progress = _run_loop(plan, trainer, state, progress, scoring, checkpoints, tracker)

        # Export and score the last step, or the best one.
        step = progress.step_to_export(config.train)
        weights = state.weights
        if step != progress.step:
            stopped = "Stopped early: the" if progress.step < plan.steps else "The"
            console.say(f"{stopped} validation {config.train.best_metric or 'loss'} was best at step {step:,}")
            weights = checkpoints.weights(step, trainer.state_shapes.weights)
        cluster.on_leader(lambda: export_step(folder, plan.manifest, step, folder.hf), "the export")
        final_scores = scoring.summarize(step, weights, entropy)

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
    cluster.on_leader(lambda: storage.write_json(folder.summary, summary))
    cluster.on_leader(lambda: _try_to_write_report(folder))
    console.say(f"The model is in {folder.hf}, and the curves in {folder.report}")
    return summary


def _load_weights_together(plan: RunPlan) -> Weights:
    """Hosts could find different steps of a run that is still training."""
    weights = load_initial_weights(plan.inputs, plan.spec)
    if jax.process_count() > 1:
        key = "the weights of model.init_from (name a step of a run, as RUN@STEP)"
        hosts.require_alike(cluster.gather(lambda: {key: digest(host_checksums({"weights": weights}))}))
    return weights


def _try_to_write_report(folder: RunFolder) -> None:
    """The run has ended with its summary, and `mlm-tpu report` can write the page later."""
    with best_effort(folder.report):
        write_report(folder)


def _has_steps_left(plan: RunPlan, progress: TrainProgress) -> bool:
    return progress.step < plan.steps and not progress.should_stop_early(plan.config.train.early_stopping_patience)


def _check_resume(plan: RunPlan, progress: TrainProgress) -> None:
    if plan.inputs.resumed:
        check_resume(
            plan.inputs.folder,
            plan.inputs.resumed,
            plan.config,
            step=progress.step,
            last_step=plan.steps,
            has_steps_left=_has_steps_left(plan, progress),
        )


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


def _training_stats(plan: RunPlan, trainer: Trainer) -> dict[str, Any]:
    """The plan's statistics on these devices."""
    model = plan.config.model
    stats = plan_stats(plan, jax.device_count())
    return stats | {"attention": describe_attention(model, trainer.placement, stats["buckets"])}


def _open_tracker(folder: RunFolder, resumed_step: int, last_step: int) -> Tracker:
    """Every host prints. Only the first writes files."""
    trackers: list[Tracker] = []
    if cluster.is_leader():
        trackers.append(JsonlTracker(folder.metrics, resumed_step))
        trackers.append(TensorBoardTracker(folder.tensorboard, resumed_step))
    return CompositeTracker([*trackers, PrintingTracker(last_step)])


def _run_loop(
    plan: RunPlan,
    trainer: Trainer,
    state: TrainState,
    progress: TrainProgress,
    scoring: RunScoring,
    checkpoints: Checkpoints,
    tracker: Tracker,
) -> tuple[TrainState, TrainProgress]:
    settings = plan.config.train
    cluster.on_leader(checkpoints.remove_unfinished_saves)
    compiled = compile_train_step(trainer, plan.loader)
    compiled.require_fit()
    if compiled.max_microbatches > 1:
        console.say(f"Gradient accumulation: {compiled.max_microbatches} microbatches per step")

    with ExitStack() as stack:
        step_fn: StepFn = compiled
        if settings.profile_steps and cluster.is_leader():
            profiling = profiled(step_fn, settings.profile_steps, progress.step + 1, plan.inputs.folder.tensorboard)
            step_fn = stack.enter_context(profiling)
        batches = device_batches(plan.loader, range(progress.step, plan.steps), compiled.row_grids, trainer.placement)
        return train_loop(
            state,
            progress,
            step_fn,
            stack.enter_context(closing(batches)),
            last_step=plan.steps,
            settings=settings,
            eval_every=plan.eval_every,
            validation=scoring.validation,
            on_evaluation=scoring.log_evaluations,
            checkpoints=checkpoints,
            tracker=tracker,
            speedometer=_speedometer(plan),
        )


def _speedometer(plan: RunPlan) -> Speedometer:
    peak_per_device = device_flops(jax.devices()[0].device_kind)
    peak_flops = peak_per_device * jax.device_count() if peak_per_device else None
    return Speedometer(plan.row_flops, peak_flops)


def _unigram_entropy(plan: RunPlan) -> float | None:
    """The loss to beat in pretraining."""
    return unigram_entropy(plan.dataset.train.sources) if isinstance(plan.dataset, Dataset) else None
