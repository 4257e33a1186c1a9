"""The `objective` section: the task, and how it corrupts or labels a record."""

from collections import Counter
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from mlm_tpu.architectures import FineTuningTask, TaskName
from mlm_tpu.config.marks import (
    ONLY_PRETRAINING,
    ONLY_SPAN_CORRUPTION,
    ONLY_TEXT_TO_TEXT,
    Limit,
    Mark,
    NoEffect,
    OnResume,
    no_effect_unless_architecture,
    no_effect_unless_task,
)
from mlm_tpu.config.values import HookName, NonNegative, Positive, Section, Share, Size, Text

MAX_BEAMS = 64
_ONLY_MASKED_LM = no_effect_unless_architecture(lambda traits: traits.task == "masked_lm")
_ONLY_WITH_ONE_RATE = no_effect_unless_task("masked_lm", "span_corruption", "replaced_token_detection")  # not UL2
_ONLY_WITH_EXTRA_LOSS = NoEffect("objective.extra_loss", lambda config: not config.objective.extra_loss)
_Rate = Annotated[float, Field(gt=0, lt=1)]


class ObjectiveConfig(Section):
    name: Annotated[Literal["auto", TaskName], OnResume.DEFINES_MODEL, Mark.WHOLE_RUN] = "auto"
    rate: Annotated[_Rate, _ONLY_WITH_ONE_RATE] = 0.15
    eval_rate: Annotated[_Rate | None, _ONLY_WITH_ONE_RATE] = None
    mask_replace_prob: Annotated[Share, ONLY_PRETRAINING, _ONLY_MASKED_LM] = 0.8
    random_replace_prob: Annotated[Share, ONLY_PRETRAINING, _ONLY_MASKED_LM] = 0.1
    whole_word: Annotated[bool, ONLY_PRETRAINING, _ONLY_MASKED_LM] = False
    span_masking: Annotated[bool, ONLY_PRETRAINING, _ONLY_MASKED_LM] = False
    mean_noise_span_length: Annotated[float, Field(ge=1), Limit(1_000), _ONLY_WITH_ONE_RATE, ONLY_SPAN_CORRUPTION] = 3.0
    discriminator_weight: Annotated[Positive, no_effect_unless_task("replaced_token_detection")] = 50.0
    labels: Annotated[
        Annotated[tuple[Text, ...], Field(min_length=2)] | None,
        OnResume.DEFINES_MODEL,
        no_effect_unless_task("classification", "tagging"),
    ] = None
    source_prefix: Annotated[str | None, Mark.VERBATIM, ONLY_TEXT_TO_TEXT] = None
    num_beams: Annotated[Size, Limit(MAX_BEAMS), ONLY_TEXT_TO_TEXT] = 1
    collate: Annotated[HookName | None, Mark.HOOK, Mark.PER_HOST, OnResume.COMPARED_BY_CONTENT] = None
    extra_loss: Annotated[HookName | None, Mark.HOOK, Mark.PER_HOST, OnResume.COMPARED_BY_CONTENT] = None
    extra_loss_weight: Annotated[NonNegative, _ONLY_WITH_EXTRA_LOSS] = 1.0

    @property
    def is_fine_tuning(self) -> bool:
        return self.name in get_args(FineTuningTask)

    def for_evaluation(self) -> Self:
        """The settings with which the validation and test splits are corrupted."""
        return self.model_copy(update={"rate": self.eval_rate or self.rate})

    @field_validator("labels")
    @classmethod
    def _require_distinct_labels(cls, labels: tuple[str, ...] | None) -> tuple[str, ...] | None:
        repeated = [label for label, count in Counter(labels or ()).items() if count > 1]
        if repeated:
            raise ValueError(f"objective.labels names {repeated[0]!r} more than once.\nName each class once.")
        return labels

    @model_validator(mode="after")
    def _check_probabilities(self) -> Self:
        if self.mask_replace_prob + self.random_replace_prob > 1 + 1e-9:
            raise ValueError(
                f"objective.mask_replace_prob ({self.mask_replace_prob}) and objective.random_replace_prob "
                f"({self.random_replace_prob}) add up to more than 1.\nLower one of them."
            )
        return self

    @model_validator(mode="after")
    def _refuse_spans_of_whole_words(self) -> Self:
        if self.span_masking and self.whole_word:
            raise ValueError(
                "objective.span_masking and objective.whole_word are two ways to choose the targets.\n"
                "Set one of them to false."
            )
        return self
