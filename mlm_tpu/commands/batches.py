"""A config's batches, for a training loop of the user's own."""

from collections.abc import Iterator
from itertools import count
from typing import Literal

import numpy as np

from mlm_tpu.batching.loader import prefetched
from mlm_tpu.batching.unpacking import as_transformers_batch
from mlm_tpu.commands.data import SPLITS
from mlm_tpu.commands.job import Job
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError


def batches(
    config: Config, split: Literal["train", "validation", "test"] = "train", format: Literal["packed", "hf"] = "packed"
) -> Iterator[dict[str, np.ndarray]]:
    """The global batches in order: without end for "train", and once through for another split.

    `format="hf"` gives one example a row, as `input_ids`, `attention_mask` and `labels`.
    """
    if split not in SPLITS or format not in ("packed", "hf"):
        raise UserError(f"split={split!r}, format={format!r} is unknown.\nUse one of {SPLITS}, and 'packed' or 'hf'.")
    job = Job.for_reading(config)
    unpack = format == "hf" and config.batch.packing == "segments"
    loader = job.loader(split, config.batch.model_copy(update={"packing": "none"}) if unpack else None)
    packed = prefetched(loader.batch, count() if split == "train" else range(loader.schedule.epoch_steps))
    return map(as_transformers_batch, packed) if format == "hf" else packed
