"""A batch taken apart again."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlm_tpu.batching.loader import Arrays
from mlm_tpu.tasks.task import IGNORED


class Segment(NamedTuple):
    """One example of a batch: its row, and its columns among the inputs and among the targets."""

    row: int
    inputs: np.ndarray
    targets: np.ndarray


def segments(batch: Arrays) -> Iterator[Segment]:
    for row, numbers in enumerate(batch["segment_ids"]):
        owners = numbers[batch["target_positions"][row]] if "positions" in batch else batch["decoder_segment_ids"][row]
        used = batch["labels"][row] != IGNORED
        for number in range(1, numbers.max() + 1):
            yield Segment(row, np.flatnonzero(numbers == number), np.flatnonzero(used & (owners == number)))


def as_transformers_batch(batch: Arrays) -> dict[str, np.ndarray]:
    """For a batch with one example a row. Empty rows are left out, and all is int64, as PyTorch's losses need."""
    labels = batch["labels"]
    if "target_positions" in batch:
        rows, slots = np.nonzero(labels != IGNORED)
        labels = np.full_like(batch["input_ids"], IGNORED)
        labels[rows, batch["target_positions"][rows, slots]] = batch["labels"][rows, slots]
    arrays = {"input_ids": batch["input_ids"], "attention_mask": batch["segment_ids"], "labels": labels}
    return {name: array[batch["segment_ids"].any(axis=1)].astype(np.int64) for name, array in arrays.items()}
