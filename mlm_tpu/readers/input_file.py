"""An open file as bytes, lines or blocks of text, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import ModuleType
from typing import IO

from mlm_tpu.errors import UserError, first_line
from mlm_tpu.readers import context as limits
from mlm_tpu.readers.context import Place, ReadContext
from mlm_tpu.readers.encoding import choose_encoding
from mlm_tpu.storage import Location

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd  # Unlike the zstandard package, it notices a truncated file.

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bgz", ".zst", ".zstd", ".bz2", ".xz")
HEAD_BYTES = 1 << 16
# Stands for undecodable bytes. No text holds a NUL either, so one search finds both faults.
NOT_TEXT = "\0"

_BOM = "\ufeff"
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_REPLACEMENT_CHARACTER = re.compile("\ufffd")
_ENCODINGS_OF_SURROGATES = ("utf-7", "unicode-escape", "raw-unicode-escape")  # Even strict decoding yields them.
_BLOCK_CHARACTERS = 1 << 16
_MAGIC_BYTES = 10  # Every archive is at least this long.
_COMPRESSION_BY_MAGIC: dict[bytes, ModuleType] = {
    rb"\x1f\x8b": gzip,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2,
    rb"\xfd7zXZ\x00": lzma,
}

NumberedLine = tuple[int, str]  # counted from 1, and with its line ending


class InputFile:
    """An open file. Every method that reads it starts again from its beginning."""

    def __init__(self, raw: IO[bytes], context: ReadContext) -> None:
        self._raw = raw
        self._context = context
        self._compression = _detect_compression(raw.read(_MAGIC_BYTES))
        self.head = self.binary().read(HEAD_BYTES)
        self.encoding = choose_encoding(self.head, context.options.encoding)
        self._has_met_undecodable = False
        if self.head and self.encoding in ("utf-16", "utf-32") and not self.head.startswith(_WIDE_BOMS):
            raise UserError(
                f"{context.file} has no byte-order mark, so data.encoding={self.encoding} leaves its byte order open.\n"
                f"Set data.encoding={self.encoding}-le or {self.encoding}-be."
            )
        self.head_text = self.head.decode(self.encoding, "ignore").lstrip(_BOM)

    def bytes_read(self) -> int:
        """The position in the file as it is stored, before decompression."""
        return self._raw.tell()

    def binary(self) -> IO[bytes]:
        """The decompressed bytes."""
        self._raw.seek(0)
        if self._compression is None:
            return self._raw
        return self._compression.open(self._raw)

    def lines(
        self, newline: str | None = None, *, keep_undecodable: bool = False, max_characters: int | None = None
    ) -> Iterator[NumberedLine]:
        """The numbered lines. `newline` is as for `open`.

        A line with NOT_TEXT in it is reported as a bad record and left out, unless the caller asks to keep it.
        """
        max_characters = max_characters or limits.MAX_RECORD_CHARACTERS
        last_filled = 0
        lines = self._decode(io.TextIOWrapper.readline, max_characters + 1, newline)
        for number, line in enumerate(lines, 1):
            if len(line) > max_characters:
                raise self._context.limit_error(max_characters, "characters", number)
            if not line.isspace():
                last_filled = number
            elif number - last_filled > limits.MAX_BLANK_LINES:
                raise UserError(
                    f"{self._context.where(last_filled + 1)}: more than {limits.MAX_BLANK_LINES:,} blank lines "
                    "follow one another.\nRemove them."
                )
            if NOT_TEXT in line and not keep_undecodable:
                self.report_undecodable(number)
            else:
                # Files joined with `cat` have a byte-order mark on later lines too.
                yield number, line.lstrip(_BOM)

    def blocks(self) -> Iterator[str]:
        """The text in pieces of a bounded size, without its byte-order mark."""
        blocks = self._decode(io.TextIOWrapper.read, _BLOCK_CHARACTERS, newline=None)
        if self.head.startswith(codecs.BOM_UTF8):  # The decoders of UTF-16 and UTF-32 drop the mark themselves.
            yield next(blocks).removeprefix(_BOM)
        yield from blocks

    def report_undecodable(self, place: Place) -> None:
        if not self._has_met_undecodable:
            self._context.report_bad_record(place, "this is not plain text: it has a NUL character", "Remove that")
            return
        remedy = "If it is text in another encoding, set data.encoding, for example to cp1252 or shift_jis"
        self._context.report_bad_record(place, f"this is not {self.encoding} text", remedy)

    def _decode(self, read: Callable[[io.TextIOWrapper, int], str], size: int, newline: str | None) -> Iterator[str]:
        """The pieces of text that `read` returns, with NOT_TEXT in place of undecodable bytes.

        When an error handler fails, decoding resumes at the same piece with a more lenient one. So a valid file is
        never searched for bad characters, and a literal U+FFFD counts as one only if no other handler can cope.
        """
        is_wide = self.encoding.startswith(("utf-16", "utf-32"))
        surrogate_handler = "surrogatepass" if is_wide else "surrogateescape"
        handlers = {"strict": None, surrogate_handler: _SURROGATE, "replace": _REPLACEMENT_CHARACTER}
        if self.encoding in _ENCODINGS_OF_SURROGATES:
            handlers = {"replace": re.compile(f"{_SURROGATE.pattern}|{_REPLACEMENT_CHARACTER.pattern}")}

        pieces_done = 0
        self._has_met_undecodable = False
        for errors, bad_character in handlers.items():
            try:
                with self._open_text(errors, newline) as text:
                    pieces = iter(partial(read, text, size), "")
                    for piece in islice(pieces, pieces_done, None):
                        if bad_character and bad_character.search(piece):
                            self._has_met_undecodable = True
                            piece = bad_character.sub(NOT_TEXT, piece)
                        yield piece
                        pieces_done += 1
                return
            except UnicodeDecodeError:
                if errors == "replace":
                    raise

    @contextmanager
    def _open_text(self, errors: str, newline: str | None) -> Iterator[io.TextIOWrapper]:
        text = io.TextIOWrapper(self.binary(), self.encoding, errors, newline)
        try:
            yield text
        finally:
            if not text.closed:
                text.detach()  # Otherwise the wrapper would close the file when it is collected.


@contextmanager
def open_input(path: Location, context: ReadContext) -> Iterator[InputFile]:
    """Open a file to read. A damaged archive is an error whatever data.on_error says: its loss cannot be counted."""
    try:
        with path.open("rb") as raw:
            is_named_as_archive = path.suffix.lower() in COMPRESSION_SUFFIXES
            if is_named_as_archive and len(raw.read(_MAGIC_BYTES)) < _MAGIC_BYTES:
                raise EOFError("it is too small to be an archive")
            raw.seek(0)
            yield InputFile(raw, context)
    except MemoryError:
        raise UserError(
            f"{path} has a record that does not fit in memory.\nSplit it into several, or use a host with more memory."
        ) from None
    except UnicodeError as error:  # from a codec that takes no error handler, such as idna
        raise UserError(f"{path} cannot be decoded ({first_line(error)}).\nCheck data.encoding.") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        # gzip and bz2 report bad data as an OSError too, but without an errno.
        is_system_error = isinstance(error, OSError) and error.errno
        if is_system_error:
            raise
        raise UserError(f"{path} is cut short or damaged ({first_line(error)}).\nDownload or copy it again.") from None


def _detect_compression(magic: bytes) -> ModuleType | None:
    for pattern, module in _COMPRESSION_BY_MAGIC.items():
        if re.match(pattern, magic):
            return module
    return None
