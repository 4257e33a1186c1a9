"""Whether the user's block keeps the records of a packed row apart."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from flax import nnx

from mlm_tpu.models import prng
from mlm_tpu.models.attention import AttentionMask
from mlm_tpu.models.blocks import BlockInputs
from mlm_tpu.models.compute import Compute
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.layers import LayerFactory
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.models.stack import Stack, encoder_layout, encoder_stack

_MAX_LENGTH = 512
_ROWS = 5  # rarely the number of heads, along which a mask of the wrong shape would otherwise broadcast
_WEIGHT_NOISE = 0.05
# As shares of the largest output. Other values give the same arithmetic, but another place gives other rounding.
_TOLERANCE_FOR_OTHER_VALUES = 1e-6
_TOLERANCE_FOR_ANOTHER_PLACE = 1e-3


def find_leak(spec: ModelSpec, max_length: int) -> str | None:
    """What a record's states depend on besides the record itself, in words. None if there is nothing.

    One layer of each kind runs on random states, with the record between two others and beside other rows.
    """
    length = min(max_length, _MAX_LENGTH)
    size = length // 4
    record = slice(size, 2 * size)
    rng = np.random.default_rng(0)
    forward = _noisy_layers(spec, rng)

    def first_row(states: np.ndarray, records: int) -> np.ndarray:
        """Each row has so many records, and then padding."""
        columns = np.tile(np.arange(length), (len(states), 1))
        segment_ids = np.where(columns < records * size, columns // size + 1, 0)
        with jax.default_matmul_precision("highest"):  # A TPU would round to bfloat16.
            return np.asarray(forward(states, segment_ids, columns % size))[0]

    states, among_others = rng.standard_normal((2, _ROWS, length, spec.width), np.float32)
    packed = first_row(states, records=3)[record]

    among_others[0, record] = states[0, record]
    if _differ(packed, first_row(among_others, records=3)[record], _TOLERANCE_FOR_OTHER_VALUES):
        return "a record's states change with the other records or the padding of its batch"

    alone = first_row(np.roll(states, -size, axis=1), records=1)[:size]
    if _differ(packed, alone, _TOLERANCE_FOR_ANOTHER_PLACE):
        return "a record's states change with its place in the row"
    return None


def _noisy_layers(spec: ModelSpec, rng: np.random.Generator) -> Callable[..., jax.Array]:
    """Their forward pass. The noise opens a branch that starts at zero, and would leak only after some training."""
    layout = encoder_layout(spec)
    spec = replace(spec, layers=min(spec.layers, layout.prefix + layout.period))

    def build() -> Stack:
        return encoder_stack(LayerFactory(spec, Compute(scan=False), nnx.Rngs(prng.key(0))))

    def with_noise(weight: jax.Array) -> np.ndarray:
        return np.asarray(weight) + _WEIGHT_NOISE * rng.standard_normal(weight.shape, np.float32)

    def forward(layers: Stack, states: jax.Array, segment_ids: jax.Array, positions: jax.Array) -> jax.Array:
        return layers(states, BlockInputs(AttentionMask(segment_ids, segment_ids), positions), Dropout())

    return partial(jax.jit(forward), jax.tree.map(with_noise, jax.jit(build)()))


def _differ(states: np.ndarray, others: np.ndarray, tolerance: float) -> bool:
    return bool(abs(states - others).max() > tolerance * abs(states).max())
