"""The data half of a fine-tuning task. Nothing in it is random, so a split is encoded once, and kept in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from mlm_tpu.readers.rows import Row
from mlm_tpu.tasks.metrics import Scores
from mlm_tpu.tasks.special_tokens import require_special_token
from mlm_tpu.tasks.task import IGNORED, ArraySpec, Axis, Content, EncodedExamples, Task
from mlm_tpu.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class LabelledExamples:
    encoded: EncodedExamples  # in the order of their rows
    truncated_inputs: int = 0
    truncated_targets: int = 0
    split_rows: int = 0  # those that became several examples


class LabelledTask(Task, Protocol):
    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of its scores."""

    @property
    def target_cost(self) -> float:
        """The model's work for a target position, against 1 for an input position. 0 if it hardly counts."""

    def encode(self, rows: Sequence[Row]) -> LabelledExamples:
        """The rows' labels have been checked, by `labels.py`."""

    def score(self, rows: Sequence[Row], predictions: Any) -> Scores:
        """The predictions are those of all targets in the rows' order, or each row's generated tokens."""


def encoder_arrays(
    tokenizer: Tokenizer, label_dtype: DTypeLike, label_shape: tuple[int, ...] = ()
) -> tuple[ArraySpec, ...]:
    """The arrays of a task whose head reads an encoder at some positions.

    Any number may be a label, so it is `target_segment_ids` that tells a target from padding.
    """
    pad_id = require_special_token(tokenizer, "pad_token", needed_by="fine-tuning")
    label_padding = IGNORED if label_dtype is np.int32 else 0
    return (
        ArraySpec("input_ids", Axis.INPUTS, Content.TOKEN_IDS, padding=pad_id),
        ArraySpec("segment_ids", Axis.INPUTS, Content.SEGMENT_IDS),
        ArraySpec("positions", Axis.INPUTS, Content.POSITIONS),
        ArraySpec("token_type_ids", Axis.INPUTS, Content.NUMBERS),
        ArraySpec("target_segment_ids", Axis.TARGETS, Content.SEGMENT_IDS),
        ArraySpec("target_positions", Axis.TARGETS, Content.INPUT_INDICES),
        ArraySpec("labels", Axis.TARGETS, Content.NUMBERS, label_padding, label_dtype, label_shape),
    )
