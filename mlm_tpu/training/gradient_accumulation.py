"""Gradient accumulation: a batch is cut into microbatches, and their gradients are summed.

`compiling.py` chooses the number of microbatches. `step.py` divides by one count for the whole batch, so the sum is the
gradient of the whole batch however it is cut.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax


def microbatch_rows(rows: int, row_shards: int, microbatches: int) -> np.ndarray:
    """A row grid, [microbatches, rows of each]: the batch's row numbers, then as many empty rows as make it divide.

    It has fewer microbatches than were asked for if the last would be empty.
    """
    rows_per_device = math.ceil(rows / row_shards)
    rows_per_device_and_microbatch = math.ceil(rows_per_device / microbatches)
    needed_microbatches = math.ceil(rows_per_device / rows_per_device_and_microbatch)
    shape = (needed_microbatches, rows_per_device_and_microbatch * row_shards)
    return np.arange(math.prod(shape)).reshape(shape)


def sum_over_microbatches(function: Callable[..., Any], *arguments: Any) -> Any:
    """The sum of `function` along the first axis of its arguments, with one microbatch in memory at a time."""
    microbatches = len(jax.tree.leaves(arguments)[0])
    first = jax.tree.map(lambda array: array[0], arguments)
    if microbatches == 1:
        return function(*first)  # This needs no second copy of the gradients to add to.

    def accumulate(total: Any, microbatch: tuple[Any, ...]) -> tuple[Any, None]:
        return optax.tree.add(total, function(*microbatch)), None

    zeros = optax.tree.zeros_like(jax.eval_shape(function, *first))
    total, _ = jax.lax.scan(accumulate, zeros, arguments)
    return total
