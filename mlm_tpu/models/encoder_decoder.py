"""The encoder-decoder backbone, of T5 1.0 and 1.1."""

import jax
from flax import nnx

from mlm_tpu.models.attention import AttentionMask
from mlm_tpu.models.blocks import BlockInputs
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.layers import LayerFactory
from mlm_tpu.models.objective import Batch
from mlm_tpu.models.positions import RelativeBias
from mlm_tpu.models.stack import decoder_stack, encoder_stack


class EncoderDecoder(nnx.Module):
    def __init__(self, factory: LayerFactory) -> None:
        self.tokens = factory.token_embedding()
        self.encoder = _RelativeStack(factory, is_decoder=False)
        self.decoder = _RelativeStack(factory, is_decoder=True)

    def encode(self, batch: Batch, dropout: Dropout, layer: int | None = None) -> jax.Array:
        """The encoder's states after `layer` layers, [rows, length, width], from `input_ids` and `segment_ids`.

        Only the last, the default, has the final norm.
        """
        return self.encoder(self.tokens(batch["input_ids"]), batch["segment_ids"], dropout, depth=layer)

    def decode(self, batch: Batch, encoded: jax.Array, dropout: Dropout) -> jax.Array:
        """The decoder's last hidden states, [rows, targets, width], from `decoder_input_ids` and their segments."""
        segment_ids = batch["decoder_segment_ids"]
        cross_mask = AttentionMask(segment_ids, batch["segment_ids"])
        return self.decoder(self.tokens(batch["decoder_input_ids"]), segment_ids, dropout, encoded, cross_mask)


class _RelativeStack(nnx.Module):
    """The encoder or the decoder. Its blocks share one position bias, which therefore lives outside the stack."""

    def __init__(self, factory: LayerFactory, *, is_decoder: bool) -> None:
        self.is_decoder = is_decoder
        self.dtype = factory.compute.dtype
        self.relative = RelativeBias(factory, causal=is_decoder)
        self.layers = decoder_stack(factory) if is_decoder else encoder_stack(factory)
        self.final_norm = factory.norm()

    def __call__(
        self,
        x: jax.Array,
        segment_ids: jax.Array,
        dropout: Dropout,
        encoded: jax.Array | None = None,
        cross_mask: AttentionMask | None = None,
        depth: int | None = None,
    ) -> jax.Array:
        # Distances within a segment are the same wherever it lies, so packed rows need no positions.
        mask = AttentionMask(segment_ids, segment_ids, causal=self.is_decoder, bias=self.relative(x.shape[1]))
        x = dropout(x.astype(self.dtype))
        x = self.layers(x, BlockInputs(mask, encoded=encoded, cross_mask=cross_mask), dropout, depth)
        is_last = depth in (None, self.layers.layout.layers)
        return dropout(self.final_norm(x)) if is_last else x
