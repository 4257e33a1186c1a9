"""`objective.extra_loss`: a loss term of the user's, beside those of any objective."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.layers import LayerFactory
from mlm_tpu.models.objective import Batch, LossTerm, Metric, Model, Objective, Scores, Sums, count_tokens, is_token
from mlm_tpu.readers.model_code import ModelCode

_TERM_NAME = "extra_loss"


class _RecordingBackbone:
    """Keeps the hidden states that the head asks for, so that the extra loss needs no second forward pass."""

    def __init__(self, backbone: Any) -> None:
        self._backbone = backbone

    def encode(self, batch: Batch, dropout: Dropout) -> jax.Array:
        self.hidden = self._backbone.encode(batch, dropout)
        return self.hidden

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backbone, name)


@dataclass(frozen=True)
class WithExtraLoss:
    """Only training has the term. Validation stays the task's own, so that it compares with a run without it."""

    objective: Objective
    code: ModelCode
    weight: float

    @property
    def loss_terms(self) -> tuple[LossTerm, ...]:
        return (*self.objective.loss_terms, LossTerm(_TERM_NAME, count_tokens, self.weight))

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return self.objective.metrics

    def make_head(self, factory: LayerFactory) -> nnx.Module:
        return self.objective.make_head(factory)

    def loss_sums(self, model: Model, batch: Batch, dropout: Dropout, row_shards: int) -> Sums:
        backbone = _RecordingBackbone(model.backbone)
        sums = self.objective.loss_sums(Model(backbone, model.head), batch, dropout, row_shards)
        return sums | {_TERM_NAME: self.extra_sum(backbone.hidden, batch)}

    def evaluate(self, model: Model, batch: Batch, row_shards: int) -> tuple[Sums, jax.Array]:
        return self.objective.evaluate(model, batch, row_shards)

    def scores(self, totals: Mapping[str, float]) -> Scores:
        return self.objective.scores(totals)

    def extra_sum(self, hidden: jax.Array, batch: Batch) -> jax.Array:
        """The sum of the user's values over the real tokens, from the encoder's last states [rows, length, width]."""
        loss = self.code.load()
        with self.code.explaining_errors(f"It is called as loss(hidden, batch), and the batch has {', '.join(batch)}."):
            values = loss(hidden.astype(jnp.float32), dict(batch))
        if getattr(values, "shape", None) != hidden.shape[:2]:
            found = getattr(values, "shape", type(values).__name__)
            raise self.code.error(
                f"returned {found} for hidden states of shape {hidden.shape}.\n"
                "Return one value for each token, [rows, length]. They are averaged over the real tokens."
            )
        return jnp.where(is_token(batch), values, 0).sum(dtype=jnp.float32)
