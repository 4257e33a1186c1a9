"""The likeliest tokens for each blank of a text, or for T5 the likeliest spans."""

import math
import re
from typing import Any

import numpy as np

from mlm_tpu.errors import UserError
from mlm_tpu.inference.runner import Row, Runner
from mlm_tpu.tokenization.tokenizer import Tokenizer

Candidates = list[dict[str, Any]]
_BLANK = r"\[MASK\]|<mask>|<extra_id_\d+>"
_LONGEST_SPAN = 16


def with_blanks(text: str, tokenizer: Tokenizer, blanks: list[int]) -> list[int]:
    """The text's ids, with `blanks` in turn for its blanks, however those are spelt."""
    names = [str(tokenizer.backend.id_to_token(blank)) for blank in blanks]
    parts = re.split("|".join([_BLANK, *map(re.escape, names[:1])]), text)
    if len(parts) == 1:
        raise UserError(f"The text has no blank to fill.\nWrite {names[0]} where one should be.")
    if len(parts) - 1 > len(names):
        raise UserError(f"The text has {len(parts) - 1} blanks, and the model takes {len(names)}.\nFill some yourself.")
    return tokenizer.backend.encode(parts[0] + "".join(map(str.__add__, names, parts[1:]))).ids


def fill_masks(runner: Runner, tokenizer: Tokenizer, ids: list[int], top_k: int) -> list[Candidates]:
    rows = [Row(ids, place) for place, token in enumerate(ids) if token == tokenizer.special_token_id("mask_token")]
    return [
        [_candidate(tokenizer, [token], scores[token]) for token in _best(tokenizer, scores, top_k)]
        for scores in runner.log_probabilities(rows)
    ]


def fill_spans(runner: Runner, tokenizer: Tokenizer, ids: list[int], top_k: int) -> list[Candidates]:
    """Each of the likeliest first tokens is carried on greedily. A later blank follows the best spans before it."""

    def next_scores(spans: list[list[int]]) -> list[np.ndarray]:
        return list(runner.log_probabilities(Row(ids, len(written + s) - 1, decoded=written + s) for s in spans))

    written, found = [tokenizer.vocabulary[tokenizer.special_tokens_map["pad_token"]]], []
    for sentinel in (token for token in ids if token in tokenizer.sentinels):
        written.append(sentinel)
        [scores] = next_scores([[]])
        spans = [[token] for token in _best(tokenizer, scores, top_k)]
        totals, growing = [float(scores[span[0]]) for span in spans], list(range(len(spans)))
        while growing and len(spans[growing[0]]) < _LONGEST_SPAN:
            for index, scores in zip(list(growing), next_scores([spans[index] for index in growing]), strict=True):
                token = int(scores[: tokenizer.size].argmax())
                totals[index] += float(scores[token])
                if tokenizer.is_text_token[token]:
                    spans[index].append(token)
                else:
                    growing.remove(index)
        ranked = sorted(zip(totals, spans, strict=True), reverse=True)
        found.append([_candidate(tokenizer, span, total) for total, span in ranked])
        written += ranked[0][1]
    return found


def _best(tokenizer: Tokenizer, scores: np.ndarray, top_k: int) -> list[int]:
    ordinary = np.flatnonzero(tokenizer.is_text_token)
    return ordinary[np.argsort(-scores[ordinary], kind="stable")[:top_k]].tolist()


def _candidate(tokenizer: Tokenizer, ids: list[int], log_probability: float) -> dict[str, Any]:
    return {"text": tokenizer.decode(ids).strip(), "probability": math.exp(log_probability)}
