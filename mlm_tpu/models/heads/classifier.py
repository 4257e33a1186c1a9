"""The heads that give an example or a word a class or a number, and their losses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.encoder import Encoder
from mlm_tpu.models.layers import ACTIVATIONS, FIXED_STD, LayerFactory
from mlm_tpu.models.objective import Batch, LossTerm, Metric, Model, Scores, Sums
from mlm_tpu.models.spec import HeadSpec


class ClassifierHead(nnx.Module):
    """The head of Transformers' `*ForSequenceClassification`, or for tagging of `*ForTokenClassification`."""

    def __init__(self, factory: LayerFactory) -> None:
        spec = factory.spec
        assert isinstance(spec.head, HeadSpec)
        has_transform = spec.traits.classifier == "lm_transform"
        is_per_example = spec.head.task != "tagging"
        std = spec.width**-0.5 if spec.traits.init == "depth_scaled" else FIXED_STD

        self.spec = spec
        self.takes_mean = is_per_example and spec.pooling == "mean"
        self.pooler = factory.linear(spec.width, spec.width) if is_per_example and not has_transform else None
        self.head = factory.output_linear(spec.width) if has_transform else None  # named as in the masked LM head
        self.head_norm = factory.norm() if has_transform else None
        # It has a bias in every architecture. It is small, and bfloat16 would round a regression to two digits.
        self.classifier = nnx.Linear(
            spec.width,
            len(spec.head.labels),
            kernel_init=nnx.initializers.normal(std),
            dtype=jnp.float32,
            rngs=factory.rngs,
        )

    def __call__(self, backbone: Encoder, batch: Batch, dropout: Dropout) -> jax.Array:
        """float32 logits, [rows, targets, labels]."""
        hidden = backbone.encode(batch, dropout)
        if self.takes_mean:
            states = _example_means(hidden, batch["segment_ids"], batch["target_segment_ids"])
        else:
            states = jnp.take_along_axis(hidden, batch["target_positions"][:, :, None], axis=1)

        if self.pooler:
            if self.spec.traits.classifier == "dropout_and_pooler":
                states = dropout(states)
            activate = jnp.tanh if self.spec.traits.pooler_activation == "tanh" else ACTIVATIONS["gelu"]
            states = activate(self.pooler(states))
        if self.head and self.head_norm:
            states = self.head_norm(ACTIVATIONS[self.spec.activation](self.head(states)))
        return self.classifier(dropout(states))


def _example_means(hidden: jax.Array, segment_ids: jax.Array, target_segment_ids: jax.Array) -> jax.Array:
    """[rows, length, width] -> [rows, targets, width]: the mean over the tokens of each target's example."""
    is_member = target_segment_ids[:, :, None] == segment_ids[:, None, :]
    sums = jnp.einsum("rtl,rlw->rtw", is_member.astype(hidden.dtype), hidden, preferred_element_type=jnp.float32)
    return sums / jnp.maximum(is_member.sum(axis=-1, keepdims=True), 1)


def _is_target(batch: Batch) -> jax.Array:
    return batch["target_segment_ids"] > 0


def _count_targets(batch: Batch) -> jax.Array:
    return _is_target(batch).sum()


@dataclass(frozen=True)
class LabelPrediction:
    """A loss for each target of a `ClassifierHead`. Other scores come from the predictions, outside the device."""

    losses: Callable[[jax.Array, jax.Array], jax.Array]  # logits, labels -> [rows, targets]
    predict: Callable[[jax.Array], jax.Array]  # from logits

    loss_terms = (LossTerm("task_loss", _count_targets),)
    metrics = (Metric("loss", higher_is_better=False),)

    def make_head(self, factory: LayerFactory) -> ClassifierHead:
        return ClassifierHead(factory)

    def loss_sums(self, model: Model, batch: Batch, dropout: Dropout, row_shards: int) -> Sums:
        return {"task_loss": self._summed_loss(model(batch, dropout), batch)}

    def evaluate(self, model: Model, batch: Batch, row_shards: int) -> tuple[Sums, jax.Array]:
        logits = model(batch, Dropout())
        return {"loss": self._summed_loss(logits, batch), "targets": _count_targets(batch)}, self.predict(logits)

    def scores(self, totals: Mapping[str, float]) -> Scores:
        targets = int(totals["targets"])
        return {"loss": totals["loss"] / targets if targets else None, "targets": targets}

    def _summed_loss(self, logits: jax.Array, batch: Batch) -> jax.Array:
        return jnp.where(_is_target(batch), self.losses(logits, batch["labels"]), 0).sum()


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    # One-hot, since the label of padding may be out of range.
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))


def _binary_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean(axis=-1)


def _squared_error(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.squared_error(logits[..., 0], labels)


SINGLE_LABEL = LabelPrediction(_cross_entropy, predict=lambda logits: logits.argmax(axis=-1))
MULTI_LABEL = LabelPrediction(_binary_cross_entropy, predict=jax.nn.sigmoid)
REGRESSION = LabelPrediction(_squared_error, predict=lambda logits: logits[..., 0])
