"""The YAML at the top of a model card, from which the Hub files, links and ranks a model."""

from huggingface_hub import EvalResult, ModelCardData

from mlm_tpu.architectures import TaskName
from mlm_tpu.hf.export_options import ExportOptions
from mlm_tpu.hf.training_record import TrainingRecord
from mlm_tpu.models.spec import ModelSpec

# The Hub no longer has text2text-generation as a pipeline_tag, and counts it as a kind of text-generation.
_PIPELINE_TAGS: dict[TaskName, str] = {
    "masked_lm": "fill-mask",
    "span_corruption": "text-generation",
    "replaced_token_detection": "feature-extraction",
    "classification": "text-classification",
    "regression": "text-classification",
    "tagging": "token-classification",
    "text_to_text": "text-generation",
}
_UNNAMED_DATASET = "unknown"  # The Hub requires an id for the data set of every score.


def card_metadata(spec: ModelSpec, record: TrainingRecord, options: ExportOptions) -> str:
    assert spec.task, "a bare backbone is never exported"
    task_tag = _PIPELINE_TAGS[spec.task]
    results = _results(record, task_tag)
    name = options.repository.partition("/")[2] if options.repository else spec.model_type
    is_own_base = record.base_model == options.repository  # A model may replace the one that it started from.
    metadata = ModelCardData(
        base_model=None if is_own_base else record.base_model,
        datasets=list(record.datasets) or None,
        eval_results=results or None,
        model_name=name if results else None,
        tags=["mlm-tpu"],
    )
    if spec.block:
        return metadata.to_yaml()

    metadata.tags = ["mlm-tpu", spec.model_type]
    if options.pooling:
        metadata.library_name = "sentence-transformers"
        metadata.pipeline_tag = "sentence-similarity"
        return metadata.to_yaml()

    metadata.library_name = "transformers"
    metadata.pipeline_tag = task_tag
    if spec.traits.has_decoder:
        metadata.tags.append("text2text-generation")
    return metadata.to_yaml()


def _results(record: TrainingRecord, task_tag: str) -> list[EvalResult]:
    results = []
    for split, scores, data in record.splits:
        for metric, score in scores.items():
            result = EvalResult(
                task_type=task_tag,
                dataset_type=data.repository if data else _UNNAMED_DATASET,
                dataset_name=data.repository if data else f"{split.capitalize()} data",
                dataset_config=data.subset if data else None,
                dataset_split=data.split if data else split,
                metric_type=metric,
                metric_name=f"{split.capitalize()} {metric}",
                metric_value=score,
            )
            results.append(result)
    for evaluation in record.evaluations:
        result = EvalResult(
            task_type=task_tag,
            dataset_type=_UNNAMED_DATASET,
            dataset_name=evaluation.name,
            dataset_config=evaluation.name,  # Results that differ only in the data set's name would be merged.
            metric_type=evaluation.kind,
            metric_value=evaluation.score,
        )
        results.append(result)
    return results
