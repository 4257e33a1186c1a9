"""Taking a packed batch apart again, by the arrays that its task declares."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlm_tpu.batching.loader import Arrays
from mlm_tpu.tasks.task import ArraySpec, Axis, Content, Task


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
    is_target = batch["labels"] != _label_padding(task)

    for row, segment_ids in enumerate(batch["segment_ids"]):
        for segment_id in range(1, segment_ids.max() + 1):
            inputs = np.flatnonzero(segment_ids == segment_id)
            targets = np.flatnonzero(is_target[row] & (target_segment_ids[row] == segment_id))
            yield Segment(row, inputs, targets)


def as_transformers_batch(batch: Arrays, task: Task) -> Arrays:
    """For a batch with one example per row. Empty rows are left out, and all is int64, as PyTorch's losses need."""
    labels = batch["labels"]
    link = _target_link(task)
    if link.content is Content.INPUT_INDICES:  # Transformers wants a label at each input.
        rows, columns = np.nonzero(labels != _label_padding(task))
        labels = np.full_like(batch["input_ids"], _label_padding(task))
        labels[rows, batch[link.name][rows, columns]] = batch["labels"][rows, columns]
    arrays = {"input_ids": batch["input_ids"], "attention_mask": batch["segment_ids"], "labels": labels}
    is_used = batch["segment_ids"].any(axis=1)
    return {name: array[is_used].astype(np.int64) for name, array in arrays.items()}


def _target_link(task: Task) -> ArraySpec:
    """The array that tells which example a target belongs to."""
    links = (Content.INPUT_INDICES, Content.SEGMENT_IDS)
    return next(spec for spec in task.arrays if spec.axis is Axis.TARGETS and spec.content in links)


def _label_padding(task: Task) -> float:
    return next(spec.padding for spec in task.arrays if spec.name == "labels")
