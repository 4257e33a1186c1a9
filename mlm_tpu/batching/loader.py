"""The data loader: from a planned batch to the arrays that its task declares."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mlm_tpu.batching.collate import CollateHook
from mlm_tpu.batching.packed_window import PlannedBatch
from mlm_tpu.batching.packing import Bucket
from mlm_tpu.batching.planner import BatchPlanner
from mlm_tpu.store.arrays import Ints
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import ArraySpec, Axis, Content, EncodedExamples, Task

Arrays = dict[str, np.ndarray]  # by name, each [rows, length] or [rows, targets]
PREFETCHED_BATCHES = 4


@dataclass(frozen=True)
class Loader:
    task: Task
    planner: BatchPlanner
    encode: Callable[[PlannedBatch], EncodedExamples]
    collate: CollateHook | None = None

    def batch(self, number: int, rows: Ints | None = None) -> Arrays:
        """Batch `number`, counted from 0: all of its rows, or these alone."""
        planned = self.planner.plan(number, rows)
        arrays = self.read(planned)
        if self.collate:
            if rows is None:
                rows = np.arange(planned.bucket.rows)
            self.collate.apply(arrays, self.task.arrays, seed=self.planner.seed, step=number + 1, rows=rows)
        return arrays

    def empty_batch(self, bucket: Bucket) -> Arrays:
        """A batch of padding alone, in this bucket's shapes."""
        widths = {Axis.INPUTS: bucket.length, Axis.TARGETS: bucket.targets}
        return {
            spec.name: np.full((bucket.rows, widths[spec.axis], *spec.shape), spec.padding, spec.dtype)
            for spec in self.task.arrays
        }

    def for_source(self, source: int) -> "Loader | None":
        """One source's examples, with the masks and the shapes that they have among the others. None if it has none."""
        sampler = self.planner.sampler.for_source(source)
        return replace(self, planner=self.planner.with_sampler(sampler)) if sampler else None

    def read(self, planned: PlannedBatch) -> Arrays:
        encoded = self.encode(planned)
        inputs = PackedAxis(planned.rows, encoded.inputs, planned.bucket.length)
        targets = PackedAxis(planned.rows, encoded.targets, planned.bucket.targets)
        arrays = {}
        for spec in self.task.arrays:
            axis = inputs if spec.axis is Axis.INPUTS else targets
            match spec.content:
                case Content.SEGMENT_IDS:
                    values = axis.examples.repeat(planned.rows.offsets.astype(np.int32) + 1)
                case Content.POSITIONS:
                    values = axis.examples.offsets
                case Content.INPUT_INDICES:
                    values = encoded.values[spec.name] + axis.examples.repeat(inputs.first_columns)
                case _:
                    values = encoded.values[spec.name]
            arrays[spec.name] = axis.pad(values, spec)
        return arrays


class PackedAxis:
    """Where examples that lie end to end go in an array of [rows, width]."""

    def __init__(self, rows: Ragged, examples: Ragged, width: int) -> None:
        positions_by_row = Ragged(rows.sums(examples.lengths))
        self.examples = examples
        self.first_columns: Ints = examples.starts - rows.repeat(positions_by_row.starts)  # [examples]
        self._is_used = np.arange(width) < positions_by_row.lengths[:, None]

    def pad(self, values: np.ndarray, spec: ArraySpec) -> np.ndarray:
        """[examples.size] -> [rows, width]."""
        array = np.full((*self._is_used.shape, *spec.shape), spec.padding, spec.dtype)
        array[self._is_used] = values
        return array

    def unpad(self, array: np.ndarray) -> np.ndarray:
        """[rows, width] -> [examples.size]."""
        return array[self._is_used]
