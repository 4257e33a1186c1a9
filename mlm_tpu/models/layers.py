"""The small layers that every architecture is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.kernels.splash import Splash
from mlm_tpu.models.spec import ModelSpec

# Under Hugging Face's names.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 2**-0.5)),
    "gelu_new": partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
_ENCODER_STD = 0.02
_NEVER = -1e30


@dataclass(frozen=True)
class Compute:
    """How a model is run. None of this changes its weights, which are always float32."""

    dtype: DTypeLike = jnp.float32
    pin_rows: Callable[[jax.Array], jax.Array] | None = None  # applied to the activations between layers
    splash: Splash | None = None
    remat: str = "none"
    scan: bool = True


@dataclass(frozen=True)
class Parts:
    """Makes layers the way that an architecture has them."""

    spec: ModelSpec
    compute: Compute
    rngs: nnx.Rngs

    @property
    def dtype(self) -> DTypeLike:
        return self.compute.dtype

    def with_key(self, key: jax.Array) -> "Parts":
        return replace(self, rngs=nnx.Rngs(key))

    @property
    def output_gain(self) -> float:
        """ModernBERT starts the layers that write to the residual stream smaller, the deeper the model."""
        return (2 * self.spec.layers) ** -0.5 if self.spec.arch == "modernbert" else 1.0

    def linear(self, inputs: int, outputs: int, gain: float = 1.0) -> nnx.Linear:
        start = nnx.initializers.normal(gain * (inputs**-0.5 if self.spec.arch == "t5" else _ENCODER_STD))
        return nnx.Linear(inputs, outputs, use_bias=self._biased, kernel_init=start, dtype=self.dtype, rngs=self.rngs)

    def norm(self) -> nnx.LayerNorm | nnx.RMSNorm:
        width, eps = self.spec.width, self.spec.norm_eps
        if self.spec.arch == "t5":
            return nnx.RMSNorm(width, epsilon=eps, dtype=self.dtype, rngs=self.rngs)
        return nnx.LayerNorm(width, epsilon=eps, use_bias=self._biased, dtype=self.dtype, rngs=self.rngs)

    def table(self, rows: int, std: float = _ENCODER_STD, padding: int = 0) -> "Table":
        return Table(jnp.pad(self.rngs.params.normal((rows, self.spec.width)) * std, ((0, padding), (0, 0))))

    def vocabulary(self, std: float = _ENCODER_STD) -> "Table":
        return self.table(self.spec.vocab_size, std, padding=self.spec.vocab_rows - self.spec.vocab_size)

    @property
    def _biased(self) -> bool:
        return self.spec.arch not in ("modernbert", "t5")


class Table(nnx.Module):
    def __init__(self, values: jax.Array) -> None:
        self.embedding = nnx.Param(values)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """Float32, so that the gradients of a frequent id are summed in float32 too."""
        return self.embedding[...][ids]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Projection:
    """From final states to logits. It is kept apart from the model so that a loss can apply it piece by piece."""

    table: jax.Array  # [vocab_rows, width]
    bias: jax.Array | None
    vocab_size: int = field(metadata={"static": True})

    def __call__(self, states: jax.Array) -> jax.Array:
        """[..., width] -> float32 [..., vocab_rows]. Padded rows are never predicted."""
        bias = jnp.where(jnp.arange(len(self.table)) < self.vocab_size, 0.0 if self.bias is None else self.bias, _NEVER)
        table = self.table.astype(states.dtype)
        return jnp.einsum("...w,vw->...v", states, table, preferred_element_type=jnp.float32) + bias


class FeedForward(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        spec = parts.spec
        self.activation = spec.activation
        self.up = parts.linear(spec.width, spec.ffn)
        self.gate = parts.linear(spec.width, spec.ffn) if spec.gated else None
        self.down = parts.linear(spec.ffn, spec.width, gain=parts.output_gain)

    def __call__(self, x: jax.Array, dropout: Dropout | None = None) -> jax.Array:
        activate = ACTIVATIONS[self.activation]
        hidden = activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x)
        return self.down(dropout(hidden) if dropout else hidden)
