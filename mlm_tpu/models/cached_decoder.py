"""An encoder-decoder's decoder, run one position at a time with a key-value cache.

An input's beams are the queries of one row, so they share its cross-attention keys and values. They share one
self-attention cache too, in which each attends to its own ancestors: reordering beams copies no keys or values.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mlm_tpu.models.attention import AttentionMask
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.objective import Batch, Model
from mlm_tpu.models.stack import unstack

KeysAndValues = tuple[jax.Array, jax.Array]  # each [rows, heads, keys, head_dim]
# Each layer's keys and values: a list, or under `scan` one pair with the layers as a first axis.
# What beam `b` wrote at position `p` is key number `p * beams + b`.
Cache = Any


class _Step(NamedTuple):
    """What every block gets at one position."""

    first_key: jax.Array  # where in the cache the beams write
    mask: AttentionMask
    cross_mask: AttentionMask


class CachedDecoder:
    """Making one runs the encoder, and all else that is the same for every position."""

    def __init__(self, model: Model, batch: Batch) -> None:
        self._model = model
        self._decoder = model.backbone.decoder
        self._compute = self._decoder.layers.compute
        self._input_segment_ids = batch["segment_ids"]
        encoded = model.backbone.encode(batch, Dropout())

        def cross_keys_and_values(block: Any) -> KeysAndValues:
            return block.cross_attention.keys_and_values(encoded)

        group = self._decoder.layers.group
        if self._compute.scan:
            self._blocks = group[0]
            self._cross = jax.lax.map(cross_keys_and_values, self._blocks)
        else:
            self._blocks = [blocks[0] for blocks in unstack(group)]
            self._cross = [cross_keys_and_values(block) for block in self._blocks]

    def empty_cache(self, beams: int, max_length: int) -> Cache:
        def empty(cross: jax.Array) -> jax.Array:
            *leading, _, head_dim = cross.shape
            return jnp.zeros((*leading, max_length * beams, head_dim), cross.dtype)

        return jax.tree.map(empty, self._cross)

    def step(
        self, cache: Cache, tokens: jax.Array, position: jax.Array, ancestors: jax.Array
    ) -> tuple[jax.Array, Cache]:
        """The logits [rows, beams, vocab_rows] after the tokens [rows, beams] at `position`, and the cache with them.

        `ancestors` [rows, beams, max_length] says which beam held each of a beam's earlier positions.
        """
        beams = tokens.shape[1]
        cross_mask = AttentionMask(jnp.ones_like(tokens), self._input_segment_ids)
        step = _Step(position * beams, self._self_mask(position, ancestors), cross_mask)
        x = self._model.backbone.tokens(tokens).astype(self._compute.dtype)
        run_blocks = self._scan_blocks if self._compute.scan else self._unroll_blocks
        x, cache = run_blocks(self._compute.shard_activations(x), cache, step)
        return self._logits(self._decoder.final_norm(x)), cache

    def _self_mask(self, position: jax.Array, ancestors: jax.Array) -> AttentionMask:
        """A beam attends to itself and its ancestors. Segments cannot say that, so the bias does."""
        rows, beams, max_length = ancestors.shape
        beam_ids = jnp.arange(beams)
        positions = jnp.arange(max_length)
        writers = jnp.where(positions == position, beam_ids[:, None], ancestors)
        is_visible = (writers[..., None] == beam_ids) & (positions <= position)[:, None]
        relative = jnp.repeat(self._decoder.relative.at(position, max_length), beams, axis=1)
        bias = jnp.where(is_visible.reshape(rows, 1, beams, -1), relative[:, None], -jnp.inf)
        return AttentionMask(jnp.ones((1, beams), int), jnp.ones((1, max_length * beams), int), bias=bias)

    def _unroll_blocks(self, x: jax.Array, cache: Cache, step: _Step) -> tuple[jax.Array, Cache]:
        new_cache = []
        for block, past, cross in zip(self._blocks, cache, self._cross, strict=True):
            normed = block.attention_norm(x)
            own = _write(past, block.attention.keys_and_values(normed), (0, 0, step.first_key, 0))
            x = self._run_block(block, x, normed, own, cross, step)
            new_cache.append(own)
        return x, new_cache

    def _scan_blocks(self, x: jax.Array, cache: Cache, step: _Step) -> tuple[jax.Array, Cache]:
        """The cache is carried, and so updated in place. As an output of `scan` all of it would be written anew."""

        def run_layer(carry: tuple[jax.Array, Cache], layer: Any) -> tuple[tuple[jax.Array, Cache], None]:
            x, cache = carry
            index, block, cross = layer
            normed = block.attention_norm(x)
            key, value = block.attention.keys_and_values(normed)
            keys, values = _write(cache, (key[None], value[None]), (index, 0, 0, step.first_key, 0))
            x = self._run_block(block, x, normed, (keys[index], values[index]), cross, step)
            return (x, (keys, values)), None

        indices = jnp.arange(self._decoder.layers.layout.layers)
        (x, cache), _ = jax.lax.scan(run_layer, (x, cache), (indices, self._blocks, self._cross))
        return x, cache

    def _run_block(
        self, block: Any, x: jax.Array, normed: jax.Array, own: KeysAndValues, cross: KeysAndValues, step: _Step
    ) -> jax.Array:
        """What a `PreNormBlock` does, given its keys and values."""
        dropout = Dropout()
        query = block.attention.queries(normed)
        x += block.attention.combine(query, *own, step.mask, dropout)
        query = block.cross_attention.queries(block.cross_attention_norm(x))
        x += block.cross_attention.combine(query, *cross, step.cross_mask, dropout)
        return self._compute.shard_activations(x + block.ffn(block.ffn_norm(x), dropout))

    def _logits(self, states: jax.Array) -> jax.Array:
        states, projection = self._model.head.with_projection(self._model.backbone, states)
        return projection(states)


def _write(past: KeysAndValues, new: KeysAndValues, start: tuple[int | jax.Array, ...]) -> KeysAndValues:
    return jax.tree.map(lambda array, update: jax.lax.dynamic_update_slice(array, update, start), past, new)
