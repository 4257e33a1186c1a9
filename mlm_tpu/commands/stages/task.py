"""The stage that makes the data half of a config's task. `models/heads` has the model half, under the same name."""

from typing import Protocol

import numpy as np

from mlm_tpu.architectures import ARCHITECTURES, TaskName
from mlm_tpu.batching.loader import Loader
from mlm_tpu.config.schema import Config, ObjectiveConfig
from mlm_tpu.errors import UserError
from mlm_tpu.tasks.hashing import hashed
from mlm_tpu.tasks.masked_lm import MaskedLM
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.span_corruption import SpanCorruption
from mlm_tpu.tasks.special_tokens import TokenizerNeeds
from mlm_tpu.tasks.task import Examples, Task
from mlm_tpu.tokenization.tokenizer import Tokenizer

_SAMPLE_EXAMPLES = 500
_REFUSED_TARGET_SHARE = 1 / 3


class TaskClass(Protocol):
    def __call__(self, tokenizer: Tokenizer, settings: ObjectiveConfig, max_length: int) -> Task: ...

    def tokenizer_needs(self, settings: ObjectiveConfig, max_length: int) -> TokenizerNeeds:
        """A static method, since the tokenizer is made first."""


TASKS: dict[TaskName, TaskClass] = {"masked_lm": MaskedLM, "span_corruption": SpanCorruption}


def task_name(config: Config) -> TaskName:
    return ARCHITECTURES[config.model.arch].task


def tokenizer_needs(config: Config) -> TokenizerNeeds:
    return TASKS[task_name(config)].tokenizer_needs(config.objective, config.batch.max_length)


def make_task(config: Config, tokenizer: Tokenizer) -> Task:
    return TASKS[task_name(config)](tokenizer, config.objective, config.batch.max_length)


def target_share(loader: Loader) -> float:
    """The share of their target positions that evenly spaced examples of one window fill."""
    planner = loader.planner
    reader = planner.plan(planner.cursor.first_batch, np.arange(1)).reader  # The run loads that window anyway.
    lengths = reader.lengths
    indices = np.arange(0, len(lengths), len(lengths) // _SAMPLE_EXAMPLES + 1)
    keys = hashed(indices)
    examples = Examples(reader.read(indices, keys), Ragged(lengths[indices]), keys)
    return loader.task.encode(examples).targets.size / int(loader.task.sizes(lengths[indices]).targets.sum())


def require_targets(settings: ObjectiveConfig, loader: Loader) -> None:
    """Refuse whole-word masking on a corpus in which it finds next to nothing to mask."""
    if not settings.whole_word:
        return
    share = target_share(loader)
    if share < _REFUSED_TARGET_SHARE:
        raise UserError(
            f"objective.whole_word gives only {share:.0%} of the targets that objective.rate asks for: the words of "
            "data.train have more tokens than their records have targets.\nRemove objective.whole_word."
        )
