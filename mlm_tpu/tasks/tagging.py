"""Tagging words or residues: one target for each, at its first token."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from mlm_tpu.readers.rows import Row
from mlm_tpu.tasks import metrics
from mlm_tpu.tasks.labelled import LabelledExamples, encoder_arrays
from mlm_tpu.tasks.labels import Classes
from mlm_tpu.tasks.metrics import Scores
from mlm_tpu.tasks.task import EncodedExamples
from mlm_tpu.tasks.words import as_words, encode_words
from mlm_tpu.tokenization.tokenizer import Tokenizer


class Tagging:
    metrics = metrics.TAG_METRICS
    target_cost = 0

    def __init__(self, tokenizer: Tokenizer, tags: Classes, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._tags = tags
        self._max_length = max_length
        self.arrays = encoder_arrays(tokenizer, np.int32)

    def encode(self, rows: Sequence[Row]) -> LabelledExamples:
        sentences = [as_words(row.text, self._tokenizer) for row in rows]
        words = encode_words(self._tokenizer, sentences, self._max_length)
        values: dict[str, np.ndarray] = {
            "input_ids": words.texts.input_ids,
            "token_type_ids": words.texts.token_type_ids,
            "target_positions": words.first_tokens,
            "labels": np.fromiter(chain.from_iterable(map(self._tags.encode, rows)), np.int32),
        }
        encoded = EncodedExamples(words.texts.layout, words.words, values)
        return LabelledExamples(encoded, truncated_inputs=words.texts.truncated, split_rows=words.split)

    def score(self, rows: Sequence[Row], predictions: np.ndarray) -> Scores:
        """A sentence that was split is whole again, so an entity may span the cut."""
        labels = [np.array(self._tags.encode(row)) for row in rows]
        sentence_ends = np.cumsum([len(tags) for tags in labels])
        return metrics.tag_scores(self._tags.names, labels, np.split(predictions, sentence_ends[:-1]))

    def format_targets(self, values: np.ndarray) -> str:
        return " ".join(self._tags.names[tag] for tag in values)
