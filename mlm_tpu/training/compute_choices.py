"""How a config's model is run on a kind of device: mixed precision, attention kernel, rematerialisation and scan."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from mlm_tpu.architectures import ARCHITECTURES
from mlm_tpu.config.schema import ModelConfig
from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.errors import UserError
from mlm_tpu.models.compute import Compute
from mlm_tpu.models.kernels.splash import TILE, Splash

_MIN_AUTO_KERNEL_LENGTH = 256  # The kernel starts once for each row and head, which at 128 costs more than it saves.
_MAX_UNROLLED_LAYERS = 6  # On a CPU, scan's copies take a fifth of a step, and so few layers compile as fast without.


class _KernelObstacle(NamedTuple):
    cause: str
    remedy: str = ""


def choose_compute(model: ModelConfig, precision: str, placement: Placement) -> Compute:
    on_cpu = placement.platform == "cpu"
    if precision == "auto":
        precision = "float32" if on_cpu else "bfloat16"
    remat = model.remat
    if remat == "auto":
        remat = "none" if on_cpu else "matmuls"
    scan = model.scan
    if scan == "auto":
        scan = not on_cpu or model.layers > _MAX_UNROLLED_LAYERS

    compute = Compute(dtype=jnp.dtype(precision), splash=_choose_kernel(model, placement), remat=remat, scan=scan)
    weights_are_sharded = placement.mesh.shape["fsdp"] * placement.mesh.shape["tensor"] > 1
    return replace(compute, shard_activations=placement.shard_activations) if weights_are_sharded else compute


def describe_attention(model: ModelConfig, placement: Placement, lengths: list[int]) -> str:
    splash = _choose_kernel(model, placement)
    kernel_lengths = [length for length in lengths if splash and splash.supports(length)]
    if kernel_lengths:
        otherwise = ", else XLA" if len(kernel_lengths) < len(lengths) else ""
        return f"splash kernel at length {', '.join(map(str, kernel_lengths))}{otherwise}"
    obstacle = _kernel_obstacle(model)
    if obstacle and model.attention == "auto" and placement.platform == "tpu":
        return f"XLA, since {obstacle.cause}. {obstacle.remedy}".strip()
    return "XLA"


def require_kernel(model: ModelConfig) -> None:
    obstacle = _kernel_obstacle(model)
    if model.attention == "splash" and obstacle:
        raise UserError(
            f"model.attention is splash, but {obstacle.cause}.\nSet model.attention=auto. {obstacle.remedy}"
        )


def require_kernel_lengths(attention: str, lengths: list[int]) -> None:
    unsupported = [length for length in lengths if length % TILE]
    if attention == "splash" and unsupported:
        raise UserError(
            f"model.attention=splash needs lengths in multiples of {TILE}, but a bucket has {unsupported[0]}.\n"
            "Set batch.buckets to such lengths, or model.attention=auto."
        )


def _choose_kernel(model: ModelConfig, placement: Placement) -> Splash | None:
    on_tpu = placement.platform == "tpu"
    require_kernel(model)
    if model.attention == "splash":
        return Splash(min_length=TILE, interpret=not on_tpu, per_device=placement.per_device)
    if model.attention == "auto" and on_tpu and not _kernel_obstacle(model):
        return Splash(min_length=_MIN_AUTO_KERNEL_LENGTH, per_device=placement.per_device)
    return None


def _kernel_obstacle(model: ModelConfig) -> _KernelObstacle | None:
    if ARCHITECTURES[model.arch].positions == "relative":
        return _KernelObstacle("the splash kernel takes no position bias")
    if model.attention_dropout_rate:
        return _KernelObstacle("the splash kernel has no dropout", "With model.attention_dropout=0 it is used.")
    return None
