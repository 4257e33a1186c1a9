"""The encoder-only backbone, of BERT, ELECTRA, RoBERTa, ModernBERT, Megatron-BERT and ESM-2."""

import jax
import jax.numpy as jnp
from flax import nnx

from mlm_tpu.models.attention import AttentionMask
from mlm_tpu.models.blocks import BlockInputs
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.layers import LayerFactory
from mlm_tpu.models.objective import Batch
from mlm_tpu.models.stack import encoder_stack

_TOKEN_DROPOUT_RATE = 0.15 * 0.8  # fixed in ESM-2, whatever the mask rate


class Encoder(nnx.Module):
    def __init__(self, factory: LayerFactory) -> None:
        spec = factory.spec
        traits = spec.traits
        is_pre_norm = traits.norm_placement == "pre"
        position_rows = spec.first_position + spec.max_length

        self.spec = spec
        self.dtype = factory.compute.dtype
        self.tokens = factory.token_embedding()
        self.positions = factory.embedding(position_rows) if traits.positions == "learned" else None
        self.token_types = factory.embedding(spec.token_types) if spec.token_types else None
        self.embedding_norm = factory.norm(spec.embedding_width) if traits.embedding_norm else None
        self.embedding_projection = factory.embedding_projection()
        self.layers = encoder_stack(factory)
        self.final_norm = factory.norm() if is_pre_norm else None

    def encode(self, batch: Batch, dropout: Dropout, layer: int | None = None) -> jax.Array:
        """The states after `layer` layers, [rows, length, width]. Only the last, the default, has the final norm.

        The batch has `input_ids`, `segment_ids` and `positions`. Without `token_type_ids`, every token has type 0.
        """
        x = self.embed(batch, dropout)
        if self.embedding_projection:
            x = self.embedding_projection(x)
        mask = AttentionMask(batch["segment_ids"], batch["segment_ids"])
        x = self.layers(x, BlockInputs(mask, batch["positions"]), dropout, layer)
        is_last = layer in (None, self.spec.layers)
        return self.final_norm(x) if self.final_norm and is_last else x

    def embed(self, batch: Batch, dropout: Dropout) -> jax.Array:
        """[rows, length, embedding_width]."""
        x = self.tokens(batch["input_ids"])
        if self.spec.token_dropout_id is not None:
            x = _token_dropout(x, batch["input_ids"] == self.spec.token_dropout_id, batch["segment_ids"])
        if self.positions:
            x += self.positions(batch["positions"] + self.spec.first_position)
        if self.token_types:
            has_types = "token_type_ids" in batch and self.spec.token_types > 1
            x += self.token_types(batch["token_type_ids"]) if has_types else self.token_types.embedding[0]
        x = self.embedding_norm(x) if self.embedding_norm else x.astype(self.dtype)
        return dropout(x) if self.spec.traits.embedding_dropout else x


def _token_dropout(x: jax.Array, is_masked: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """Zero the masked tokens' embeddings, and scale an example's others as dropout would, by its own share of masks."""
    same_example = segment_ids[:, :, None] == segment_ids[:, None, :]
    unmasked_count = jnp.maximum((same_example & ~is_masked[:, None, :]).sum(axis=-1), 1)
    unmasked_share = unmasked_count / same_example.sum(axis=-1)
    scale = jnp.where(is_masked, 0, (1 - _TOKEN_DROPOUT_RATE) / unmasked_share)
    return x * scale[..., None]
