"""Classification and regression of a text or a pair: one target for each example, at its first token."""

from collections.abc import Sequence

import numpy as np

from mlm_tpu.readers.rows import Row, as_text
from mlm_tpu.tasks import metrics
from mlm_tpu.tasks.labelled import LabelledExamples, encoder_arrays
from mlm_tpu.tasks.labels import Classes, labels_of
from mlm_tpu.tasks.metrics import Scores
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import EncodedExamples
from mlm_tpu.tasks.texts import encode_texts
from mlm_tpu.tokenization.tokenizer import Tokenizer

MULTI_LABEL_THRESHOLD = 0.5


class Classification:
    metrics = metrics.CLASS_METRICS
    target_cost = 0

    def __init__(self, tokenizer: Tokenizer, classes: Classes, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._classes = classes
        self._max_length = max_length
        self.arrays = encoder_arrays(tokenizer, np.int32)

    def encode(self, rows: Sequence[Row]) -> LabelledExamples:
        return _one_target_each(self._tokenizer, rows, self._labels(rows), self._max_length)

    def score(self, rows: Sequence[Row], predictions: np.ndarray) -> Scores:
        return metrics.class_scores(self._labels(rows), predictions)

    def format_targets(self, values: np.ndarray) -> str:
        return self._classes.names[values[0]]

    def _labels(self, rows: Sequence[Row]) -> np.ndarray:
        return np.array([self._classes.encode(row)[0] for row in rows], np.int32)


class MultiLabelClassification:
    metrics = metrics.MULTI_LABEL_METRICS
    target_cost = 0

    def __init__(self, tokenizer: Tokenizer, classes: Classes, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._classes = classes
        self._max_length = max_length
        self.arrays = encoder_arrays(tokenizer, np.float32, label_shape=(len(classes.names),))

    def encode(self, rows: Sequence[Row]) -> LabelledExamples:
        return _one_target_each(self._tokenizer, rows, self._labels(rows), self._max_length)

    def score(self, rows: Sequence[Row], predictions: np.ndarray) -> Scores:
        return metrics.multi_label_scores(self._labels(rows), predictions > MULTI_LABEL_THRESHOLD)

    def format_targets(self, values: np.ndarray) -> str:
        return " | ".join(self._classes.names[index] for index in np.flatnonzero(values[0] > MULTI_LABEL_THRESHOLD))

    def _labels(self, rows: Sequence[Row]) -> np.ndarray:
        """Booleans, [rows, classes]."""
        labels = np.zeros((len(rows), len(self._classes.names)), bool)
        for number, row in enumerate(rows):
            labels[number, self._classes.encode(row)] = True
        return labels


class Regression:
    metrics = metrics.NUMBER_METRICS
    target_cost = 0

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self.arrays = encoder_arrays(tokenizer, np.float32)

    def encode(self, rows: Sequence[Row]) -> LabelledExamples:
        return _one_target_each(self._tokenizer, rows, self._labels(rows), self._max_length)

    def score(self, rows: Sequence[Row], predictions: np.ndarray) -> Scores:
        return metrics.number_scores(self._labels(rows), predictions.astype(np.float64))

    def format_targets(self, values: np.ndarray) -> str:
        return f"{values[0]:.4g}"

    def _labels(self, rows: Sequence[Row]) -> np.ndarray:
        return np.array([float(labels_of(row)[0]) for row in rows])


def _one_target_each(
    tokenizer: Tokenizer, rows: Sequence[Row], labels: np.ndarray, max_length: int
) -> LabelledExamples:
    pairs = [as_text(row.pair) for row in rows if row.pair is not None]
    texts = encode_texts(tokenizer, [as_text(row.text) for row in rows], pairs or None, max_length)
    values: dict[str, np.ndarray] = {
        "input_ids": texts.input_ids,
        "token_type_ids": texts.token_type_ids,
        "target_positions": np.zeros(len(rows), np.int32),
        "labels": labels,
    }
    encoded = EncodedExamples(texts.layout, Ragged(np.ones(len(rows), np.int64)), values)
    return LabelledExamples(encoded, truncated_inputs=texts.truncated)
