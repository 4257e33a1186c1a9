"""The checks of the user's own code: whether `model.block` and `objective.extra_loss` can train."""

import jax
import jax.numpy as jnp

from mlm_tpu import console
from mlm_tpu.batching.loader import Loader
from mlm_tpu.config.phases import longest_length, phases_of
from mlm_tpu.config.schema import Config
from mlm_tpu.models.block_check import find_leak
from mlm_tpu.models.heads.extra_loss import WithExtraLoss
from mlm_tpu.models.objective import Objective
from mlm_tpu.models.spec import ModelSpec

_KEEP_APART = (
    "Mix tokens only through parts.attention(), or where context.mask is true, and take positions from "
    "context.positions."
)


def check_block(spec: ModelSpec, config: Config) -> None:
    """Refuse a block through which packed records would see one another. It runs on one of this host's devices."""
    if not spec.block:
        return
    with console.progress_bar("Checking model.block"):
        leak = find_leak(spec, longest_length(config))
    if not leak:
        return
    if any(phase.config.batch.packing == "segments" for phase in phases_of(config)):
        raise spec.block.error(
            f"cannot train on packed rows: {leak}.\n{_KEEP_APART} Or set batch.packing=none, for one record per row."
        )
    console.warn(f"With model.block, {leak}, so results depend on how records are batched. {_KEEP_APART}")


def check_extra_loss(objective: Objective, spec: ModelSpec, loader: Loader) -> None:
    """Trace it on the shapes of a batch, so that `plan` finds its mistakes too."""
    if isinstance(objective, WithExtraLoss):
        batch = loader.empty_batch(loader.planner.buckets[0])
        hidden = jax.ShapeDtypeStruct((*batch["input_ids"].shape, spec.width), jnp.float32)
        jax.eval_shape(objective.extra_sum, hidden, batch)
