"""A tokenizer's template: where it puts special tokens around a text or a pair, and with which token types."""

from dataclasses import dataclass
from typing import NamedTuple

import tokenizers

_PROBE_IDS = (2**31 - 1, 2**31 - 2)  # for the first text and the second. No vocabulary has them.


class TemplatePiece(NamedTuple):
    """A special token, or the place of a whole text."""

    text: int | None  # 0 for the first text, 1 for the second, and None for a special token
    token_id: int
    token_type: int


@dataclass(frozen=True)
class Template:
    pieces: tuple[TemplatePiece, ...]

    @property
    def texts(self) -> int:
        return sum(piece.text is not None for piece in self.pieces)

    @property
    def special_tokens(self) -> int:
        return len(self.pieces) - self.texts


def read_template(backend: tokenizers.Tokenizer, *, pair: bool) -> Template:
    """Found by applying it to texts of one token each."""
    first, second = map(_probe, _PROBE_IDS)
    templated = backend.post_process(first, second if pair else None)
    pieces = [
        TemplatePiece(_PROBE_IDS.index(token_id) if token_id in _PROBE_IDS else None, token_id, token_type)
        for token_id, token_type in zip(templated.ids, templated.type_ids, strict=True)
    ]
    return Template(tuple(pieces))


def _probe(token_id: int) -> tokenizers.Encoding:
    probe = tokenizers.Encoding()
    probe.pad(1, pad_id=token_id)
    return probe
