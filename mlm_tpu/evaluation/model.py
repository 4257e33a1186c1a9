"""The model that an evaluation scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mlm_tpu.inference.model import LoadedModel
from mlm_tpu.inference.runner import Runner
from mlm_tpu.models.network import Weights
from mlm_tpu.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class EvaluatedModel:
    """A text that is longer than the model takes is split, so all its tokens count and it never stops a run."""

    runner: Runner
    weights: Weights
    tokenizer: Tokenizer

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """[texts, width], mean-pooled."""
        return self._once_for_each(LoadedModel.embed, texts)

    def pseudo_log_likelihoods(self, texts: Sequence[str]) -> np.ndarray:
        """[texts]."""
        return self._once_for_each(LoadedModel.score, texts)

    def _once_for_each(self, method: Callable[..., np.ndarray], texts: Sequence[str]) -> np.ndarray:
        """A repeated text runs once. That saves time, and rounding cannot break a tie between its copies."""
        indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        model = LoadedModel(self.runner, self.weights, self.tokenizer)
        results = method(model, list(indices), overlong="split")
        return results[[indices[text] for text in texts]].astype(np.float64)
