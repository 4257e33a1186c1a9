"""What the tasks of an encoder-decoder share."""

import numpy as np

from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import IGNORED, ArraySpec, Axis, Content, Tokens


def seq2seq_arrays(pad_id: int) -> tuple[ArraySpec, ...]:
    return (
        ArraySpec("input_ids", Axis.INPUTS, Content.TOKEN_IDS, padding=pad_id),
        ArraySpec("segment_ids", Axis.INPUTS, Content.SEGMENT_IDS),
        ArraySpec("decoder_input_ids", Axis.TARGETS, Content.TOKEN_IDS, padding=pad_id),
        ArraySpec("decoder_segment_ids", Axis.TARGETS, Content.SEGMENT_IDS),
        ArraySpec("labels", Axis.TARGETS, Content.TOKEN_IDS, padding=IGNORED),
    )


def shift_right(labels: Tokens, targets: Ragged, start_id: int) -> Tokens:
    """The decoder's inputs for teacher forcing: each example's labels, one position later."""
    shifted = np.roll(labels, 1)
    shifted[targets.starts] = start_id
    return shifted
