"""Tokenizing records into pieces that fit a model, whatever their length."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mlm_tpu.errors import UserError
from mlm_tpu.inference.choices import Overlong, require_choice
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer

_DEFAULT_MAX_LENGTH = 4096  # Relative positions set no limit, but attention's memory grows by the square.


class RecordPiece(NamedTuple):
    record: int
    start: int  # among the record's tokens
    ids: list[int]  # with special tokens
    own_tokens: range  # the positions of the record's tokens in `ids`


class TokenizedRecords(NamedTuple):
    pieces: list[RecordPiece]  # longest first
    token_counts: np.ndarray  # [records]: how many tokens of each are in the pieces


class TokenCount(NamedTuple):
    tokens: int  # that the model will see, without special ones
    overlong_records: int


def max_row_length(spec: ModelSpec) -> int:
    return spec.max_length or _DEFAULT_MAX_LENGTH


def max_own_tokens(spec: ModelSpec, tokenizer: Tokenizer) -> int:
    """How many tokens of a text fit a row, beside the special ones."""
    return max_row_length(spec) - sum(map(len, tokenizer.template_ids))


class RecordTokenizer:
    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, overlong: Overlong) -> None:
        require_choice("overlong", overlong, Overlong)
        self.max_tokens = max_own_tokens(spec, tokenizer)
        self._tokenizer = tokenizer
        self._overlong = overlong

    def __call__(self, records: list[str]) -> TokenizedRecords:
        encoded = self._tokenizer.encode(records)
        self._count(map(len, encoded))
        if self._overlong == "truncate":
            encoded = [ids[: self.max_tokens] for ids in encoded]

        prefix, suffix = self._tokenizer.template_ids
        pieces = []
        for record, ids in enumerate(encoded):
            for start in range(0, len(ids), self.max_tokens):
                own = ids[start : start + self.max_tokens]
                pieces.append(
                    RecordPiece(record, start, prefix + own + suffix, range(len(prefix), len(prefix) + len(own)))
                )
        pieces.sort(key=lambda piece: len(piece.ids), reverse=True)
        return TokenizedRecords(pieces, np.array([len(ids) for ids in encoded], np.int64))

    def count(self, chunks: Iterable[list[str]]) -> TokenCount:
        """Go through a file's records in bounded memory, and refuse what tokenizing them all at once would."""
        return self._count(length for records in chunks for length in self._tokenizer.encode_flat(records)[1].tolist())

    def _count(self, lengths: Iterable[int]) -> TokenCount:
        tokens = 0
        overlong_records = 0
        first_overlong = ""
        for number, length in enumerate(lengths, 1):
            tokens += length if self._overlong == "split" else min(length, self.max_tokens)
            if length > self.max_tokens:
                overlong_records += 1
                first_overlong = first_overlong or f"record {number:,}, with {length:,}"
        if overlong_records and self._overlong == "error":
            raise UserError(
                f"{overlong_records:,} record(s) have more than the {self.max_tokens:,} tokens that the model takes; "
                f"the first is {first_overlong}.\n"
                "Set overlong (--overlong) to split, to use all their tokens, or to truncate."
            )
        return TokenCount(tokens, overlong_records)
