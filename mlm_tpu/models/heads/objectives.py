"""The objective of each task."""

from mlm_tpu.architectures import TaskName
from mlm_tpu.config.objective import ObjectiveConfig
from mlm_tpu.models.heads.classifier import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from mlm_tpu.models.heads.electra import ReplacedTokenDetection
from mlm_tpu.models.heads.extra_loss import WithExtraLoss
from mlm_tpu.models.heads.language_model import MaskedLMHead, Seq2SeqLMHead, TextToText, TokenPrediction
from mlm_tpu.models.objective import Objective
from mlm_tpu.models.spec import HeadSpec, ModelSpec
from mlm_tpu.readers.model_code import ModelCode

_OBJECTIVES: dict[TaskName, Objective] = {
    "masked_lm": TokenPrediction(MaskedLMHead),
    "span_corruption": TokenPrediction(Seq2SeqLMHead),
    "classification": SINGLE_LABEL,
    "regression": REGRESSION,
    "tagging": SINGLE_LABEL,
    "text_to_text": TextToText(Seq2SeqLMHead),
}


def objective_for(spec: ModelSpec, settings: ObjectiveConfig | None = None) -> Objective:
    """The objective of the head that `spec.head` names. Whatever computes a loss must give its `settings`."""
    settings = settings or ObjectiveConfig()
    objective = _task_objective(spec, settings)
    if settings.extra_loss:
        code = ModelCode.from_config("objective.extra_loss", settings.extra_loss)
        return WithExtraLoss(objective, code, settings.extra_loss_weight)
    return objective


def _task_objective(spec: ModelSpec, settings: ObjectiveConfig) -> Objective:
    if spec.task is None:
        raise ValueError("A bare backbone has no objective.")
    if isinstance(spec.head, HeadSpec) and spec.head.multi_label:
        return MULTI_LABEL
    if spec.task == "replaced_token_detection":
        assert spec.generator
        return ReplacedTokenDetection(settings.discriminator_weight, spec.generator.special_ids)
    return _OBJECTIVES[spec.task]
