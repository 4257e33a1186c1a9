"""`inspect`: records as they are read, and examples as the model sees them."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np

from mlm_tpu import console, storage
from mlm_tpu.batching.loader import Arrays
from mlm_tpu.batching.unpacking import Segment, segments
from mlm_tpu.commands.stages.inputs import inputs_for_reading
from mlm_tpu.commands.stages.loaders import load_split
from mlm_tpu.commands.stages.sources import choose_cache, find_outputs, find_split
from mlm_tpu.config.schema import Config
from mlm_tpu.config.validation import require_training_data
from mlm_tpu.readers.checks import check_corpus
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.rows import read_rows
from mlm_tpu.tasks.task import Task
from mlm_tpu.tokenization.tokenizer import Tokenizer

_CHECKED_REMOTE_FILES = 4  # Opening a thousand would take minutes before the first record.
_SAMPLES = 3
_SAMPLE_LENGTH = 32


def records(config: Config) -> Iterator[str | list[int] | dict[str, Any]]:
    require_training_data(config)
    output_dir = storage.locate(config.output_dir)
    outputs = find_outputs(output_dir, choose_cache(config.data.cache_dir, output_dir))
    found = find_split(config.data, "train", outputs)
    found.announce()
    if config.objective.is_fine_tuning:
        for corpus in found.corpora:
            yield from _labelled_rows(corpus, labels_are_text=config.objective.name == "text_to_text")
        return
    for corpus in found.corpora:
        is_remote = storage.is_remote(corpus.files[0])
        for warning in check_corpus(corpus, corpus.files[:_CHECKED_REMOTE_FILES] if is_remote else corpus.files):
            console.warn(warning)
    for corpus in found.corpora:
        yield from corpus.texts_and_token_ids()


def examples(config: Config, count: int) -> Iterator[str]:
    require_training_data(config)
    inputs = inputs_for_reading(config)
    _, loader = load_split(inputs, "train")
    batches = map(loader.batch, range(loader.planner.count_steps(Fraction(1))))
    texts = (
        _format_segment(batch, segment, loader.task, inputs.tokenizer)
        for batch in batches
        for segment in segments(batch, loader.task)
    )
    return islice(texts, count)


def sample_predictions(batch: Arrays, predictions: np.ndarray, task: Task, tokenizer: Tokenizer) -> list[str]:
    """A few examples that are short enough to read, with the model's predictions [rows, targets]."""
    with_targets = [segment for segment in segments(batch, task) if len(segment.targets)]
    with_targets.sort(key=lambda segment: abs(len(segment.inputs) - _SAMPLE_LENGTH))
    return [_format_segment(batch, segment, task, tokenizer, predictions) for segment in with_targets[:_SAMPLES]]


def format_example(text: str, target: str, prediction: str | None = None) -> str:
    lines = {"input:": text, "target:": target, "model:": prediction}
    return "".join(f"{title:8}{console.printable(line)}\n" for title, line in lines.items() if line is not None)


def _format_segment(
    batch: Arrays, segment: Segment, task: Task, tokenizer: Tokenizer, predictions: np.ndarray | None = None
) -> str:
    return format_example(
        tokenizer.decode(batch["input_ids"][segment.row, segment.inputs]),
        task.format_targets(batch["labels"][segment.row, segment.targets]),
        None if predictions is None else task.format_targets(predictions[segment.row, segment.targets]),
    )


def _labelled_rows(corpus: Corpus, *, labels_are_text: bool) -> Iterator[dict[str, Any]]:
    for row in read_rows(corpus, ReadContext(corpus.options, labels_are_text=labels_are_text)):
        fields = {"text": row.text, "pair": row.pair, "label": row.label, "split": row.split}
        yield {name: value for name, value in fields.items() if value is not None}
