"""An open file as bytes, lines or blocks of text, whatever its compression and encoding."""

import bz2
import codecs
import copy
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from types import ModuleType
from typing import IO, NamedTuple

from mlm_tpu.errors import UserError, first_line
from mlm_tpu.readers import context as limits
from mlm_tpu.readers.byte_ranges import RangeReader, align_to_breaks
from mlm_tpu.readers.context import Place, ReadContext
from mlm_tpu.readers.encoding import choose_encoding
from mlm_tpu.readers.hub_files import open_binary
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


class LineBlock(NamedTuple):
    """One or more whole lines."""

    number: int  # of the first
    text: str

    def split(self) -> list[str]:
        """The lines with their endings. `str.splitlines` would also end one at a form feed, among others."""
        return io.StringIO(self.text, newline="").readlines() or [""]

    def lines(self) -> Iterator[NumberedLine]:
        return enumerate(self.split(), self.number)


class InputFile:
    """An open file. Every method that reads it starts again from its beginning.

    `piece` is the range of bytes whose records are wanted, or None for all. A reader whose format can be cut heeds it.
    """

    def __init__(self, raw: IO[bytes], context: ReadContext, piece: range | None = None) -> None:
        self.piece = piece
        self._raw = raw
        self._context = context
        self._text_bytes: range | None = None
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

    @property
    def is_compressed(self) -> bool:
        return self._compression is not None

    def text_of_piece(self, record_break: re.Pattern[bytes]) -> "InputFile":
        """This file, with only the lines of the piece's records. The context numbers lines from the first of them."""
        if self.piece is None:
            return self
        narrowed = copy.copy(self)
        narrowed._text_bytes = align_to_breaks(self._raw, self.piece, record_break)
        self._context.first_byte = narrowed._text_bytes.start
        return narrowed

    def stored_position(self) -> int:
        """The position in the file as it is stored, before decompression."""
        return self._raw.tell()

    def binary(self) -> IO[bytes]:
        """The decompressed bytes."""
        self._raw.seek(0)
        if self._compression is None:
            return self._raw
        return self._compression.open(self._raw)

    def lines(self) -> Iterator[NumberedLine]:
        return chain.from_iterable(block.lines() for block in self.line_blocks())

    def line_blocks(
        self, newline: str | None = None, *, keep_undecodable: bool = False, max_characters: int | None = None
    ) -> Iterator[LineBlock]:
        """The text in blocks of whole lines. `newline` is as for `open`.

        A line with NOT_TEXT in it is reported as a bad record and left out, unless the caller asks to keep it.
        """
        max_characters = max_characters or limits.MAX_RECORD_CHARACTERS
        last_filled = 0
        for block, line_count in self._unchecked_line_blocks(newline, max_characters):
            text = block.text
            may_pass_blank_limit = block.number + line_count - 1 - last_filled > limits.MAX_BLANK_LINES
            if len(text) > max_characters or may_pass_blank_limit or _has_marks(text):
                for number, line in block.lines():
                    self._check_line(number, line, last_filled, max_characters)
                    if not line.isspace():
                        last_filled = number
                    if NOT_TEXT in line and not keep_undecodable:
                        self.report_undecodable(number)
                    else:
                        # Files joined with `cat` have a byte-order mark on later lines too.
                        yield LineBlock(number, line.lstrip(_BOM))
                continue
            if not text.isspace():
                # The white space at the end starts on the last line that is not blank.
                final_space = text[len(text.rstrip()) :]
                last_filled = block.number + line_count - _count_lines(final_space)
            yield block

    def _check_line(self, number: int, line: str, last_filled: int, max_characters: int) -> None:
        if len(line) > max_characters:
            raise self._context.limit_error(max_characters, "characters", number)
        if line.isspace() and number - last_filled > limits.MAX_BLANK_LINES:
            raise UserError(
                f"{self._context.where(last_filled + 1)}: more than {limits.MAX_BLANK_LINES:,} blank lines "
                "follow one another.\nRemove them."
            )

    def _unchecked_line_blocks(self, newline: str | None, max_characters: int) -> Iterator[tuple[LineBlock, int]]:
        """Each block, and its number of lines. A line with NOT_TEXT or a byte-order mark is a block of its own."""
        lines_done = 0
        self._has_met_undecodable = False
        if self.encoding not in _ENCODINGS_OF_SURROGATES:
            with suppress(UnicodeDecodeError), self._open_text("strict", newline) as stream:
                while text := stream.read(_BLOCK_CHARACTERS):
                    text += stream.readline(max_characters + 1)
                    self._context.position = self.stored_position()
                    line_count = _count_lines(text)
                    block = LineBlock(lines_done + 1, text)
                    yield from _join_lines(block.lines()) if _has_marks(text) else [(block, line_count)]
                    lines_done += line_count
                return
        lines = self._decode(io.TextIOWrapper.readline, max_characters + 1, newline)
        yield from _join_lines(islice(enumerate(lines, 1), lines_done, None))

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
                        self._context.position = self.stored_position()
                        yield piece
                        pieces_done += 1
                return
            except UnicodeDecodeError:
                if errors == "replace":
                    raise

    @contextmanager
    def _open_text(self, errors: str, newline: str | None) -> Iterator[io.TextIOWrapper]:
        binary = (
            self.binary() if self._text_bytes is None else io.BufferedReader(RangeReader(self._raw, self._text_bytes))
        )
        text = io.TextIOWrapper(binary, self.encoding, errors, newline)
        try:
            yield text
        finally:
            if not text.closed:
                text.detach()  # Otherwise the wrapper would close the file when it is collected.


@contextmanager
def open_input(path: Location, context: ReadContext, piece: range | None = None) -> Iterator[InputFile]:
    """Open a file to read. A damaged archive is an error whatever data.on_error says: its loss cannot be counted."""
    try:
        with open_binary(path) as raw:
            is_named_as_archive = path.suffix.lower() in COMPRESSION_SUFFIXES
            if is_named_as_archive and len(raw.read(_MAGIC_BYTES)) < _MAGIC_BYTES:
                raise EOFError("it is too small to be an archive")
            raw.seek(0)
            yield InputFile(raw, context, piece)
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


def _has_marks(text: str) -> bool:
    return NOT_TEXT in text or _BOM in text


def _join_lines(lines: Iterator[NumberedLine]) -> Iterator[tuple[LineBlock, int]]:
    """Blocks of consecutive lines, and their numbers of lines. A line with marks stays alone."""
    pending: list[str] = []
    characters = 0
    for number, line in lines:
        stays_alone = _has_marks(line)
        if not stays_alone:
            pending.append(line)
            characters += len(line)
            first_number = number + 1 - len(pending)
        if pending and (stays_alone or characters >= _BLOCK_CHARACTERS):
            yield LineBlock(first_number, "".join(pending)), len(pending)
            pending = []
            characters = 0
        if stays_alone:
            yield LineBlock(number, line), 1
    if pending:
        yield LineBlock(first_number, "".join(pending)), len(pending)


def _count_lines(text: str) -> int:
    """The last line needs no line ending, so an empty text is one line."""
    endings = text.count("\n")
    if "\r" in text:
        endings += text.count("\r") - text.count("\r\n")
    return endings if text.endswith(("\n", "\r")) else endings + 1


def _detect_compression(magic: bytes) -> ModuleType | None:
    for pattern, module in _COMPRESSION_BY_MAGIC.items():
        if re.match(pattern, magic):
            return module
    return None
