"""Sentence similarity, as in STS: Spearman's correlation of the labels with the cosine of the two embeddings."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mlm_tpu.config.evaluations import Evaluation
from mlm_tpu.evaluation.examples import parse_numbers, read_examples, require_different_labels, require_tokens, sample
from mlm_tpu.evaluation.model import EvaluatedModel
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tasks.metrics import number_scores
from mlm_tpu.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Similarity:
    first: list[str]
    second: list[str]
    labels: list[float]

    @classmethod
    def load(cls, settings: Evaluation, spec: ModelSpec, tokenizer: Tokenizer) -> Self:
        all_examples = read_examples(settings)
        examples = sample(all_examples, settings.max_records)
        require_tokens(examples, tokenizer)
        labels = sample(parse_numbers(all_examples), settings.max_records)
        require_different_labels(labels, "scored")
        return cls([example.text for example in examples], [example.pair for example in examples], labels)

    def score(self, model: EvaluatedModel) -> float | None:
        embeddings = model.embed(self.first + self.second)
        with np.errstate(invalid="ignore"):  # An embedding of zeros has no direction, and leaves no score.
            directions = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
        first, second = np.split(directions, 2)
        return number_scores(self.labels, (first * second).sum(axis=1))["spearman"]
