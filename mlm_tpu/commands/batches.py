"""`mlm_tpu.batches`: a config's batches, for a training loop of the user's own."""

from collections.abc import Iterator
from itertools import count
from typing import Literal

import numpy as np

from mlm_tpu.batching.loader import PREFETCHED_BATCHES
from mlm_tpu.batching.unpacking import as_transformers_batch
from mlm_tpu.commands.stages.inputs import inputs_for_reading
from mlm_tpu.commands.stages.loaders import load_split
from mlm_tpu.config.schema import Config
from mlm_tpu.config.sources import SPLITS
from mlm_tpu.config.validation import require_training_data
from mlm_tpu.errors import UserError
from mlm_tpu.prefetch import map_ahead


def batches(
    config: Config, split: Literal["train", "validation", "test"] = "train", format: Literal["packed", "hf"] = "packed"
) -> Iterator[dict[str, np.ndarray]]:
    """The global batches in order: without end for "train", and once through for another split.

    `format="hf"` gives one example per row, as `input_ids`, `attention_mask` and `labels`.
    """
    if split not in SPLITS or format not in ("packed", "hf"):
        raise UserError(f"split={split!r}, format={format!r} is unknown.\nUse one of {SPLITS}, and 'packed' or 'hf'.")
    require_training_data(config)
    _, loader = load_split(inputs_for_reading(config), split, unpacked=format == "hf")
    numbers = count() if split == "train" else loader.planner.first_epoch()
    loaded = map_ahead(loader.batch, numbers, workers=1, ahead=PREFETCHED_BATCHES)
    if format == "hf":
        one_label_per_row = config.objective.name in ("classification", "regression")
        return (as_transformers_batch(batch, loader.task, one_label_per_row=one_label_per_row) for batch in loaded)
    return loaded
