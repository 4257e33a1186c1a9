"""The README.md of an export."""

import json
import re
from collections.abc import Iterable

from mlm_tpu.architectures import TaskName
from mlm_tpu.config.schema import Config
from mlm_tpu.hf.card_examples import own_block_example, sentence_transformers_example, transformers_example
from mlm_tpu.hf.card_metadata import card_metadata
from mlm_tpu.hf.export_options import ExportOptions, SentencePooling
from mlm_tpu.hf.training_record import TrainingRecord
from mlm_tpu.hf.weight_names import GENERATOR_FOLDER
from mlm_tpu.models.network import Network
from mlm_tpu.models.spec import HeadSpec, ModelSpec
from mlm_tpu.tasks.ul2 import MODE_TOKENS
from mlm_tpu.tokenization.tokenizer import Tokenizer

_TRAINING: dict[TaskName, str] = {
    "masked_lm": "Pretrained with mlm-tpu by masked language modelling",
    "span_corruption": "Pretrained with mlm-tpu by span corruption",
    "ul2": "Pretrained with mlm-tpu by UL2's mixture of denoisers",
    "replaced_token_detection": "Pretrained with mlm-tpu by replaced token detection",
    "classification": "Fine-tuned with mlm-tpu for classification",
    "regression": "Fine-tuned with mlm-tpu for regression",
    "tagging": "Fine-tuned with mlm-tpu for tagging",
    "text_to_text": "Fine-tuned with mlm-tpu for text to text",
}
_POOLINGS: dict[SentencePooling, str] = {
    "mean": "the mean of a text's token states, without the special tokens around it",
    "cls": "the state of a text's first token",
}
_MARKDOWN_SYNTAX = re.compile(r"[\\|`*<>\[\]]")


def model_card(
    spec: ModelSpec,
    tokenizer: Tokenizer,
    config: Config,
    record: TrainingRecord,
    options: ExportOptions,
    subfolder: str | None = None,
) -> str:
    """`subfolder` is where the model lies in the export, if not at its top."""
    assert spec.task, "a bare backbone is never exported"
    is_ul2 = config.objective.name == "ul2"  # Its model is that of span corruption.
    training = _TRAINING["ul2" if is_ul2 else spec.task]
    if config.model.init_from:
        training += f", from `{record.base_model}`" if record.base_model else ", from an earlier model"

    paragraphs = [
        f"---\n{card_metadata(spec, record, options)}\n---",
        f"# {spec.model_type}, {Network(spec).count_parameters():,} parameters",
        f"{training}, for {record.steps:,} steps, on {record.tokens:,} tokens with padding.",
        *_describe_model(spec, is_ul2=is_ul2),
        *_describe_weights(record, options),
        *_score_tables(record),
    ]
    if spec.block:
        paragraphs.append(_code(own_block_example(tokenizer)))
    elif options.pooling:
        paragraphs.append(f"An embedding is {_POOLINGS[options.pooling]}. It is not normalized.")
        paragraphs.append(_code(sentence_transformers_example(tokenizer, options)))
    else:
        paragraphs.append(_code(transformers_example(spec, tokenizer, options, is_ul2=is_ul2, subfolder=subfolder)))
    return "\n\n".join(paragraphs) + "\n"


def describe_own_block(class_name: str) -> str:
    return (
        f"Transformers has no such model and cannot load it: its layers are the user's own class, `{class_name}`. "
        "`model.safetensors` has every weight, and `mlm_tpu.load_model` loads the run."
    )


def _describe_model(spec: ModelSpec, *, is_ul2: bool) -> list[str]:
    paragraphs = [describe_own_block(spec.block.name)] if spec.block else []
    if isinstance(spec.head, HeadSpec):
        paragraphs += _describe_head(spec.head)
        if spec.head.takes_pairs:
            paragraphs.append("It takes a pair of texts.")
    if spec.generator_model:
        paragraphs.append(
            "This is the discriminator: a positive logit says that a token was replaced. "
            f"Its generator, a masked LM, is in `{GENERATOR_FOLDER}/`."
        )
    if is_ul2:
        paragraphs.append(f"Begin each input with one of the mode tokens `{'`, `'.join(MODE_TOKENS)}`.")
    return paragraphs


def _describe_head(head: HeadSpec) -> list[str]:
    if head.task == "text_to_text":
        return ["Put this before each input:", _quoted(head.source_prefix)] if head.source_prefix else []
    if head.task == "regression":
        return ["Its one logit is the predicted value of:", _quoted(head.labels[0])]
    if head.task == "tagging":
        return ["A word's first token carries its tag, which is one of:", _quoted(head.labels)]
    return ["An example has any number of these labels:" if head.multi_label else "Its classes:", _quoted(head.labels)]


def _describe_weights(record: TrainingRecord, options: ExportOptions) -> list[str]:
    paragraphs = []
    if record.averaged_steps:
        paragraphs.append(f"Its weights are the mean of those at steps {', '.join(map(str, record.averaged_steps))}.")
    if options.dtype != "float32":
        scores = " The scores are from before the rounding." if record.splits or record.evaluations else ""
        paragraphs.append(f"Its weights are rounded to {options.dtype}.{scores}")
    return paragraphs


def _score_tables(record: TrainingRecord) -> list[str]:
    tables = [_table(split.split.capitalize(), split.scores.items()) for split in record.splits]
    if record.evaluations:
        rows = [(f"{_escaped(name)} ({kind})", score) for name, kind, score in record.evaluations]
        tables.append(_table("Evaluation", rows))
    return tables


def _table(title: str, scores: Iterable[tuple[str, float]]) -> str:
    rows = [f"| {name} | {score:.4f} |" for name, score in scores]
    return "\n".join([f"| {title} | Score |", "|---|---|", *rows])


def _code(source: str) -> str:
    return f"```python\n{source}\n```"


def _quoted(users_text: str | tuple[str, ...]) -> str:
    """One line of an indented code block, which no character can end."""
    return f"    {json.dumps(users_text, ensure_ascii=False)}"


def _escaped(users_text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", users_text)
