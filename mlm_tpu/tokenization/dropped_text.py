"""Counting the characters that a pipeline drops: those that leave no token, not even <unk>. Spaces do not count."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tokenizers
from tokenizers import pre_tokenizers

_STAND_IN_UNK = "\U0010fffd dropped"
_SLICE_CHARACTERS = 1 << 20  # One record may be a chromosome.
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_BYTES_OUTSIDE_UTF_8 = "ÀÁõö÷øùúûüýþÿ"  # as byte-level vocabularies spell them


class DropCounter:
    """A normalizer may delete a character, a pre-tokenizer may remove it, and BPE without <unk> skips it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        definition = json.loads(backend.to_str())
        self._normalizer = backend.normalizer
        self._is_deleted: dict[int, bool] = {}  # by code point
        # The last two depend on a character's neighbours, so they take a second pass. Few pipelines need it.
        self._probe: tokenizers.Tokenizer | None = None
        if _bpe_skips_characters(definition):
            model = definition["model"]
            model["vocab"][_STAND_IN_UNK] = max(backend.get_vocab().values()) + 1
            model |= {"unk_token": _STAND_IN_UNK, "fuse_unk": False}
            self._probe = tokenizers.Tokenizer.from_str(json.dumps(definition))
        elif _pre_tokenizer_removes_text(definition):
            self._probe = backend

    def count(self, texts: list[str]) -> int:
        if self._probe is not None:
            return sum(self._count_without_token(self._probe, piece) for text in texts for piece in _slices(text))
        if self._normalizer is not None:
            return sum(map(self._count_deleted, _slices("".join(texts))))
        return 0

    def _count_deleted(self, text: str) -> int:
        # Most text is ASCII that stays, and taking that out first is faster than counting it.
        kept_ascii = bytes(code for code in range(128) if not self._deletes(code))
        rest = text.encode().translate(None, kept_ascii).decode()
        counts = np.bincount(np.frombuffer(rest.encode("utf-32-le"), np.uint32))
        return sum(int(counts[code]) for code in np.flatnonzero(counts).tolist() if self._deletes(code))

    def _count_without_token(self, probe: tokenizers.Tokenizer, text: str) -> int:
        encoding = probe.encode(text, add_special_tokens=False)
        has_token = np.zeros(len(text), bool)
        is_skipped = np.zeros(len(text), bool)  # Only one of a character's bytes may be.
        for token, (start, end) in zip(encoding.tokens, encoding.offsets, strict=True):
            marks = is_skipped if token == _STAND_IN_UNK else has_token
            marks[start:end] = True
        is_dropped = (is_skipped | ~has_token).tolist()
        return sum(
            not character.isspace() and (dropped or self._deletes(ord(character)))
            for character, dropped in zip(text, is_dropped, strict=True)
        )

    def _deletes(self, code: int) -> bool:
        """Whether the normalizer deletes the character with this code point."""
        if code not in self._is_deleted:
            character = chr(code)
            # Between letters, since a normalizer may also strip the ends of a text.
            self._is_deleted[code] = (
                self._normalizer is not None
                and not character.isspace()
                and self._normalizer.normalize_str(f"0{character}0") == self._normalizer.normalize_str("00")
            )
        return self._is_deleted[code]


def _slices(text: str) -> Iterator[str]:
    for start in range(0, len(text), _SLICE_CHARACTERS):
        yield text[start : start + _SLICE_CHARACTERS]


def _bpe_skips_characters(definition: Mapping[str, Any]) -> bool:
    """Whether the model is BPE with neither <unk> nor a token for every byte."""
    model = definition["model"]
    if model["type"] != "BPE" or model["unk_token"] is not None:
        return False
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return True
    if model["byte_fallback"]:
        return any(token not in model["vocab"] for token in _BYTE_TOKENS)
    if '"ByteLevel"' not in json.dumps([definition["normalizer"], definition["pre_tokenizer"]]):
        return True
    missing = set(pre_tokenizers.ByteLevel.alphabet()) - set(model["vocab"])
    return not missing <= set(_BYTES_OUTSIDE_UTF_8)


def _pre_tokenizer_removes_text(definition: Mapping[str, Any]) -> bool:
    steps = json.dumps(definition["pre_tokenizer"])
    return '"Removed"' in steps or '"CharDelimiterSplit"' in steps
