"""`plan`: the checks, the shapes and the length of a run, without training."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from mlm_tpu import console
from mlm_tpu.commands.data_stats import describe_run_data
from mlm_tpu.commands.plan_stats import fixed_microbatches, phase_stats, run_stats
from mlm_tpu.commands.plan_text import warn_about_run
from mlm_tpu.commands.stages.checks import check_config, check_config_on_slice, check_plan
from mlm_tpu.commands.stages.evaluations import load_evaluations
from mlm_tpu.commands.stages.inputs import inputs_for_reading, require_writable
from mlm_tpu.commands.stages.phase_inputs import steps_done
from mlm_tpu.commands.stages.phase_plan import PhasePlan
from mlm_tpu.commands.stages.phase_training import trainer_for
from mlm_tpu.commands.stages.resuming import check_plan_resumes
from mlm_tpu.commands.stages.run_plan import RunPlan, plan_run
from mlm_tpu.config.schema import Config, MeshConfig
from mlm_tpu.distributed import cluster, memory
from mlm_tpu.distributed.devices import set_up_platform
from mlm_tpu.errors import UserError
from mlm_tpu.tpu import compiler
from mlm_tpu.tpu.chips import Slice
from mlm_tpu.training.compute_choices import describe_attention
from mlm_tpu.training.trainer import compile_train_step, require_state_fits

ASSUMED_MFU = 0.4
Stats = dict[str, Any]


def plan(config: Config, tpu: str | None = None) -> Stats:
    """What `plan --json` prints: for the slice `tpu`, or else for `launch.tpu`, or else for this machine."""
    slice_name = tpu or config.launch.tpu
    if not slice_name:
        run_plan, by_phase = _plan_here(config)
    elif tpu or compiler.is_installed():
        run_plan, by_phase = _plan_by_compiling(config, Slice.named(slice_name))
    else:
        run_plan, by_phase = _plan_without_compiling(config, Slice.named(slice_name))
    if config.objective.is_fine_tuning:  # Here a wrong task or column shows.
        console.say("\n".join(describe_run_data(run_plan)))
    stats = run_stats(run_plan, by_phase)
    warn_about_run(stats, run_plan)
    return stats


def _plan_here(config: Config) -> tuple[RunPlan, list[Stats]]:
    devices = _count_devices(config.mesh)
    check_config(config, devices)
    run_plan = _plan_and_check(config)
    if not cluster.on_a_pod():
        with _as_warning("on this machine"):
            set_up_platform(config.train.platform)
            first = run_plan.phases[0]  # All phases have the same state.
            require_state_fits(trainer_for(first, first.config, jax.devices(), memory.device_limit()))
    return run_plan, [phase_stats(phase, devices) for phase in run_plan.phases]


def _plan_without_compiling(config: Config, tpu_slice: Slice) -> tuple[RunPlan, list[Stats]]:
    check_config_on_slice(config, tpu_slice)
    run_plan = _plan_and_check(config)
    console.warn(f'The memory on {tpu_slice} is not checked, since that needs libtpu: pip install ".[tpu]".')
    return run_plan, [phase_stats(phase, tpu_slice.devices) | {"tpu": str(tpu_slice)} for phase in run_plan.phases]


def _plan_by_compiling(config: Config, tpu_slice: Slice) -> tuple[RunPlan, list[Stats]]:
    check_config_on_slice(config, tpu_slice)
    devices = compiler.described_devices(tpu_slice)  # Before any other use of JAX, which would look for a real TPU.
    run_plan = _plan_and_check(config)
    return run_plan, [_compile_phase(phase, tpu_slice, devices) for phase in run_plan.phases]


def _compile_phase(phase: PhasePlan, tpu_slice: Slice, devices: list[Any]) -> Stats:
    """Only its full batches: those of a ramp have fewer rows."""
    config = phase.config
    if config.mesh.pmap:  # pmap compiles only for devices that are there. Under jit each device does the same work.
        config = config.replace({"mesh.pmap": False, "batch.accumulate": fixed_microbatches(config)})
    trainer = trainer_for(phase, config, devices, tpu_slice.device_memory)
    stats = phase_stats(phase, len(devices), compile_train_step(trainer, phase.loader))
    seconds = stats["flops"] / (tpu_slice.chips * tpu_slice.chip.peak_flops * ASSUMED_MFU)
    return stats | {
        "tpu": str(tpu_slice),
        "attention": describe_attention(config.model, trainer.placement, stats["buckets"]),
        "fits": all(shape["fits"] for shape in stats["shapes"]),
        "hbm_bytes": max(shape["hbm_bytes"] for shape in stats["shapes"]),
        "hbm_limit_bytes": tpu_slice.device_memory,
        "utilisation": ASSUMED_MFU,
        "hours": seconds / 3600,
    }


def _plan_and_check(config: Config) -> RunPlan:
    inputs = inputs_for_reading(config)
    run_plan = plan_run(inputs)
    check_plan(run_plan, may_use_devices=not cluster.on_a_pod())
    load_evaluations(config.evaluations, run_plan.phases[0].spec, inputs.tokenizer)
    with _as_warning("in this output_dir"):
        require_writable(inputs)
        step = steps_done(inputs)
        check_plan_resumes(run_plan, step, has_steps_left=step < run_plan.last_step)
    return run_plan


@contextmanager
def _as_warning(where: str) -> Iterator[None]:
    """For a refusal that the config is not to blame for: people plan on a laptop, and beside an earlier run."""
    try:
        yield
    except UserError as refusal:
        console.warn(f"`train` would refuse this {where}. {refusal}")


def _count_devices(mesh: MeshConfig) -> int:
    """The devices to plan for: those here, or else the fewest that the mesh needs."""
    needed = mesh.fsdp * mesh.tensor
    if cluster.on_a_pod():  # One host of a pod cannot count them without the others.
        return needed
    return needed if jax.device_count() % needed else jax.device_count()
