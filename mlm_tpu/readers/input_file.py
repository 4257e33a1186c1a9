"""A file's bytes and lines, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from mlm_tpu.errors import UserError, first_line
from mlm_tpu.readers import context as limits
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.storage import Location

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd  # Unlike the zstandard package, it notices a file that was cut short.

COMPRESSED = (".gz", ".gzip", ".bgz", ".zst", ".zstd", ".bz2", ".xz")
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2,
    rb"\xfd7zXZ\x00": lzma,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
HEAD_BYTES = 1 << 16
# Undecodable bytes become NUL, which no text holds, so that one search finds either fault with its line.
codecs.register_error("mlm_tpu.nul", lambda error: ("\0", error.end))


class InputFile:
    """Each way to read it starts from the beginning."""

    def __init__(self, raw: IO[bytes], reading: ReadContext) -> None:
        self._raw, self._reading = raw, reading
        magic = raw.read(10)
        self._decompressor = next((tool for mark, tool in _DECOMPRESSORS.items() if re.match(mark, magic)), None)
        self.head = self.binary().read(HEAD_BYTES)
        self.encoding = _encoding(self.head, reading.options.encoding)
        self.head_text = self.head.decode(self.encoding, "ignore").lstrip("\ufeff")

    @property
    def bytes_read(self) -> int:
        return self._raw.tell()

    def binary(self) -> IO[bytes]:
        self._raw.seek(0)
        return self._decompressor.open(self._raw) if self._decompressor else self._raw

    @contextmanager
    def text(self, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
        wrapper = io.TextIOWrapper(self.binary(), self.encoding, "mlm_tpu.nul", newline)
        try:
            yield wrapper
        finally:
            if not wrapper.closed:
                wrapper.detach()  # It would close the file.

    def lines(self, newline: str | None = None, *, checked: bool = True) -> Iterator[tuple[int, str]]:
        """Numbered from 1, with their endings. If `checked`, those that do not decode are reported and left out."""
        reading, most = self._reading, limits.MOST_CHARACTERS
        with self.text(newline) as text:
            for number, line in enumerate(iter(partial(text.readline, most + 1), ""), 1):
                if len(line) > most:
                    reading.require_size(len(line), number)
                if checked and "\0" in line:
                    self.undecodable(number)
                else:  # Files joined with `cat` carry a byte-order mark on later lines too.
                    yield number, line.lstrip("\ufeff")

    def undecodable(self, place: int | str) -> None:
        remedy = "If it is text in another encoding, set data.encoding, for example to cp1252 or shift_jis"
        self._reading.bad(place, f"this is not {self.encoding} text", remedy)


@contextmanager
def opened(file: Location, reading: ReadContext) -> Iterator[InputFile]:
    """A damaged archive is an error whatever data.on_error says, since nobody knows how much it has lost."""
    try:
        with file.open("rb") as raw:
            if file.suffix.lower() in COMPRESSED and len(raw.read(10)) < 10:
                raise EOFError("it has hardly a byte")
            raw.seek(0)
            yield InputFile(raw, reading)
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise UserError(f"{file} is cut short or damaged ({first_line(error)}).\nFetch or copy it again.") from None


def _encoding(head: bytes, given: str | None) -> str:
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    if given:
        return given
    # Without its mark, UTF-16 still shows a zero in every other byte of Latin text.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 4, 20 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
