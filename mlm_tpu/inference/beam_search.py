"""Beam search in one loop on the device, by Transformers' default rules. With one beam it is greedy decoding.

A finished sequence scores its mean log-probability per token (`length_penalty=1.0`). An input is done when it has
`beams` finished sequences, and no running one scores better than the worst of them so far (`early_stopping=False`).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mlm_tpu.models.cached_decoder import Cache, CachedDecoder

_CHUNK = 128  # It divides the rows of every vocabulary.


class _Beams(NamedTuple):
    """Each input's sequences, the likeliest first."""

    tokens: jax.Array  # [rows, beams, max_new_tokens]
    ancestors: jax.Array  # [rows, beams, max_new_tokens]: the beam that held each earlier position
    log_probability: jax.Array  # [rows, beams]

    def take(self, indices: jax.Array) -> "_Beams":
        """Of each row, the beams at `indices` [rows, new beams]."""
        return jax.tree.map(lambda array: jax.vmap(lambda row, chosen: row[chosen])(array, indices), self)


class _Finished(NamedTuple):
    scores: jax.Array  # [rows, beams]: the best so far, in falling order, or -inf
    tokens: jax.Array  # [rows, max_new_tokens], of the very best
    length: jax.Array  # [rows]


class _State(NamedTuple):
    position: jax.Array
    cache: Cache
    running: _Beams
    finished: _Finished
    is_done: jax.Array  # [rows]


def beam_search(
    decoder: CachedDecoder, is_padding: jax.Array, *, start_id: int, eos_id: int, max_new_tokens: int, beams: int
) -> tuple[jax.Array, jax.Array]:
    """Each row's best tokens [rows, max_new_tokens], and their number [rows]. The loop waits for no padding row."""

    def is_running(state: _State) -> jax.Array:
        return (state.position < max_new_tokens) & ~state.is_done.all()

    def advance(state: _State) -> _State:
        position = state.position
        length = position + 1
        last_tokens = jnp.where(position == 0, start_id, state.running.tokens[:, :, position - 1])
        logits, cache = decoder.step(state.cache, last_tokens, position, state.running.ancestors)
        candidates = _extend(state.running, logits, position)

        ends = (candidates.tokens[:, :, position] == eos_id) | (length == max_new_tokens)
        # The second half of the candidates only replaces those of the first that end.
        finishes = ends & (jnp.arange(2 * beams) < beams) & ~state.is_done[:, None]
        finished = _add_finished(state.finished, candidates, finishes, length)

        candidates = candidates._replace(log_probability=jnp.where(ends, -jnp.inf, candidates.log_probability))
        running = candidates.take(_top_k(candidates.log_probability, beams)[1])
        can_improve = running.log_probability[:, 0] / length > finished.scores[:, -1]
        return _State(length, cache, running, finished, state.is_done | ~can_improve)

    rows = len(is_padding)
    zeros = jnp.zeros((rows, beams, max_new_tokens), jnp.int32)
    impossible = jnp.full((rows, beams), -jnp.inf, jnp.float32)
    start = _State(
        position=jnp.int32(0),
        cache=decoder.empty_cache(beams, max_new_tokens),
        running=_Beams(zeros, zeros, impossible.at[:, 0].set(0)),  # Only one, or all beams would be the same.
        finished=_Finished(impossible, zeros[:, 0], jnp.zeros(rows, jnp.int32)),
        is_done=is_padding,
    )
    finished = jax.lax.while_loop(is_running, advance, start).finished
    return finished.tokens, finished.length


def _extend(running: _Beams, logits: jax.Array, position: jax.Array) -> _Beams:
    """The likeliest continuations by one token. There are twice as many as beams, since each beam may end."""
    rows, beams, vocab_rows = logits.shape
    totals = running.log_probability[:, :, None] + jax.nn.log_softmax(logits)
    log_probability, indices = _chunked_top_k(totals.reshape(rows, -1), 2 * beams)
    parents, tokens = jnp.divmod(indices, vocab_rows)
    extended = running.take(parents)
    is_new = jnp.arange(extended.tokens.shape[-1]) == position
    return _Beams(
        tokens=jnp.where(is_new, tokens[:, :, None], extended.tokens),
        ancestors=jnp.where(is_new, parents[:, :, None], extended.ancestors),
        log_probability=log_probability,
    )


def _add_finished(finished: _Finished, candidates: _Beams, finishes: jax.Array, length: jax.Array) -> _Finished:
    scores = jnp.where(finishes, candidates.log_probability / length, -jnp.inf)
    best_tokens = candidates.take(scores.argmax(axis=1, keepdims=True)).tokens[:, 0]
    is_better = scores.max(axis=1) > finished.scores[:, 0]
    all_scores = jnp.concatenate([finished.scores, scores], axis=1)
    return _Finished(
        scores=_top_k(all_scores, finished.scores.shape[1])[0],
        tokens=jnp.where(is_better[:, None], best_tokens, finished.tokens),
        length=jnp.where(is_better, length, finished.length),
    )


def _chunked_top_k(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Top-k of [rows, many] that sorts little: the k largest lie in the k chunks with the largest maxima."""
    rows = len(values)
    chunks = values.reshape(rows, -1, _CHUNK)
    _, chunk_ids = _top_k(chunks.max(axis=-1), k)
    best_chunks = jnp.take_along_axis(chunks, chunk_ids[:, :, None], axis=1)
    largest, indices = _top_k(best_chunks.reshape(rows, -1), k)
    ranks, offsets = jnp.divmod(indices, _CHUNK)
    return largest, jnp.take_along_axis(chunk_ids, ranks, axis=1) * _CHUNK + offsets


def _top_k(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The largest of each row, and their indices. For `lax.top_k`, XLA would gather all rows on every device."""
    indices = jnp.argsort(-values, axis=1)[:, :k]
    return jnp.take_along_axis(values, indices, axis=1), indices
