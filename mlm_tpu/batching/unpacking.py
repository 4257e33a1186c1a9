"""Taking a packed batch apart again, by the arrays that its task declares."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlm_tpu.batching.loader import Arrays, Loader, PackedAxis
from mlm_tpu.tasks.task import IGNORED, ArraySpec, Axis, Content, Task


class Segment(NamedTuple):
    """One example of a batch: its row, and its columns among the inputs and among the targets."""

    row: int
    inputs: np.ndarray
    targets: np.ndarray


def segments(batch: Arrays, task: Task) -> Iterator[Segment]:
    link = _target_link(task)
    target_segment_ids = batch[link.name]
    if link.content is Content.INPUT_INDICES:
        target_segment_ids = np.take_along_axis(batch["segment_ids"], batch[link.name], axis=1)
    is_target = _is_target(batch, task)

    for row, segment_ids in enumerate(batch["segment_ids"]):
        for segment_id in range(1, segment_ids.max() + 1):
            inputs = np.flatnonzero(segment_ids == segment_id)
            targets = np.flatnonzero(is_target[row] & (target_segment_ids[row] == segment_id))
            yield Segment(row, inputs, targets)


def gather_targets(loader: Loader, batches: Sequence[np.ndarray]) -> np.ndarray:
    """From [rows, targets] for each batch of an epoch to one value for each target, in the order of the examples."""
    values = []
    owners = []
    for number, batch in enumerate(batches):
        planned = loader.planner.plan(number)
        targets = loader.encode(planned).targets
        values.append(PackedAxis(planned.rows, targets, planned.bucket.targets).unpad(batch[: planned.bucket.rows]))
        owners.append(targets.repeat(planned.examples.indices))
    return np.concatenate(values)[np.argsort(np.concatenate(owners), kind="stable")]


def as_transformers_batch(batch: Arrays, task: Task, *, one_label_per_row: bool) -> Arrays:
    """For a batch with one example per row. Empty rows are left out, and integers are int64, as PyTorch needs."""
    arrays = {"input_ids": batch["input_ids"], "attention_mask": batch["segment_ids"], "labels": batch["labels"]}
    if "token_type_ids" in batch and batch["token_type_ids"].any():
        arrays["token_type_ids"] = batch["token_type_ids"]
    if one_label_per_row:
        arrays["labels"] = batch["labels"][:, 0]
    elif "target_positions" in batch:  # Transformers wants a label at each input.
        rows, columns = np.nonzero(_is_target(batch, task))
        arrays["labels"] = np.full_like(batch["input_ids"], IGNORED)
        arrays["labels"][rows, batch["target_positions"][rows, columns]] = batch["labels"][rows, columns]
    is_used = batch["segment_ids"].any(axis=1)
    return {
        name: array[is_used].astype(np.int64 if array.dtype.kind == "i" else array.dtype)
        for name, array in arrays.items()
    }


def _target_link(task: Task) -> ArraySpec:
    """The array that tells which example a target belongs to."""
    links = (Content.INPUT_INDICES, Content.SEGMENT_IDS)
    return next(spec for spec in task.arrays if spec.axis is Axis.TARGETS and spec.content in links)


def _is_target(batch: Arrays, task: Task) -> np.ndarray:
    """[rows, targets]."""
    if "target_segment_ids" in batch:
        return batch["target_segment_ids"] > 0
    return batch["labels"] != next(spec.padding for spec in task.arrays if spec.name == "labels")
