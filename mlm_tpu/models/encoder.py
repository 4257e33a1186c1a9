"""One masked-LM encoder for BERT, RoBERTa, ModernBERT, Megatron-BERT and ESM-2."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from mlm_tpu.models.attention import Attention, Rotary, Scope
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.layers import ACTIVATIONS, FeedForward, Parts, Projection
from mlm_tpu.models.spec import ROTARY, ModelSpec
from mlm_tpu.models.stack import Layout, Stack


class ClassicLayer(nnx.Module):
    """BERT's block: a norm after each residual sum."""

    def __init__(self, parts: Parts, number: int) -> None:
        self.attention, self.attention_norm = Attention(parts), parts.norm()
        self.ffn, self.ffn_norm = FeedForward(parts), parts.norm()

    def __call__(self, x: jax.Array, dropout: Dropout, segments: jax.Array, positions: jax.Array) -> jax.Array:
        x = self.attention_norm(x + dropout(self.attention(x, x, Scope(segments, segments), dropout)))
        return self.ffn_norm(x + dropout(self.ffn(x)))


class PreNormLayer(nnx.Module):
    """The block of Megatron-BERT and, with rotary positions, of ESM-2: a norm before each branch."""

    def __init__(self, parts: Parts, number: int) -> None:
        self.frequencies = parts.spec.frequencies(number)
        self.attention, self.attention_norm = Attention(parts), parts.norm()
        self.ffn, self.ffn_norm = FeedForward(parts), parts.norm()

    def __call__(self, x: jax.Array, dropout: Dropout, segments: jax.Array, positions: jax.Array) -> jax.Array:
        normed, rotary = self.attention_norm(x), Rotary.at(positions, self.frequencies) if self.frequencies else None
        x += dropout(self.attention(normed, normed, Scope(segments, segments), dropout, rotary))
        return x + dropout(self.ffn(self.ffn_norm(x)))


class ModernLayer(nnx.Module):
    """ModernBERT's block: a norm before each branch, rotary positions, and mostly local attention."""

    def __init__(self, parts: Parts, number: int) -> None:
        self.reach = parts.spec.local_attention // 2 if parts.spec.is_local(number) else None
        self.frequencies = parts.spec.frequencies(number)
        self.attention = Attention(parts)
        self.attention_norm = parts.norm() if number else None  # The embeddings have just been normed.
        self.ffn, self.ffn_norm = FeedForward(parts), parts.norm()

    def __call__(self, x: jax.Array, dropout: Dropout, segments: jax.Array, positions: jax.Array) -> jax.Array:
        normed = x if self.attention_norm is None else self.attention_norm(x)
        scope, rotary = Scope(segments, segments, self.reach), Rotary.at(positions, self.frequencies)
        x += dropout(self.attention(normed, normed, scope, dropout, rotary))
        return x + self.ffn(self.ffn_norm(x), dropout)


_BLOCKS = {"bert": ClassicLayer, "roberta": ClassicLayer, "modernbert": ModernLayer}
_BLOCKS |= {"megatron-bert": PreNormLayer, "esm": PreNormLayer}
_ESM_MASKED_SHARE = 0.15 * 0.8  # fixed in the model, whatever the objective


def _token_dropout(x: jax.Array, is_masked: jax.Array, segments: jax.Array) -> jax.Array:
    """ESM zeroes the masked tokens, and scales a record's others as dropout would, by that record's own share."""
    together = segments[:, :, None] == segments[:, None, :]
    kept = jnp.maximum((together & ~is_masked[:, None, :]).sum(axis=-1), 1) / together.sum(axis=-1)
    return x * jnp.where(is_masked, 0, (1 - _ESM_MASKED_SHARE) / kept)[..., None]


def layout(spec: ModelSpec) -> Layout:
    return Layout(spec.layers, 1, spec.global_every) if spec.arch == "modernbert" else Layout(spec.layers)


class Encoder(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        self.spec = spec = parts.spec
        self.dtype, block = parts.dtype, _BLOCKS[spec.arch]
        self.tokens = parts.vocabulary()
        self.positions = None if spec.arch in ROTARY else parts.table(spec.first_position + spec.max_length)
        self.token_types = parts.table(spec.token_types) if spec.token_types else None
        self.embedding_norm = None if block is PreNormLayer else parts.norm()
        self.layers = Stack(parts, layout(spec), block)
        self.final_norm = None if block is ClassicLayer else parts.norm()
        self.head = parts.linear(spec.width, spec.width, gain=parts.output_gain)
        self.head_norm = parts.norm()
        self.output = None if spec.tied else parts.vocabulary()
        self.output_bias = nnx.Param(jnp.zeros(spec.vocab_rows))

    def encode(self, batch: Mapping[str, jax.Array], dropout: Dropout) -> jax.Array:
        """[rows, length, width]."""
        x = self.tokens(batch["input_ids"])
        if self.spec.dropped_id is not None:
            x = _token_dropout(x, batch["input_ids"] == self.spec.dropped_id, batch["segment_ids"])
        if self.positions is not None:
            x += self.positions(batch["positions"] + self.spec.first_position)
        if self.token_types is not None:
            x += self.token_types.embedding[0]
        x = x.astype(self.dtype) if self.embedding_norm is None else self.embedding_norm(x)
        x = self.layers(x if self.spec.arch == "esm" else dropout(x), dropout, batch["segment_ids"], batch["positions"])
        return x if self.final_norm is None else self.final_norm(x)

    def __call__(self, batch: Mapping[str, jax.Array], dropout: Dropout) -> tuple[jax.Array, Projection]:
        """The states at the targets alone, [rows, targets, width], and what turns them into logits."""
        x = jnp.take_along_axis(self.encode(batch, dropout), batch["target_positions"][:, :, None], axis=1)
        x = self.head_norm(ACTIVATIONS["gelu" if self.spec.arch == "roberta" else self.spec.activation](self.head(x)))
        table = self.tokens if self.output is None else self.output
        return x, Projection(table.embedding[...], self.output_bias[...], self.spec.vocab_size)
