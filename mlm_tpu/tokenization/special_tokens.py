"""Special tokens in a `tokenizers` pipeline: registering them, putting them around a text, and hiding them from one."""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import processors


def register(backend: tokenizers.Tokenizer, *tokens: str, is_mask: bool) -> None:
    """Make these special tokens of `backend`. Each keeps its id if it has one, and otherwise gets the next.

    A mask or a sentinel (`is_mask`) replaces a word together with the space before it, so it absorbs that space.
    """
    backend.add_special_tokens([tokenizers.AddedToken(token, lstrip=is_mask, normalized=False) for token in tokens])


def set_template(backend: tokenizers.Tokenizer, first: str | None, last: str | None, *, token_types: bool) -> None:
    """Make `backend` put `first` before a text and `last` after it, as BERT does with [CLS] and [SEP].

    With `token_types`, the second text of a pair has token type 1.
    """
    single = [piece for piece in (first, "$A", last) if piece]
    second = [f"{piece}:{int(token_types)}" for piece in ("$B", last) if piece]
    backend.post_processor = processors.TemplateProcessing(
        single=single,
        pair=single + second,
        special_tokens=[(token, backend.token_to_id(token)) for token in (first, last) if token],
    )


def hide(backend: tokenizers.Tokenizer, aliases: Mapping[str, str]) -> tokenizers.Tokenizer:
    """A copy of `backend` in which special tokens are renamed to `aliases`, so that no text encodes to their ids.

    The library's `encode_special_tokens` is not enough: a Unigram model has `</s>` among its own pieces, and still
    emits it. The copy also has no template and no BPE dropout.
    """
    definition = json.loads(backend.to_str())
    definition["post_processor"] = None
    for added_token in definition["added_tokens"]:
        content = added_token["content"]
        added_token["content"] = aliases.get(content, content)

    model = definition["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {aliases.get(token, token): token_id for token, token_id in model["vocab"].items()}
        model["unk_token"] = aliases.get(model["unk_token"], model["unk_token"])
    if model["type"] == "BPE":
        model["merges"] = _merges_without(model, aliases)
        model["dropout"] = None
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _merges_without(bpe_model: Mapping[str, Any], aliases: Mapping[str, str]) -> list[list[str]]:
    """The merges of a BPE model that neither use nor produce a renamed token."""
    prefix = bpe_model["continuing_subword_prefix"] or ""
    kept = []
    for left, right in bpe_model["merges"]:
        merged = left + right.removeprefix(prefix)
        if left not in aliases and right not in aliases and merged not in aliases:
            kept.append([left, right])
    return kept
