"""The likeliest tokens for each mask of a text, or with a decoder the likeliest spans."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlm_tpu.errors import UserError
from mlm_tpu.inference.masked_lm import require_masked_lm
from mlm_tpu.inference.queries import Query
from mlm_tpu.inference.runner import Runner
from mlm_tpu.models.network import Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer

Candidates = list[dict[str, Any]]
_ANY_MASK = r"\[MASK\]|<mask>|<extra_id_\d+>"
_MAX_SPAN_TOKENS = 16


@dataclass(order=True)
class _Span:
    log_probability: float
    ids: list[int]


def mask_ids(spec: ModelSpec, tokenizer: Tokenizer) -> list[int]:
    """The tokens that stand for a text's first mask, its second and so on. A model that predicts none is refused."""
    remedy = f"Use the pretrained model, or {'`predict` or `embed`' if spec.task else '`embed`'}."
    if not spec.traits.has_decoder:
        return [require_masked_lm(spec, tokenizer, "Filling masks", remedy)] * spec.max_length
    if spec.head != "pretraining":
        raise UserError(f"Filling spans needs a pretrained model, and this one is fine-tuned.\n{remedy}")
    if not tokenizer.sentinels:
        raise UserError("The model's tokenizer has no sentinel.\nSave it with the one it was trained on.")
    return tokenizer.sentinels


def encode_with_masks(text: str, tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """The text's ids, with `ids` in turn for its masks, however those are spelt."""
    masks = [str(tokenizer.backend.id_to_token(mask_id)) for mask_id in ids]
    start, *after_masks = re.split(f"{_ANY_MASK}|{re.escape(masks[0])}", text)
    if not after_masks:
        raise UserError(f"The text has no mask to fill.\nWrite {masks[0]} where one should be.")
    if len(after_masks) > len(masks):
        raise UserError(f"The text has {len(after_masks)} masks, and the model takes {len(masks)}.\nRemove some.")
    rest = "".join(mask + after for mask, after in zip(masks, after_masks, strict=False))
    return tokenizer.backend.encode(start + rest).ids


def fill_masks(runner: Runner, weights: Weights, tokenizer: Tokenizer, ids: list[int], top_k: int) -> list[Candidates]:
    mask_id = tokenizer.special_token_id("mask_token")
    queries = [Query(ids, masked_position=position) for position, token in enumerate(ids) if token == mask_id]
    return [
        _as_candidates(_likeliest_tokens(log_probabilities, tokenizer, top_k), tokenizer)
        for log_probabilities in runner.log_probabilities(weights, queries)
    ]


def fill_spans(runner: Runner, weights: Weights, tokenizer: Tokenizer, ids: list[int], top_k: int) -> list[Candidates]:
    """Each of the likeliest first tokens is decoded on greedily. A later sentinel follows the best spans before it."""
    decoded = [tokenizer.vocabulary[tokenizer.special_tokens_map["pad_token"]]]
    candidates = []
    for sentinel in (token for token in ids if token in tokenizer.sentinels):
        decoded.append(sentinel)
        [log_probabilities] = runner.log_probabilities(weights, [Query(ids, decoder_ids=decoded)])
        spans = _likeliest_tokens(log_probabilities, tokenizer, top_k)
        _extend_greedily(spans, runner, weights, tokenizer, ids, decoded)
        spans.sort(reverse=True)
        candidates.append(_as_candidates(spans, tokenizer))
        decoded += spans[0].ids
    return candidates


def _extend_greedily(
    spans: list[_Span], runner: Runner, weights: Weights, tokenizer: Tokenizer, ids: list[int], decoded: list[int]
) -> None:
    """Add tokens to each span until a special token ends it."""
    unfinished = spans
    while unfinished and len(unfinished[0].ids) < _MAX_SPAN_TOKENS:
        queries = [Query(ids, decoder_ids=decoded + span.ids) for span in unfinished]
        extended = []
        for span, log_probabilities in zip(unfinished, runner.log_probabilities(weights, queries), strict=True):
            token = int(log_probabilities[: tokenizer.size].argmax())
            span.log_probability += float(log_probabilities[token])
            if tokenizer.is_text_token[token]:
                span.ids.append(token)
                extended.append(span)
        unfinished = extended


def _likeliest_tokens(log_probabilities: np.ndarray, tokenizer: Tokenizer, top_k: int) -> list[_Span]:
    """Spans of one token each, which is never a special one."""
    text_tokens = np.flatnonzero(tokenizer.is_text_token)
    best = text_tokens[np.argsort(-log_probabilities[text_tokens], kind="stable")[:top_k]]
    return [_Span(float(log_probabilities[token]), [token]) for token in best.tolist()]


def _as_candidates(spans: list[_Span], tokenizer: Tokenizer) -> Candidates:
    return [
        {"text": tokenizer.decode(span.ids).strip(), "probability": math.exp(span.log_probability)} for span in spans
    ]
