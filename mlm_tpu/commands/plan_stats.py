"""The statistics of a planned run: its shapes, its length and its FLOPs."""

from typing import Any

from mlm_tpu.batching.packing import Bucket
from mlm_tpu.commands.stages.run_plan import RunPlan
from mlm_tpu.config.schema import Config
from mlm_tpu.models.network import Network
from mlm_tpu.training.compiling import CompiledStep
from mlm_tpu.training.gradient_accumulation import microbatch_rows


def plan_stats(run_plan: RunPlan, devices: int, compiled: CompiledStep | None = None) -> dict[str, Any]:
    """Without a compiled step, the memory is unknown."""
    config = run_plan.config
    planner = run_plan.loader.planner

    shapes = []
    epoch_flops = 0
    planned_positions = 0
    added_positions = 0
    for bucket, batches in planner.batches_by_bucket.items():
        shape = _bucket_stats(bucket, batches, devices // config.mesh.tensor, fixed_microbatches(config), compiled)
        shapes.append(shape)
        epoch_flops += batches * bucket.rows * run_plan.row_flops(bucket)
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


def fixed_microbatches(config: Config) -> int:
    """The number of microbatches where nothing is compiled to choose it."""
    return 1 if config.batch.accumulate == "auto" else config.batch.accumulate
