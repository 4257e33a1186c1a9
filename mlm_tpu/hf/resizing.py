"""A loaded model, fitted to another tokenizer."""

from dataclasses import replace

import numpy as np

from mlm_tpu.models.network import BY_VOCABULARY, Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.tokenizer import SPECIAL_TOKEN_KEYS, Tokenizer

_JITTER = 0.01  # of the table's spread, so that no two new rows are equal


def resized_spec(spec: ModelSpec, tokenizer: Tokenizer, pad_id: int) -> ModelSpec:
    dropped_id = None if spec.dropped_id is None else tokenizer.special_token_id("mask_token")
    return replace(spec, vocab_size=tokenizer.size, pad_id=pad_id, dropped_id=dropped_id)


def resized_weights(
    weights: Weights, old: ModelSpec, new: ModelSpec, known: Tokenizer, tokenizer: Tokenizer
) -> Weights:
    """A known token keeps its rows. A new one starts as the mean of the known tokens that spell it, or else of all."""
    same = {
        index: known.vocabulary[token] for token, index in tokenizer.vocabulary.items() if token in known.vocabulary
    }
    for role in SPECIAL_TOKEN_KEYS:  # [MASK] and <mask> are one token.
        if (ours := tokenizer.special_token_id(role)) is not None and (
            theirs := known.special_token_id(role)
        ) is not None:
            same.setdefault(ours, theirs)
    added = [index for index in range(new.vocab_size) if index not in same]
    spelt = known.encode(
        [tokenizer.decode([index]).removeprefix("##") if tokenizer.is_text_token[index] else "" for index in added]
    )
    pieces = [[piece for piece in ids if known.is_text_token[piece]] for ids in spelt]

    rng, resized = np.random.default_rng(0), dict(weights)
    for name in sorted(weights.keys() & BY_VOCABULARY):
        rows, table = weights[name][: known.size], np.zeros((new.vocab_rows, *weights[name].shape[1:]), np.float32)
        table[list(same)] = rows[list(same.values())]
        # A word is no likelier than its rarest piece, hence the least of their biases.
        summary = np.mean if rows.ndim == 2 else np.min
        usual = summary(rows[known.is_text_token], axis=0)
        for index, ids in zip(added, pieces, strict=True):
            table[index] = summary(rows[ids], axis=0) if ids else usual
        table[added] += rng.normal(0, _JITTER * rows.std(), table[added].shape)
        resized[name] = table
    if (positions := weights.get("positions.embedding")) is not None:  # RoBERTa's begin after the pad token's id.
        resized["positions.embedding"] = np.pad(positions[old.first_position :], ((new.first_position, 0), (0, 0)))
    return resized
