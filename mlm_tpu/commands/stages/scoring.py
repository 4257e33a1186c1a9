"""The stage that scores weights on a split: its loss, its task's metrics, and a few predictions to read."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mlm_tpu import console
from mlm_tpu.batching.loader import Loader
from mlm_tpu.batching.unpacking import gather_targets
from mlm_tpu.commands.inspect import format_example, sample_predictions
from mlm_tpu.commands.stages.dataset import Split
from mlm_tpu.commands.stages.labelled_dataset import LabelledSplit
from mlm_tpu.errors import UserError
from mlm_tpu.inference.generation import Generator
from mlm_tpu.models.network import Weights
from mlm_tpu.models.objective import Metric, Objective, Scores
from mlm_tpu.tasks.labels import labels_of
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.training.evaluation import Evaluator
from mlm_tpu.training.trainer import Trainer, compile_evaluator

_GENERATED_SAMPLES = 3


class Scored(NamedTuple):
    scores: Scores
    samples: list[str]


Scorer = Callable[[Weights], Scored]


def metrics_of(objective: Objective, split: Split | LabelledSplit) -> tuple[Metric, ...]:
    """The scores that go into the summary, and can choose the best step. The first does so by default."""
    names = split.task.metrics if isinstance(split, LabelledSplit) else ()
    return (*objective.metrics, *(Metric(name, higher_is_better=True) for name in names))


def choose_best_metric(metrics: tuple[Metric, ...], name: str | None) -> Metric:
    by_name = {metric.name: metric for metric in metrics}
    if name and name not in by_name:
        raise UserError(f"train.best_metric is {name}, which this task lacks.\nUse one of: {', '.join(by_name)}.")
    return by_name[name] if name else metrics[0]


def compile_scorer(trainer: Trainer, split: Split | LabelledSplit, loader: Loader, tokenizer: Tokenizer) -> Scorer:
    evaluator = compile_evaluator(trainer, split.name, loader, split.source_names)
    if isinstance(split, Split):
        return partial(_score_denoising, evaluator, loader, tokenizer)
    if split.head.task != "text_to_text":
        return partial(_score_predictions, evaluator, loader, split, tokenizer)
    generator = Generator(trainer.network.spec, trainer.placement)
    return partial(_score_generated, evaluator, generator, split, tokenizer)


def _score_denoising(evaluator: Evaluator, loader: Loader, tokenizer: Tokenizer, weights: Weights) -> Scored:
    result = evaluator(weights)
    samples = sample_predictions(evaluator.first_batch(), result.predictions[0], loader.task, tokenizer)
    return Scored(result.scores, samples)


def _score_predictions(
    evaluator: Evaluator, loader: Loader, split: LabelledSplit, tokenizer: Tokenizer, weights: Weights
) -> Scored:
    result = evaluator(weights, keep_all_predictions=True)
    samples = sample_predictions(evaluator.first_batch(), result.predictions[0], loader.task, tokenizer)
    scores = split.task.score(split.rows, gather_targets(loader, result.predictions))
    return Scored(result.scores | scores, samples)


def _score_generated(
    evaluator: Evaluator, generator: Generator, split: LabelledSplit, tokenizer: Tokenizer, weights: Weights
) -> Scored:
    """The loss is that of teacher forcing, and the other scores are of what the model writes by itself."""
    encoded = split.examples.encoded
    inputs = np.split(encoded.values["input_ids"], encoded.inputs.ends[:-1])
    eos_id = tokenizer.special_token_id("eos_token")
    assert eos_id is not None, "the task requires it"
    with console.progress_bar(f"Generating for the {split.name} split", len(inputs)) as bar:
        generated = generator.generate(
            weights,
            [ids.tolist() for ids in inputs],
            eos_id=eos_id,
            max_new_tokens=split.head.max_target_length,
            num_beams=split.head.num_beams,
            bar=bar,
        )
    samples = [
        format_example(tokenizer.decode(input_ids), labels_of(row)[0], tokenizer.decode_text(output_ids))
        for row, input_ids, output_ids in zip(split.rows[:_GENERATED_SAMPLES], inputs, generated, strict=False)
    ]
    return Scored(evaluator(weights).scores | split.task.score(split.rows, generated), samples)
