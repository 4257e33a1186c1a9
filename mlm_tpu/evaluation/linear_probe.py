"""A linear probe on standardised embeddings: a logistic regression's accuracy, or a ridge regression's Spearman."""

import re
import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np

from mlm_tpu import console
from mlm_tpu.config.evaluations import Evaluation
from mlm_tpu.errors import UserError
from mlm_tpu.evaluation.examples import (
    Example,
    parse_numbers,
    read_examples,
    require_different_labels,
    require_tokens,
    sample,
)
from mlm_tpu.evaluation.model import EvaluatedModel
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tasks.labels import as_number, quote
from mlm_tpu.tasks.metrics import number_scores
from mlm_tpu.tokenization.tokenizer import Tokenizer

_RIDGE_STRENGTHS = np.logspace(-3, 6, 19)
_MAX_ITERATIONS = 1000
_WHOLE_NUMBER = re.compile(r"[+-]?\d+")


@dataclass(frozen=True)
class LinearProbe:
    train_texts: list[str]
    train_labels: list[str] | list[float]
    scored_texts: list[str]
    scored_labels: list[str] | list[float]

    @classmethod
    def load(cls, settings: Evaluation, spec: ModelSpec, tokenizer: Tokenizer) -> Self:
        all_train, all_scored = _read_splits(settings)
        train = sample(all_train, settings.max_records)
        scored = sample(all_scored, settings.max_records)
        require_tokens(train + scored, tokenizer)

        train_labels: list[str] | list[float]
        scored_labels: list[str] | list[float]
        if _has_real_labels(all_train):
            train_labels = sample(parse_numbers(all_train), settings.max_records)
            scored_labels = sample(parse_numbers(all_scored), settings.max_records)
            require_different_labels(scored_labels, "scored")
        else:
            _require_known_classes(all_scored, all_train)
            train_labels = [example.label for example in train]
            scored_labels = [example.label for example in scored]
        require_different_labels(train_labels, "training")
        return cls([item.text for item in train], train_labels, [item.text for item in scored], scored_labels)

    def score(self, model: EvaluatedModel) -> float | None:
        embeddings = model.embed(self.train_texts + self.scored_texts)
        if not np.isfinite(embeddings).all():
            return None
        train, scored = np.split(embeddings, [len(self.train_texts)])
        is_regression = isinstance(self.train_labels[0], float)
        probe = "ridge regression, scored by Spearman" if is_regression else "classifier, scored by accuracy"
        with console.progress_bar(f"Fitting a linear probe: a {probe}"):
            predictions = _fit_and_predict(train, self.train_labels, scored, is_regression=is_regression)
        if is_regression:
            return number_scores(self.scored_labels, predictions)["spearman"]
        return float(np.mean(predictions == np.array(self.scored_labels)))


def _fit_and_predict(
    train: np.ndarray, labels: list[str] | list[float], scored: np.ndarray, *, is_regression: bool
) -> np.ndarray:
    """Neither solver draws random numbers. The ridge's strength is chosen by leave-one-out cross-validation."""
    from sklearn.linear_model import LogisticRegression, RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    estimator = RidgeCV(_RIDGE_STRENGTHS) if is_regression else LogisticRegression(max_iter=_MAX_ITERATIONS)
    with warnings.catch_warnings(action="ignore"):  # of the limit on iterations, or of few examples for each class
        return make_pipeline(StandardScaler(), estimator).fit(train, labels).predict(scored)


def _read_splits(settings: Evaluation) -> tuple[list[Example], list[Example]]:
    """The rows that the probe is fitted on, and those that it is scored on."""
    examples = read_examples(settings)
    if settings.train:
        train = read_examples(settings, "train")
        if not {example.where for example in train}.isdisjoint(example.where for example in examples):
            console.warn(
                f"Evaluation {settings.name} is scored on rows that it is fitted on. "
                "Name other files in path, or choose a split with {path: ..., split: test}."
            )
        return train, examples

    def rows_of(split: str) -> list[Example]:
        return [example for example in examples if example.split == split]

    train = rows_of("train")
    scored = rows_of("test") or rows_of("validation")
    if not train or not scored:
        missing = "test or validation" if train else "train"
        raise UserError(f"split_column marks no row as {missing}.\nCheck the column, or set train instead.")
    return train, scored


def _has_real_labels(examples: list[Example]) -> bool:
    """Whether most labels are numbers, and some are written as 0.5 or 3.0. Whole numbers alone are classes."""
    numbers = [example.label for example in examples if as_number(example.label) is not None]
    return 2 * len(numbers) > len(examples) and not all(map(_WHOLE_NUMBER.fullmatch, numbers))


def _require_known_classes(scored: list[Example], train: list[Example]) -> None:
    classes = {example.label for example in train}
    for example in scored:
        if example.label not in classes:
            raise UserError(
                f"{example.where}: no training row has the class {quote(example.label)}.\n"
                "Correct or remove the row. For a regression, write the labels with a decimal point, as 3.0."
            )
