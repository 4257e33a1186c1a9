"""Making a mask that is typed into a text give the ids that training shows the model."""

import json
from dataclasses import replace

import tokenizers

from mlm_tpu.tokenization.tokenizer import Tokenizer

# Flags of an `AddedToken`, in order of preference. Which of them work depends on how the pipeline marks spaces.
_FLAGS_TO_TRY: tuple[dict[str, bool], ...] = (
    {},
    {"lstrip": True, "normalized": False},
    {"lstrip": True, "rstrip": True, "normalized": False},
    {"lstrip": True, "normalized": True},
)


def with_typed_masks(tokenizer: Tokenizer) -> Tokenizer:
    """A copy in which "a <mask> b" has the ids of "a", the mask and " b". So has a text with a sentinel.

    In training, a mask replaces a token together with the space that the token begins with.
    """
    mask_id = tokenizer.special_token_id("mask_token")
    groups = [[] if mask_id is None else [mask_id], tokenizer.sentinels]
    backend = tokenizer.backend
    for token_ids in filter(None, groups):
        candidates = (_with_flags(backend, token_ids, flags) for flags in _FLAGS_TO_TRY)
        backend = next((candidate for candidate in candidates if _replaces_word(candidate, token_ids[0])), backend)
    return tokenizer if backend is tokenizer.backend else replace(tokenizer, backend=backend)


def _with_flags(backend: tokenizers.Tokenizer, token_ids: list[int], flags: dict[str, bool]) -> tokenizers.Tokenizer:
    if not flags:
        return backend
    definition = json.loads(backend.to_str())
    for added_token in definition["added_tokens"]:
        if added_token["id"] in token_ids:
            added_token.update(flags)
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _replaces_word(backend: tokenizers.Tokenizer, mask_id: int) -> bool:
    def encode(text: str) -> list[int]:
        return backend.encode(text, add_special_tokens=False).ids

    before = encode("a")
    after = encode("a b")[len(before) :]
    return encode(f"a {backend.id_to_token(mask_id)} b") == [*before, mask_id, *after]
