"""How a config's model is run on a kind of device: precision, attention kernel and rematerialisation."""

import jax.numpy as jnp

from mlm_tpu.config.schema import Config, ModelConfig
from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.errors import UserError
from mlm_tpu.models.kernels.splash import TILE, Splash
from mlm_tpu.models.layers import Compute
from mlm_tpu.models.spec import ModelSpec

_SHORTEST_WORTH_THE_KERNEL = 256  # It starts once for each row and head, which at 128 costs more than it saves.
_MOST_UNROLLED = 6  # On a CPU, the copies that `scan` makes take a fifth of a step, and so few layers compile as fast.


def compute_for(spec: ModelSpec, config: Config, placement: Placement) -> Compute:
    model, on_cpu = config.model, placement.platform == "cpu"
    precision, remat = config.train.precision, model.remat
    return Compute(
        dtype=jnp.dtype(("float32" if on_cpu else "bfloat16") if precision == "auto" else precision),
        pin_rows=placement.pin_rows if config.mesh.fsdp * config.mesh.tensor > 1 else None,
        splash=_splash(model, placement),
        remat=("none" if on_cpu else "matmuls") if remat == "auto" else remat,
        scan=not (on_cpu and spec.layers <= _MOST_UNROLLED) if model.scan == "auto" else model.scan,
    )


def describe_attention(model: ModelConfig, placement: Placement, lengths: list[int]) -> str:
    splash = _splash(model, placement)
    if taken := [str(length) for length in lengths if splash and splash.takes(length)]:
        return f"splash kernel at length {', '.join(taken)}" + (", else XLA" if len(taken) < len(lengths) else "")
    if model.attention == "auto" and placement.platform == "tpu" and (obstacle := _obstacle(model)):
        return f"XLA, since {obstacle[0]}. {obstacle[1]}".strip()
    return "XLA"


def require_kernel_lengths(model: ModelConfig, lengths: list[int]) -> None:
    if model.attention == "splash" and (odd := [length for length in lengths if length % TILE]):
        raise UserError(
            f"model.attention=splash needs lengths in multiples of {TILE}, but a bucket has {odd[0]}.\n"
            "Set batch.buckets to such lengths, or model.attention=auto."
        )


def _splash(model: ModelConfig, placement: Placement) -> Splash | None:
    on_tpu, obstacle = placement.platform == "tpu", _obstacle(model)
    if model.attention == "splash":
        if obstacle:
            raise UserError(f"model.attention is splash, but {obstacle[0]}.\nSet model.attention=auto. {obstacle[1]}")
        return Splash(TILE, not on_tpu, placement.per_device)
    if model.attention == "auto" and on_tpu and not obstacle:
        return Splash(_SHORTEST_WORTH_THE_KERNEL, False, placement.per_device)
    return None


def _obstacle(model: ModelConfig) -> tuple[str, str] | None:
    """Why the kernel cannot serve this model, and what would let it."""
    if model.arch == "t5":
        return "the splash kernel takes no position bias", ""
    if model.attention_rate:
        return "the splash kernel has no dropout", "With model.attention_dropout=0 it is used."
    return None
