"""The stage that makes the data half of a config's task. `models/heads` has the model half, under the same name."""

from typing import Protocol

from mlm_tpu.architectures import ARCHITECTURES, TaskName
from mlm_tpu.config.schema import Config, ObjectiveConfig
from mlm_tpu.tasks.masked_lm import MaskedLM
from mlm_tpu.tasks.span_corruption import SpanCorruption
from mlm_tpu.tasks.special_tokens import TokenizerNeeds
from mlm_tpu.tasks.task import Task
from mlm_tpu.tokenization.tokenizer import Tokenizer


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
