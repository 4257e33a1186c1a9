"""How a model is run. `training/compute_choices.py` chooses this for a config and a kind of device."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mlm_tpu.models.kernels.splash import Splash


@dataclass(frozen=True)
class Compute:
    """None of this changes the weights, which are always float32."""

    dtype: DTypeLike = jnp.float32  # of activations and matmuls: bfloat16 is mixed precision
    shard_activations: Callable[[jax.Array], jax.Array] = lambda x: x  # a sharding constraint between layers
    splash: Splash | None = None
    remat: str = "none"  # gradient checkpointing
    scan: bool = True
