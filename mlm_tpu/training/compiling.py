"""Compiling a step for a bucket, in as few passes as fit a device's memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mlm_tpu.batching.loader import Arrays
from mlm_tpu.batching.packing import Bucket
from mlm_tpu.distributed import memory
from mlm_tpu.distributed.mesh import Placement, row_grid


@dataclass(frozen=True)
class Program:
    grid: np.ndarray  # [passes, rows a pass]
    compiled: Any  # None if the compiler refused it as too large
    bytes: int  # on each device

    @property
    def passes(self) -> int:
        return len(self.grid)


@dataclass
class Fitter:
    """For `step(carried, arrays)`. The passes found for one bucket are where the search for the next begins."""

    step: Any
    carried: Any
    placement: Placement
    limit: int
    accumulate: int | str
    least_row_bytes: Callable[[Bucket], int] = lambda bucket: 0
    _passes: int = 1

    def fit(self, bucket: Bucket, empty: Arrays) -> Program:
        """Where nothing fits, the smallest program that was tried."""
        shards, held = self.placement.row_shards, memory.bytes_per_device(self.carried)
        # pmap compiles at its first call, and gives no figures before.
        if not hasattr(self.step, "lower"):
            passes = self.accumulate if isinstance(self.accumulate, int) else 1
            return Program(row_grid(bucket.rows, shards, passes), self.step, held)
        if isinstance(self.accumulate, int):
            return self._compile(row_grid(bucket.rows, shards, self.accumulate), empty)

        room = max(memory.comfortable(self.limit, self.placement.platform) - held, 1)
        # Compiling takes long, so the search skips what cannot fit even on paper.
        self._passes = max(self._passes, math.ceil(bucket.rows / shards * self.least_row_bytes(bucket) / room))
        while True:
            program = self._compile(row_grid(bucket.rows, shards, self._passes), empty)
            excess = (program.bytes - held) / room
            if (program.compiled and excess <= 1) or program.grid.shape[1] == shards:
                return program
            rows = program.grid.shape[1] // shards
            self._passes = math.ceil(math.ceil(bucket.rows / shards) / max(min(int(rows / excess), rows - 1), 1))

    def _compile(self, grid: np.ndarray, empty: Arrays) -> Program:
        shapes = {
            name: jax.ShapeDtypeStruct((*grid.shape, array.shape[1]), array.dtype, sharding=self.placement.batch)
            for name, array in empty.items()
        }
        try:
            compiled = self.step.lower(self.carried, shapes).compile()
        except jax.errors.JaxRuntimeError as error:  # The TPU compiler refuses what does not fit.
            if not memory.ran_out(error):
                raise
            return Program(grid, None, memory.asked_for(error) or 2 * self.limit)
        use = compiled.memory_analysis()
        sizes = use.argument_size_in_bytes, use.temp_size_in_bytes, use.generated_code_size_in_bytes
        return Program(grid, compiled, sum(sizes))
