"""Minimal pairs, such as BLiMP's: the share whose good sentence has the higher pseudo-log-likelihood."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mlm_tpu.config.evaluations import Evaluation
from mlm_tpu.evaluation.examples import read_examples, require_tokens, sample
from mlm_tpu.evaluation.model import EvaluatedModel
from mlm_tpu.inference.masked_lm import require_masked_lm
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class MinimalPairs:
    good: list[str]
    bad: list[str]

    @classmethod
    def load(cls, settings: Evaluation, spec: ModelSpec, tokenizer: Tokenizer) -> Self:
        remedy = "Remove the entry, or use a kind that needs only embeddings: similarity or linear_probe."
        require_masked_lm(spec, tokenizer, "Scoring minimal pairs", remedy)
        examples = sample(read_examples(settings), settings.max_records)
        require_tokens(examples, tokenizer)
        return cls([example.text for example in examples], [example.pair for example in examples])

    def score(self, model: EvaluatedModel) -> float | None:
        """A tie counts as wrong."""
        likelihoods = model.pseudo_log_likelihoods(self.good + self.bad)
        if np.isnan(likelihoods).any():
            return None
        good, bad = np.split(likelihoods, 2)
        return float(np.mean(good > bad))
