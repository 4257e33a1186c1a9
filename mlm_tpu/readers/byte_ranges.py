"""Reading a range of a UTF-8 file's bytes, from the start of one record to the start of another."""

import io
import re
from typing import IO, Any

from mlm_tpu.readers.hub_files import open_binary
from mlm_tpu.storage import Location

_SEARCH_BYTES = 1 << 16
_MAX_BREAK_BYTES = 256  # that a pattern below looks at

# Bytes that may begin white space or a byte-order mark
_MAYBE_SPACE = rb"[\t-\r\x1c- ]|\xc2[\x85\xa0]|\xe1\x9a\x80|\xe2[\x80\x81]|\xe3\x80\x80|\xef\xbb\xbf"
# A piece starts with a line that is not blank, so that the limit on blank lines holds as in a whole file.
_BEFORE_FILLED_LINE = rb"(?=[ \t]{0,64}(?!%s).)" % _MAYBE_SPACE

# A break is where a file may be cut. These decide the records of each piece, so they are part of the store's format.
LINE_BREAK = re.compile(rb"[\r\n]" + _BEFORE_FILLED_LINE)
PARAGRAPH_BREAK = re.compile(rb"(?:\n|\r(?!\n))[ \t]{0,64}(?:\r\n?|\n)" + _BEFORE_FILLED_LINE)
FASTA_BREAK = re.compile(rb"[\r\n](?=>)")


def align_to_breaks(raw: IO[bytes], piece: range, record_break: re.Pattern[bytes]) -> range:
    """The bytes of a piece's records: those after each break that begins in the piece, up to the next break."""
    size = raw.seek(0, io.SEEK_END)
    start = _end_of_first_break(raw, piece, record_break) if piece.start else 0
    if start is None:
        return range(0)
    stop = _end_of_first_break(raw, range(piece.stop, size), record_break)
    return range(start, stop or size)


def _end_of_first_break(raw: IO[bytes], starts: range, record_break: re.Pattern[bytes]) -> int | None:
    for offset in starts[::_SEARCH_BYTES]:
        raw.seek(offset)
        searched_bytes = min(_SEARCH_BYTES, starts.stop - offset)
        match = record_break.search(raw.read(searched_bytes + _MAX_BREAK_BYTES))
        if match and match.start() < searched_bytes:
            return offset + match.end()
    return None


class RangeReader(io.RawIOBase):
    """A range of an open file, as a file."""

    def __init__(self, raw: IO[bytes], byte_range: range) -> None:
        raw.seek(byte_range.start)
        self._raw = raw
        self._bytes_left = len(byte_range)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._raw.read(min(len(buffer), self._bytes_left))
        buffer[: len(data)] = data
        self._bytes_left -= len(data)
        return len(data)


def count_lines(file: Location, stop: int) -> int:
    """The number of lines that end before the byte `stop`."""
    with open_binary(file) as raw:
        text = io.TextIOWrapper(io.BufferedReader(RangeReader(raw, range(stop))), "latin-1")
        return sum(block.count("\n") for block in iter(lambda: text.read(_SEARCH_BYTES), ""))
