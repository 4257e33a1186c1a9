"""Encoding the inputs of a labelled task: a text or a pair in the tokenizer's template, truncated to fit a row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.errors import UserError
from mlm_tpu.store.arrays import Ints
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import Tokens
from mlm_tpu.tokenization.templates import Template, read_template
from mlm_tpu.tokenization.tokenizer import Tokenizer

_TEXTS_PER_CALL = 4096  # The tokenizer's memory grows with the texts that it is given at once.


@dataclass(frozen=True)
class TokenizedTexts:
    """Texts end to end, without special tokens."""

    ids: Tokens
    layout: Ragged

    def truncated(self, lengths: Ints) -> "TokenizedTexts":
        kept = Ragged(lengths)
        return TokenizedTexts(self.ids[kept.ranges(self.layout.starts)], kept)


@dataclass(frozen=True)
class EncodedTexts:
    """Inputs end to end, with their special tokens."""

    layout: Ragged
    input_ids: Tokens  # [layout.size]
    token_type_ids: NDArray[np.int8]  # [layout.size]
    truncated: int = 0  # how many inputs have lost tokens

    def __iter__(self) -> Iterator[tuple[Tokens, NDArray[np.int8]]]:
        """Each input's ids and token types."""
        for start, end in zip(self.layout.starts, self.layout.ends, strict=True):
            yield self.input_ids[start:end], self.token_type_ids[start:end]


def tokenize(tokenizer: Tokenizer, texts: Sequence[str]) -> TokenizedTexts:
    ids = [np.empty(0, np.int32)]
    lengths = [np.empty(0, np.int64)]
    for start in range(0, len(texts), _TEXTS_PER_CALL):
        some_ids, some_lengths = tokenizer.encode_flat(list(texts[start : start + _TEXTS_PER_CALL]))
        ids.append(some_ids.astype(np.int32))
        lengths.append(some_lengths)
    return TokenizedTexts(np.concatenate(ids), Ragged(np.concatenate(lengths)))


def encode_texts(
    tokenizer: Tokenizer, texts: Sequence[str], pairs: Sequence[str] | None, max_length: int
) -> EncodedTexts:
    """`max_length` counts the special tokens. A pair loses tokens from its longer text first."""
    template = read_template(tokenizer.backend, pair=pairs is not None)
    room = room_for_text(template, max_length)
    whole = [tokenize(tokenizer, column) for column in (texts, pairs) if column is not None]
    lengths = [column.layout.lengths for column in whole]
    kept_lengths = [np.minimum(lengths[0], room)] if pairs is None else _longest_first(*lengths, room=room)
    kept = [column.truncated(length) for column, length in zip(whole, kept_lengths, strict=True)]
    return apply_template(template, kept, truncated=int(np.count_nonzero(np.sum(lengths, axis=0) > room)))


def room_for_text(template: Template, max_length: int, key: str = "batch.max_length") -> int:
    room = max_length - template.special_tokens
    if room < template.texts:
        raise UserError(f"{key} ({max_length}) leaves no room for text.\nRaise it.")
    return room


def apply_template(template: Template, columns: Sequence[TokenizedTexts], truncated: int) -> EncodedTexts:
    """`columns` are the first texts, and for pairs the second ones."""
    layout = Ragged(np.sum([column.layout.lengths for column in columns], axis=0) + template.special_tokens)
    input_ids = np.empty(layout.size, np.int32)
    token_type_ids = np.empty(layout.size, np.int8)
    starts = layout.starts
    for piece in template.pieces:
        if piece.text is None:
            places = starts
            input_ids[places] = piece.token_id
            starts = starts + 1
        else:
            column = columns[piece.text]
            places = column.layout.ranges(starts)
            input_ids[places] = column.ids
            starts = starts + column.layout.lengths
        token_type_ids[places] = piece.token_type
    return EncodedTexts(layout, input_ids, token_type_ids, truncated)


def _longest_first(first: Ints, second: Ints, *, room: int) -> list[Ints]:
    """The lengths that are kept. As in `tokenizers`, an odd token goes to the longer text, or else the second."""
    shorter = np.minimum(np.minimum(first, second), room // 2)
    longer = np.minimum(np.maximum(first, second), room - shorter)
    first_is_longer = first > second
    return [np.where(first_is_longer, longer, shorter), np.where(first_is_longer, shorter, longer)]
