"""`mlm_tpu.batches`: a config's batches, for a training loop of the user's own."""

import sys
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Literal

import numpy as np

from mlm_tpu.batching.loader import PREFETCHED_BATCHES, Arrays, Loader
from mlm_tpu.batching.unpacking import as_transformers_batch
from mlm_tpu.commands.stages.inputs import inputs_for_reading
from mlm_tpu.commands.stages.loaders import load_split
from mlm_tpu.commands.stages.phase_inputs import read_phases
from mlm_tpu.commands.stages.python_arguments import Data, config_from_arguments
from mlm_tpu.commands.stages.run_plan import RunPlan, plan_phases
from mlm_tpu.config.loading import ConfigSource
from mlm_tpu.config.sources import SPLITS
from mlm_tpu.config.validation import require_training_data
from mlm_tpu.errors import UserError
from mlm_tpu.prefetch import map_ahead


def batches(
    config: ConfigSource,
    split: Literal["train", "validation", "test"] = "train",
    format: Literal["packed", "hf"] = "packed",
    *,
    data: Data | None = None,
) -> Iterator[dict[str, np.ndarray]]:
    """The global batches in order: without end for "train", and once through for another split.

    "train" goes through the ramp and the phases, and then goes on with the last. Another split is the last phase's.
    `format="hf"` gives one example per row, as `input_ids`, `attention_mask` and `labels`.
    `config` and `data` are as for `train`.
    """
    if split not in SPLITS or format not in ("packed", "hf"):
        raise UserError(f"split={split!r}, format={format!r} is unknown.\nUse one of {SPLITS}, and 'packed' or 'hf'.")
    config = config_from_arguments(config, (), data)
    require_training_data(config)
    inputs = inputs_for_reading(config)
    unpacked = format == "hf"
    if split == "train" and (config.phases or config.batch.ramp_from or config.train.branch_from):
        plan = plan_phases(read_phases(inputs), unpacked=unpacked)
        loader = plan.phases[0].loader
        loaded = _through_all_phases(plan)
    else:
        _, loader = load_split(read_phases(inputs).own[-1], split, unpacked=unpacked)
        loaded = _load(loader, count() if split == "train" else loader.planner.first_epoch())
    if format == "hf":
        one_label_per_row = config.objective.name in ("classification", "regression")
        return (as_transformers_batch(batch, loader.task, one_label_per_row=one_label_per_row) for batch in loaded)
    return loaded


def _through_all_phases(plan: RunPlan) -> Iterator[Arrays]:
    for phase in plan.phases:
        stop = sys.maxsize if phase is plan.phases[-1] else phase.last_step
        for loader, numbers in plan.loaders(phase.loader, range(max(phase.first_step, plan.first_step), stop)):
            yield from _load(loader, numbers)


def _load(loader: Loader, numbers: Iterable[int]) -> Iterator[Arrays]:
    return map_ahead(loader.batch, numbers, workers=1, ahead=PREFETCHED_BATCHES)
