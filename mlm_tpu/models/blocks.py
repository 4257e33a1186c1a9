"""Transformer blocks. Their attributes' names are the names of the weights in a checkpoint."""

from dataclasses import dataclass, replace

import jax
from flax import nnx

from mlm_tpu.models.attention import Attention, AttentionMask
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.layers import FeedForward, LayerFactory
from mlm_tpu.models.positions import Rotary
from mlm_tpu.models.spec import ModelSpec


@dataclass(frozen=True)
class BlockInputs:
    """What every block of a stack gets, besides the hidden states."""

    mask: AttentionMask
    positions: jax.Array | None = None  # [rows, length], for rotary positions
    encoded: jax.Array | None = None  # [rows, input length, width], for cross-attention
    cross_mask: AttentionMask | None = None


class PostNormBlock(nnx.Module):
    """A norm after each residual sum, as in BERT."""

    def __init__(self, factory: LayerFactory, layer: int) -> None:
        self.spec = factory.spec
        self.layer = layer
        self.attention = Attention(factory)
        self.attention_norm = factory.norm()
        self.ffn = FeedForward(factory)
        self.ffn_norm = factory.norm()

    def __call__(self, x: jax.Array, inputs: BlockInputs, dropout: Dropout) -> jax.Array:
        """[rows, length, width] -> the same."""
        mask, rotary = mask_and_rotary(self.spec, self.layer, inputs)
        x = self.attention_norm(x + self.attention(x, x, mask, dropout, rotary))
        return self.ffn_norm(x + self.ffn(x, dropout))


class PreNormBlock(nnx.Module):
    """A norm before each branch. In a decoder it has cross-attention too."""

    def __init__(self, factory: LayerFactory, layer: int, *, cross_attention: bool = False) -> None:
        self.spec = factory.spec
        self.layer = layer
        self.attention = Attention(factory)
        self.attention_norm = None if input_is_normed(factory.spec, layer) else factory.norm()
        self.cross_attention = Attention(factory) if cross_attention else None
        self.cross_attention_norm = factory.norm() if cross_attention else None
        self.ffn = FeedForward(factory)
        self.ffn_norm = factory.norm()

    def __call__(self, x: jax.Array, inputs: BlockInputs, dropout: Dropout) -> jax.Array:
        """[rows, length, width] -> the same."""
        normed = self.attention_norm(x) if self.attention_norm else x
        mask, rotary = mask_and_rotary(self.spec, self.layer, inputs)
        x += self.attention(normed, normed, mask, dropout, rotary)
        if self.cross_attention and self.cross_attention_norm:
            assert inputs.encoded is not None
            assert inputs.cross_mask is not None
            x += self.cross_attention(self.cross_attention_norm(x), inputs.encoded, inputs.cross_mask, dropout)
        return x + self.ffn(self.ffn_norm(x), dropout)


def input_is_normed(spec: ModelSpec, layer: int) -> bool:
    """Whether this is a first pre-norm layer after an embedding norm. It needs no norm before its attention."""
    return layer == 0 and spec.traits.norm_placement == "pre" and spec.traits.embedding_norm


def mask_and_rotary(spec: ModelSpec, layer: int, inputs: BlockInputs) -> tuple[AttentionMask, Rotary | None]:
    """What differs between a local and a global layer's self-attention."""
    mask = replace(inputs.mask, window=spec.local_attention // 2) if spec.is_local(layer) else inputs.mask
    if spec.traits.positions != "rotary":
        return mask, None
    assert inputs.positions is not None
    return mask, Rotary.at(inputs.positions, spec.rope_frequencies(layer))
