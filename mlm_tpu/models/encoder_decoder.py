"""T5, in both its forms: 1.0 (tied head, ReLU) and 1.1 (its own head, gated GELU)."""

from collections.abc import Mapping

import jax
from flax import nnx

from mlm_tpu.models.attention import Attention, RelativeBias, Scope
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.layers import FeedForward, Parts, Projection
from mlm_tpu.models.stack import Layout, Stack


class Layer(nnx.Module):
    def __init__(self, parts: Parts, *, decodes: bool) -> None:
        self.attention, self.attention_norm = Attention(parts), parts.norm()
        self.cross_attention = Attention(parts) if decodes else None
        self.cross_attention_norm = parts.norm() if decodes else None
        self.ffn, self.ffn_norm = FeedForward(parts), parts.norm()

    def __call__(self, x: jax.Array, dropout: Dropout, own: Scope, source: tuple[jax.Array, Scope] | None) -> jax.Array:
        normed = self.attention_norm(x)
        x += dropout(self.attention(normed, normed, own, dropout))
        if source and self.cross_attention and self.cross_attention_norm:
            x += dropout(self.cross_attention(self.cross_attention_norm(x), *source, dropout))
        return x + dropout(self.ffn(self.ffn_norm(x), dropout))


class Tower(nnx.Module):
    """The encoder or the decoder. Its layers share one position bias, which therefore lives outside the stack."""

    def __init__(self, parts: Parts, layers: int, *, decodes: bool) -> None:
        self.decodes, self.dtype = decodes, parts.dtype
        self.relative = RelativeBias(parts, causal=decodes)
        self.layers = Stack(parts, Layout(layers), lambda parts, _: Layer(parts, decodes=decodes))
        self.final_norm = parts.norm()

    def __call__(
        self, x: jax.Array, segments: jax.Array, dropout: Dropout, source: tuple[jax.Array, Scope] | None = None
    ) -> jax.Array:
        # Distances within a segment are the same wherever it lies, so packed rows need no positions.
        own = Scope(segments, segments, causal=self.decodes, bias=self.relative(x.shape[1]))
        return dropout(self.final_norm(self.layers(dropout(x.astype(self.dtype)), dropout, own, source)))


class T5(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        self.spec = spec = parts.spec
        self.tokens = parts.vocabulary(std=1.0)
        self.encoder = Tower(parts, spec.layers, decodes=False)
        self.decoder = Tower(parts, spec.decoder_layers, decodes=True)
        self.output = None if spec.tied else parts.vocabulary(std=spec.width**-0.5)

    def encode(self, batch: Mapping[str, jax.Array], dropout: Dropout) -> jax.Array:
        """[rows, length, width]."""
        return self.encoder(self.tokens(batch["input_ids"]), batch["segment_ids"], dropout)

    def __call__(self, batch: Mapping[str, jax.Array], dropout: Dropout) -> tuple[jax.Array, Projection]:
        """The decoder's states, [rows, targets, width], and what turns them into logits."""
        segments = batch["decoder_segment_ids"]
        source = self.encode(batch, dropout), Scope(segments, batch["segment_ids"])
        x = self.decoder(self.tokens(batch["decoder_input_ids"]), segments, dropout, source)
        if self.output is None:
            return x * self.spec.width**-0.5, Projection(self.tokens.embedding[...], None, self.spec.vocab_size)
        return x, Projection(self.output.embedding[...], None, self.spec.vocab_size)
