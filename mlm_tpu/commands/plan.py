"""`plan`: the shapes and the length of a run, without training."""

from typing import Any

import jax

from mlm_tpu.batching.packing import Bucket
from mlm_tpu.commands.plan_text import warn_about_plan
from mlm_tpu.commands.stages.inputs import inputs_for_reading
from mlm_tpu.commands.stages.run_plan import RunPlan, plan_run
from mlm_tpu.commands.stages.task import task_name
from mlm_tpu.config.schema import Config, MeshConfig
from mlm_tpu.distributed import cluster
from mlm_tpu.distributed.sharding import require_divisible
from mlm_tpu.models.costs import train_flops
from mlm_tpu.models.heads.language_model import OBJECTIVES
from mlm_tpu.models.network import Network
from mlm_tpu.tpu.chips import Slice
from mlm_tpu.tpu.compiler import described_devices
from mlm_tpu.training.compiling import CompiledStep
from mlm_tpu.training.compute_choices import describe_attention
from mlm_tpu.training.gradient_accumulation import microbatch_rows
from mlm_tpu.training.trainer import build_trainer, compile_train_step

ASSUMED_MFU = 0.4


def plan(config: Config, tpu: str | None = None) -> dict[str, Any]:
    """What `plan --json` prints."""
    tpu_slice = Slice.named(tpu) if tpu else None
    run_plan = plan_run(inputs_for_reading(config))
    if tpu_slice:
        stats = _stats_on_slice(run_plan, tpu_slice)
    else:
        devices = _count_devices(config.mesh)
        stats = plan_stats(run_plan, devices)
    warn_about_plan(stats, run_plan)
    return stats


def plan_stats(run_plan: RunPlan, devices: int, compiled: CompiledStep | None = None) -> dict[str, Any]:
    """Without a compiled step, the memory is unknown."""
    config = run_plan.config
    planner = run_plan.loader.planner
    require_divisible(run_plan.spec, config.mesh)

    shapes = []
    epoch_flops = 0
    planned_positions = 0
    added_positions = 0
    for bucket, batches in planner.batches_by_bucket.items():
        shape = _bucket_stats(bucket, batches, devices // config.mesh.tensor, _fixed_microbatches(config), compiled)
        shapes.append(shape)
        epoch_flops += batches * bucket.rows * train_flops(run_plan.spec, bucket.length, bucket.targets)
        planned_positions += batches * bucket.rows * bucket.length
        added_positions += batches * shape["empty_rows"] * bucket.length

    epochs = run_plan.steps / planner.steps_per_epoch
    source_names = run_plan.dataset.train.source_names
    return {
        "buckets": [shape["length"] for shape in shapes],
        "shapes": shapes,
        "programs": len(shapes),
        "fill": planner.packing_efficiency,
        "devices": devices,
        "device_waste": added_positions / (planned_positions + added_positions),
        "parameters": Network(run_plan.spec).count_parameters(),
        "steps": run_plan.steps,
        "steps_per_epoch": planner.steps_per_epoch,
        "epochs": epochs,
        "source_epochs": {name: epochs * planner.sampler.source_epochs(n) for n, name in enumerate(source_names)},
        "flops": epoch_flops * epochs,
        "fits": None,
        "hbm_bytes": None,
        "hbm_limit_bytes": None,
    }


def _bucket_stats(
    bucket: Bucket, batches: int, row_shards: int, microbatches: int, compiled: CompiledStep | None
) -> dict[str, Any]:
    row_grid = compiled.row_grids[bucket] if compiled else microbatch_rows(bucket.rows, row_shards, microbatches)
    stats: dict[str, Any] = {
        "length": bucket.length,
        "targets": bucket.targets,
        "rows": bucket.rows,
        "batches": batches,
        "empty_rows": row_grid.size - bucket.rows,
    }
    if compiled:
        program = compiled.programs[bucket]
        stats["passes"] = program.microbatches
        stats["hbm_bytes"] = program.bytes_per_device
        stats["fits"] = program.fits(compiled.memory_limit)
    return stats


def _stats_on_slice(run_plan: RunPlan, tpu_slice: Slice) -> dict[str, Any]:
    devices = described_devices(tpu_slice)
    config = run_plan.config
    if config.mesh.pmap:  # pmap compiles only for devices that are there. Under jit each device does the same work.
        config = config.replace({"mesh.pmap": False, "batch.accumulate": _fixed_microbatches(config)})
    trainer = build_trainer(run_plan.spec, OBJECTIVES[task_name(config)], config, devices, tpu_slice.device_memory)
    stats = plan_stats(run_plan, len(devices), compile_train_step(trainer, run_plan.loader))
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


def _fixed_microbatches(config: Config) -> int:
    """The number of microbatches where nothing is compiled to choose it."""
    return 1 if config.batch.accumulate == "auto" else config.batch.accumulate


def _count_devices(mesh: MeshConfig) -> int:
    """The devices to plan for: those here, or else the fewest that the mesh needs."""
    needed = mesh.fsdp * mesh.tensor
    if cluster.on_a_pod():  # One host of a pod cannot count them without the others.
        return needed
    return needed if jax.device_count() % needed else jax.device_count()
