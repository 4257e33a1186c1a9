"""The heads that predict tokens: at the masked positions of an encoder, or at every position of a decoder."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.encoder import Encoder
from mlm_tpu.models.encoder_decoder import EncoderDecoder
from mlm_tpu.models.heads.cross_entropy import VocabProjection, count_chunks, cross_entropy, cross_entropy_and_argmax
from mlm_tpu.models.layers import ACTIVATIONS, LayerFactory
from mlm_tpu.models.objective import Batch, LossTerm, Metric, Model, Scores, Sums
from mlm_tpu.tasks.task import IGNORED

_MAX_LOG_PERPLEXITY = 700  # A larger one would overflow.


class MaskedLMHead(nnx.Module):
    def __init__(self, factory: LayerFactory) -> None:
        spec = factory.spec
        self.spec = spec
        # The dense layer, under the name that checkpoints have.
        self.head = factory.output_linear(spec.width, spec.embedding_width)
        self.head_norm = factory.norm(spec.embedding_width)
        self.output = None if spec.tied else factory.output_embedding()
        self.output_bias = nnx.Param(jnp.zeros(spec.vocab_rows))

    def __call__(self, backbone: Encoder, batch: Batch, dropout: Dropout) -> tuple[jax.Array, VocabProjection]:
        """The states at the targets alone, [rows, targets, embedding_width], and what turns them into logits."""
        hidden = self._encode(backbone, batch, dropout)
        at_targets = jnp.take_along_axis(hidden, batch["target_positions"][:, :, None], axis=1)
        activate = ACTIVATIONS[self.spec.traits.head_activation or self.spec.activation]
        states = self.head_norm(activate(self.head(at_targets)))
        table = self.output or backbone.tokens
        return states, VocabProjection(table.embedding[...], self.output_bias[...], self.spec.vocab_size)

    def _encode(self, backbone: Encoder, batch: Batch, dropout: Dropout) -> jax.Array:
        return backbone.encode(batch, dropout)


class Seq2SeqLMHead(nnx.Module):
    def __init__(self, factory: LayerFactory) -> None:
        self.spec = factory.spec
        self.output = None if self.spec.tied else factory.output_embedding()

    def __call__(self, backbone: EncoderDecoder, batch: Batch, dropout: Dropout) -> tuple[jax.Array, VocabProjection]:
        """The decoder's states, [rows, targets, width], and what turns them into logits."""
        return self.with_projection(backbone, backbone.decode(batch, backbone.encode(batch, dropout), dropout))

    def with_projection(self, backbone: EncoderDecoder, states: jax.Array) -> tuple[jax.Array, VocabProjection]:
        """The decoder's states as the projection takes them, and the projection."""
        if self.spec.tied:
            states *= self.spec.width**-0.5  # The token embedding starts at unit scale.
        table = self.output or backbone.tokens
        return states, VocabProjection(table.embedding[...], None, self.spec.vocab_size)


def count_targets(batch: Batch) -> jax.Array:
    return (batch["labels"] != IGNORED).sum()


@dataclass(frozen=True)
class TokenPrediction:
    """Cross-entropy against `labels`, for either head."""

    make_head: Callable[[LayerFactory], nnx.Module]

    loss_terms = (LossTerm("task_loss", count_targets),)
    metrics: ClassVar[tuple[Metric, ...]] = (
        Metric("loss", higher_is_better=False),
        Metric("accuracy", higher_is_better=True),
    )

    def loss_sums(self, model: Model, batch: Batch, dropout: Dropout, row_shards: int) -> Sums:
        states, projection = model(batch, dropout)
        labels = batch["labels"]
        return {"task_loss": cross_entropy(states, projection, labels, count_chunks(labels, row_shards))}

    def evaluate(self, model: Model, batch: Batch, row_shards: int) -> tuple[Sums, jax.Array]:
        states, projection = model(batch, Dropout())
        labels = batch["labels"]
        loss, predictions = cross_entropy_and_argmax(states, projection, labels, count_chunks(labels, row_shards))
        return {"loss": loss, "correct": (predictions == labels).sum(), "targets": count_targets(batch)}, predictions

    def scores(self, totals: Mapping[str, float]) -> Scores:
        targets = int(totals["targets"])
        if not targets:
            return {"loss": None, "accuracy": None, "perplexity": None, "targets": 0}
        loss = totals["loss"] / targets
        return {
            "loss": loss,
            "accuracy": totals["correct"] / targets,
            "perplexity": math.exp(min(loss, _MAX_LOG_PERPLEXITY)),
            "targets": targets,
        }


class TextToText(TokenPrediction):
    """Its accuracy is named for tokens, since that of whole texts takes generation."""

    metrics = (Metric("loss", higher_is_better=False),)

    def scores(self, totals: Mapping[str, float]) -> Scores:
        scores = super().scores(totals)
        return {"loss": scores["loss"], "token_accuracy": scores["accuracy"], "targets": scores["targets"]}
