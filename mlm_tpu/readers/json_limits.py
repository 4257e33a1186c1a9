"""Holding JSON text to the limits before a parser builds anything from it."""

from collections.abc import Iterable, Iterator

import numpy as np

from mlm_tpu.readers import context as limits
from mlm_tpu.readers.context import Place, ReadContext

_BLOCK_CHARACTERS = 1 << 20
_NOT_STRUCTURE = bytes(code for code in range(256) if code not in b"[]{},")
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")


class _Scanner:
    """Follows the strings and brackets of JSON, block by block. Records are the values inside `record_depth` brackets.

    A record is counted from the first block that lies wholly within it, so the limits are exact to within a block.
    """

    def __init__(self, record_depth: int, context: ReadContext, place: Place | None) -> None:
        self.has_left_string = True  # False while whole blocks lie within one string
        self._is_in_string = False
        self._record_depth = record_depth
        self._context = context
        self._place = place
        self._is_after_backslash = False
        self._last_digits = b""
        self._depth = 0
        self._characters_before = 0
        self._record_characters = 0
        self._record_values = 0

    def scan(self, block: str) -> bytes:
        """Check the next block, and return it in UTF-8."""
        place = self._place or f"after character {self._characters_before:,}"
        self._characters_before += len(block)
        data = block.encode(errors="surrogatepass")
        outside_strings = self._without_strings(data)
        self._check_numbers(outside_strings, place)

        structure = outside_strings.translate(None, _NOT_STRUCTURE)
        depths = self._depth + np.cumsum(_DEPTH_CHANGE[np.frombuffer(structure, np.uint8)], dtype=np.int64)
        if structure:
            self._context.check_limit(int(depths.max()), limits.MAX_JSON_DEPTH, "levels of nesting", place)
            self._depth = int(depths[-1])

        ends_a_record = bool(structure) and depths.min() <= self._record_depth
        if ends_a_record and self._place is None:
            self._record_characters = 0
            self._record_values = 0
        else:
            self._record_characters += len(block)
            self._record_values += structure.count(b",") + structure.count(b"[") + structure.count(b"{")
        self._context.check_record_size(self._record_characters, place)
        self._context.check_limit(self._record_values, limits.MAX_JSON_VALUES, "values", place)
        return data

    def _check_numbers(self, outside_strings: bytes, place: Place) -> None:
        """ijson crashes the process on an integer that Python refuses to convert."""
        digits = self._last_digits + outside_strings.translate(_DIGITS_TO_ZERO)
        if b"0" * (limits.MAX_JSON_DIGITS + 1) in digits:
            raise self._context.limit_error(limits.MAX_JSON_DIGITS, "digits in a number", place)
        self._last_digits = digits[len(digits.rstrip(b"0")) :]

    def _without_strings(self, data: bytes) -> bytes:
        if self._is_after_backslash:
            data = data[1:]
        if b"\\" in data:
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._is_after_backslash = data.endswith(b"\\")
        pieces = data.split(b'"') if b'"' in data else [data]
        outside = pieces[int(self._is_in_string) :: 2]
        quotes = len(pieces) - 1
        self._is_in_string ^= quotes % 2 == 1
        self.has_left_string = bool(outside)
        return b" ".join(outside)


def checked_blocks(blocks: Iterable[str], record_depth: int, context: ReadContext) -> Iterator[bytes]:
    """A JSON document in UTF-8. A long string comes in one piece, since ijson would scan it anew for each piece."""
    scanner = _Scanner(record_depth, context, place=None)
    pending = []
    for block in blocks:
        data = scanner.scan(block)
        pending.append(data)
        if scanner.has_left_string:
            joined = b"".join(pending)
            pending.clear()
            yield joined
    if pending:
        yield b"".join(pending)


def check_line(line: str, number: int, context: ReadContext) -> None:
    """Check a line of JSON Lines."""
    scanner = _Scanner(0, context, number)
    for start in range(0, len(line), _BLOCK_CHARACTERS):
        scanner.scan(line[start : start + _BLOCK_CHARACTERS])
