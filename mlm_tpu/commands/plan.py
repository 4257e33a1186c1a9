"""`plan`: the shapes and the length of a run, without training."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import jax

from mlm_tpu import console
from mlm_tpu.batching.sampler import Mixture
from mlm_tpu.commands.job import Job
from mlm_tpu.config.schema import Config, MeshConfig
from mlm_tpu.distributed import cluster
from mlm_tpu.distributed.mesh import require_divisible, row_grid
from mlm_tpu.models.costs import train_flops
from mlm_tpu.models.network import Network
from mlm_tpu.tpu.chips import Slice
from mlm_tpu.tpu.compiler import described_devices
from mlm_tpu.training.compute import describe_attention
from mlm_tpu.training.programs import Programs
from mlm_tpu.training.trainer import Setup

ASSUMED_UTILISATION = 0.4
_MANY_EPOCHS = 50
_MUCH_WASTE = 0.1


def plan(config: Config, tpu: str | None = None) -> dict[str, Any]:
    target = Slice.named(tpu) if tpu else None
    job = Job.for_reading(config)
    figures = _plan_on_slice(job, target) if target else plan_of(job, _devices(config.mesh))
    warn_about_plan(job, figures)
    return figures


def _plan_on_slice(job: Job, target: Slice) -> dict[str, Any]:
    devices, config = described_devices(target), job.manifest.config
    if config.mesh.pmap:  # pmap compiles only for devices that are there. Under jit each device does the same work.
        config = config.replace({"mesh.pmap": False, "batch.accumulate": _given_passes(config)})
    setup = Setup(job.spec, config, devices, target.device_memory)
    programs = setup.train_programs(job.train_loader)
    figures = plan_of(job, len(devices), programs)
    seconds = figures["flops"] / (target.chips * target.chip.peak_flops * ASSUMED_UTILISATION)
    return figures | {
        "tpu": str(target),
        "attention": describe_attention(config.model, setup.placement, figures["buckets"]),
        "fits": all(shape["fits"] for shape in figures["shapes"]),
        "hbm_bytes": max(shape["hbm_bytes"] for shape in figures["shapes"]),
        "hbm_limit_bytes": target.device_memory,
        "utilisation": ASSUMED_UTILISATION,
        "hours": seconds / 3600,
    }


def _given_passes(config: Config) -> int:
    return 1 if config.batch.accumulate == "auto" else config.batch.accumulate


def _devices(mesh: MeshConfig) -> int:
    """Those here, or the fewest that the mesh needs. One host of a pod cannot count them without the others."""
    least = mesh.fsdp * mesh.tensor
    return least if cluster.on_a_pod() or jax.device_count() % least else jax.device_count()


def plan_of(job: Job, devices: int, programs: Programs | None = None) -> dict[str, Any]:
    require_divisible(job.spec, job.config.mesh)
    spec, schedule, shards = job.manifest.spec, job.train_loader.schedule, devices // job.config.mesh.tensor
    shapes: list[dict[str, Any]] = []
    for bucket, batches in schedule.batches_by_bucket.items():
        grid = programs.by_bucket[bucket].grid if programs else row_grid(bucket.rows, shards, _given_passes(job.config))
        shapes.append(asdict(bucket) | {"batches": batches, "empty_rows": grid.size - bucket.rows})
        if programs:
            needed = programs.by_bucket[bucket].bytes
            shapes[-1] |= {"passes": len(grid), "hbm_bytes": needed, "fits": programs.fits(bucket)}
    epoch_flops = sum(s["batches"] * s["rows"] * train_flops(spec, s["length"], s["targets"]) for s in shapes)
    epochs, names = job.steps / schedule.epoch_steps, job.data.source_names("train")
    repeats = schedule.deck.source_epochs if isinstance(schedule.deck, Mixture) else [1.0] * len(names)
    planned, added = (sum(s[rows] * s["length"] * s["batches"] for s in shapes) for rows in ("rows", "empty_rows"))
    return {
        "buckets": [shape["length"] for shape in shapes],
        "shapes": shapes,
        "programs": len(shapes),
        "fill": schedule.fill,
        "devices": devices,
        "device_waste": added / (planned + added),
        "parameters": Network(spec).parameters,
        "steps": job.steps,
        "steps_per_epoch": schedule.epoch_steps,
        "epochs": epochs,
        "source_epochs": {name: epochs * each for name, each in zip(names, repeats, strict=True)},
        "flops": epoch_flops * epochs,
        "fits": None,
        "hbm_bytes": None,
        "hbm_limit_bytes": None,
    }


def describe_plan(figures: dict[str, Any]) -> Iterator[str]:
    for shape in figures["shapes"]:
        empty = f", and {shape['empty_rows']} empty rows to divide among the devices" if shape["empty_rows"] else ""
        yield (
            "Bucket {length}: {rows} rows, {targets} targets a row, {batches:,} batches an epoch".format(**shape)
            + empty
        )
        if "hbm_bytes" in shape:
            yield (
                f"  {shape['hbm_bytes'] / 2**30:,.2f} of {figures['hbm_limit_bytes'] / 2**30:g} GiB on each device, in "
                f"{shape['passes']} pass(es): {'fits' if shape['fits'] else 'does not fit'}"
            )
    yield "Fill: {fill:.1%} of input slots; {programs} train program(s) on {devices} device(s)".format(**figures)
    yield "Run: {parameters:,} parameters; {steps:,} steps, {epochs:,.2f} epochs, {flops:.2e} FLOPs".format(**figures)
    if len(figures["source_epochs"]) > 1:
        yield "Epochs by source: " + ", ".join(f"{name} {n:,.2f}" for name, n in figures["source_epochs"].items())
    if "attention" in figures:
        yield f"Attention: {figures['attention']}"
    if "hours" in figures:
        yield "Compiled for {tpu}, not run: {hours:,.1f} hours if it reaches {utilisation:.0%} of peak".format(
            **figures
        )


def warn_about_plan(job: Job, figures: dict[str, Any]) -> None:
    optimizer, steps = job.manifest.config.optimizer, job.steps
    if (optimizer.warmup_steps or 0) >= steps:
        console.warn(
            f"The warm-up of {optimizer.warmup_steps:,} steps outlasts the run's {steps:,}. "
            "Lower optimizer.warmup_steps."
        )
    decays_to_zero = optimizer.schedule not in ("constant", "rsqrt") and not optimizer.end_lr
    if decays_to_zero and steps > (optimizer.decay_steps or math.inf):
        console.warn(
            f"The learning rate is 0 after step {optimizer.decay_steps:,}, so later steps learn nothing. "
            "Set optimizer.decay_steps or optimizer.end_lr."
        )
    name, most = max(figures["source_epochs"].items(), key=lambda item: item[1])
    if most > _MANY_EPOCHS:
        name = name if len(figures["source_epochs"]) > 1 else "The data"
        console.warn(
            f"{name} repeats {most:,.0f} times, and the model may learn it by heart. "
            "Add data, or shorten the run with train.epochs."
        )
    if figures["device_waste"] > _MUCH_WASTE:
        console.warn(
            f"{figures['device_waste']:.0%} of the devices' work goes to empty rows. "
            "Make batch.tokens a multiple of batch.max_length x devices x batch.accumulate."
        )
