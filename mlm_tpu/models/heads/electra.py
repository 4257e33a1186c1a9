"""Replaced token detection (ELECTRA, Clark et al. 2020).

A small generator fills the masks with samples, and the backbone, as the discriminator, says which tokens were replaced.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from mlm_tpu.models import prng
from mlm_tpu.models.attention import AttentionMask
from mlm_tpu.models.blocks import BlockInputs
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.encoder import Encoder
from mlm_tpu.models.heads.cross_entropy import (
    VocabProjection,
    count_chunks,
    cross_entropy,
    cross_entropy_and_argmax,
    sample_tokens,
)
from mlm_tpu.models.heads.language_model import MaskedLMHead, count_targets
from mlm_tpu.models.layers import ACTIVATIONS, FIXED_STD, LayerFactory
from mlm_tpu.models.objective import Batch, LossTerm, Metric, Model, Scores, Sums, count_tokens, is_token
from mlm_tpu.models.stack import encoder_stack
from mlm_tpu.tasks.task import IGNORED


class ElectraGenerator(MaskedLMHead):
    """A masked LM with layers of its own. Of the backbone it uses the embeddings, with their norm."""

    def __init__(self, factory: LayerFactory) -> None:
        super().__init__(factory)
        self.embedding_projection = factory.embedding_projection()
        self.layers = encoder_stack(factory)

    def _encode(self, backbone: Encoder, batch: Batch, dropout: Dropout) -> jax.Array:
        x = backbone.embed(batch, dropout)
        if self.embedding_projection:
            x = self.embedding_projection(x)
        mask = AttentionMask(batch["segment_ids"], batch["segment_ids"])
        return self.layers(x, BlockInputs(mask), dropout)


class ElectraHead(nnx.Module):
    """The head of Transformers' `ElectraForPreTraining`, and the generator."""

    def __init__(self, factory: LayerFactory) -> None:
        spec = factory.spec
        assert spec.generator_model
        self.spec = spec
        self.discriminator_head = factory.linear(spec.width, spec.width)
        self.discriminator_logit = nnx.Linear(
            spec.width, 1, kernel_init=nnx.initializers.normal(FIXED_STD), dtype=jnp.float32, rngs=factory.rngs
        )
        self.generator = ElectraGenerator(replace(factory, spec=spec.generator_model))

    def __call__(self, backbone: Encoder, batch: Batch, dropout: Dropout) -> jax.Array:
        """The float32 logit that each token was replaced, [rows, length]."""
        hidden = backbone.encode(batch, dropout)
        states = ACTIVATIONS[self.spec.activation](self.discriminator_head(hidden))
        return self.discriminator_logit(states)[..., 0]


@dataclass(frozen=True)
class ReplacedTokenDetection:
    discriminator_weight: float
    special_ids: tuple[int, ...]

    metrics = (
        Metric("loss", higher_is_better=False),
        Metric("generator_loss", higher_is_better=False),
        Metric("discriminator_loss", higher_is_better=False),
        Metric("generator_accuracy", higher_is_better=True),
        Metric("discriminator_accuracy", higher_is_better=True),
    )

    @property
    def loss_terms(self) -> tuple[LossTerm, ...]:
        return (
            LossTerm("generator_loss", count_targets),
            LossTerm("discriminator_loss", count_tokens, self.discriminator_weight),
        )

    def make_head(self, factory: LayerFactory) -> ElectraHead:
        return ElectraHead(factory)

    def loss_sums(self, model: Model, batch: Batch, dropout: Dropout, row_shards: int) -> Sums:
        chunks = count_chunks(batch["labels"], row_shards)
        states, projection = model.head.generator(model.backbone, batch, dropout)
        input_ids, is_replaced = self.corrupt(batch, states, projection, dropout.step_key, chunks)
        logits = model({**batch, "input_ids": input_ids}, dropout)
        return {
            "generator_loss": cross_entropy(states, projection, batch["labels"], chunks),
            "discriminator_loss": _summed_detection_loss(logits, is_replaced, batch),
        }

    def evaluate(self, model: Model, batch: Batch, row_shards: int) -> tuple[Sums, jax.Array]:
        """The predictions are the generator's likeliest tokens."""
        labels = batch["labels"]
        chunks = count_chunks(labels, row_shards)
        states, projection = model.head.generator(model.backbone, batch, Dropout())
        generator_loss, predictions = cross_entropy_and_argmax(states, projection, labels, chunks)
        input_ids, is_replaced = self.corrupt(batch, states, projection, None, chunks)
        logits = model({**batch, "input_ids": input_ids}, Dropout())
        is_flagged = is_token(batch) & (logits > 0)
        sums = {
            "generator_loss": generator_loss,
            "discriminator_loss": _summed_detection_loss(logits, is_replaced, batch),
            "targets": count_targets(batch),
            "correct": (predictions == labels).sum(),
            "tokens": count_tokens(batch),
            "replaced": is_replaced.sum(),
            "flagged": is_flagged.sum(),
            "detected": (is_flagged & is_replaced).sum(),
        }
        return sums, predictions

    def scores(self, totals: Mapping[str, float]) -> Scores:
        targets = int(totals["targets"])
        if not targets:
            return {**dict.fromkeys(metric.name for metric in self.metrics), "targets": 0}
        tokens = totals["tokens"]
        replaced = totals["replaced"]
        flagged = totals["flagged"]
        detected = totals["detected"]
        mistakes = (replaced - detected) + (flagged - detected)
        generator_loss = totals["generator_loss"] / targets
        discriminator_loss = totals["discriminator_loss"] / tokens
        return {
            "loss": generator_loss + self.discriminator_weight * discriminator_loss,
            "generator_loss": generator_loss,
            "discriminator_loss": discriminator_loss,
            "generator_accuracy": totals["correct"] / targets,
            "discriminator_accuracy": 1 - mistakes / tokens,
            "discriminator_precision": detected / flagged if flagged else None,
            "discriminator_recall": detected / replaced if replaced else None,
            "replaced_share": replaced / tokens,
            "targets": targets,
        }

    def corrupt(
        self, batch: Batch, states: jax.Array, projection: VocabProjection, step_key: jax.Array | None, chunks: int
    ) -> tuple[jax.Array, jax.Array]:
        """The input ids with the generator's samples at the targets, and which differ from the original tokens.

        Both are [rows, length]. Without a key, as in evaluation, the noise is the same each time.
        """
        labels = batch["labels"]
        samples = sample_tokens(states, projection, _target_seeds(batch, step_key), self.special_ids, chunks)

        # A comparison, not a scatter: [rows, targets, length].
        is_at = batch["target_positions"][:, :, None] == jnp.arange(batch["input_ids"].shape[1])
        is_at &= (labels != IGNORED)[:, :, None]
        placed_samples = jnp.where(is_at, samples[:, :, None], 0).max(axis=1)
        is_replaced = (is_at & (samples != labels)[:, :, None]).any(axis=1)
        return jnp.where(is_at.any(axis=1), placed_samples, batch["input_ids"]), is_replaced


def _target_seeds(batch: Batch, step_key: jax.Array | None) -> jax.Array:
    """[rows, targets]: a hash of the step, the masked example and the target's place in it.

    So no sample depends on the packing, the microbatches or the devices.
    """
    target_segment_ids = jnp.take_along_axis(batch["segment_ids"], batch["target_positions"], axis=1)
    in_example = target_segment_ids[:, :, None] == batch["segment_ids"][:, None, :]
    token_hashes = prng.hashed(batch["input_ids"], batch["positions"])
    example_hashes = jnp.where(in_example, token_hashes[:, None, :], 0).sum(axis=-1)
    seeds = prng.hashed(example_hashes, jnp.take_along_axis(batch["positions"], batch["target_positions"], axis=1))
    return seeds if step_key is None else prng.hashed(seeds, jax.random.bits(step_key, (1, 1)))


def _summed_detection_loss(logits: jax.Array, is_replaced: jax.Array, batch: Batch) -> jax.Array:
    losses = optax.sigmoid_binary_cross_entropy(logits, is_replaced)
    return jnp.where(is_token(batch), losses, 0).sum()
