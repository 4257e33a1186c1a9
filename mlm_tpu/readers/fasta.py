"""The reader of FASTA: one record per entry, as upper-case residues without gaps or a final stop."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from mlm_tpu.readers import context as limits
from mlm_tpu.readers.byte_ranges import FASTA_BREAK
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.input_file import NOT_TEXT, InputFile, LineBlock, NumberedLine
from mlm_tpu.readers.records import RecordBatch, RecordStream

_COMMENT_PREFIXES = (";", "#", "!")
# White space, GenBank's position numbers, and the end-of-file character of DOS
_REMOVE_FORMATTING = str.maketrans("", "", " \t\r\n\x1a0123456789")
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.-]")
_PLAIN_ENTRIES = re.compile(r"(?:>.*+\n[A-Z\n]*+)++")  # in which there is nothing to remove, count or report
_COLOURED_TITLE = re.compile(r"\x1b\[[\d;]*m>")
_SEQUENCE_LINE = re.compile(
    r"(?![A-Z][a-z]+\.?$)"  # not a capitalised word
    r"(\d+ +)?"  # perhaps a position number
    r"([A-Za-z*.-]{10} )*[A-Za-z*.-]+"  # residues, perhaps in blocks of ten
)
_FIRST_TITLE_WITHIN_LINES = 5
_MIN_SEQUENCE_LINE_SHARE = 0.6
_MIN_UNTITLED_SEQUENCE_LENGTH = 20  # A shorter line above the first title is taken for a remark.


@dataclass
class _Entry:
    """A title line, and the sequence lines read below it so far."""

    title: str  # without its ">"
    line_number: int
    parts: list[str] = field(default_factory=list)
    characters: int = 0


def looks_like_fasta(head: str) -> bool:
    """Whether a title comes early, and most lines below it are sequences."""
    lines = [line.strip() for line in head.splitlines() if line.strip() and not line.startswith(_COMMENT_PREFIXES)]
    for index, line in enumerate(lines[:_FIRST_TITLE_WITHIN_LINES]):
        if line.startswith(">"):
            body = [below for below in lines[index:] if not below.startswith(">")]
            sequence_lines = [below for below in body if _SEQUENCE_LINE.fullmatch(below)]
            return len(sequence_lines) > _MIN_SEQUENCE_LINE_SHARE * len(body)
    return False


def read_fasta(file: InputFile, context: ReadContext) -> RecordStream:
    # A bad byte in a title or a comment does not spoil the sequence.
    blocks = file.text_of_piece(FASTA_BREAK).line_blocks(keep_undecodable=True)
    entry: _Entry | None = None
    is_skipping = False  # from a bad line to the next title
    for item in _lines_and_plain_entries(blocks):
        if isinstance(item, RecordBatch):
            if entry and not is_skipping:
                yield _to_record(entry, context)
            entry = None  # The next line is a title.
            context.counts.update(fasta_lower_case=0, fasta_gaps=0, fasta_stops=0)
            yield item
            continue
        number, raw_line = item
        line = raw_line.strip()
        if line.startswith(">"):
            if entry and not is_skipping:
                yield _to_record(entry, context)
            entry = _Entry(line.removeprefix(">"), number)
            is_skipping = False
        elif is_skipping or not line or line.startswith(_COMMENT_PREFIXES):
            continue
        elif entry:
            # Methods of bytes are several times as fast as those of str, or a pattern.
            has_only_letters = line.isascii() and line.encode().isalpha()
            residues = line if has_only_letters else line.translate(_REMOVE_FORMATTING)
            entry.parts.append(residues)
            entry.characters += len(line)
            if entry.characters > limits.MAX_RECORD_CHARACTERS or len(entry.parts) > limits.MAX_RECORD_LINES:
                context.check_record_size(entry.characters, entry.line_number)
                context.check_limit(len(entry.parts), limits.MAX_RECORD_LINES, "lines", entry.line_number)
            invalid = None if has_only_letters else _NOT_A_RESIDUE.search(residues)
            if invalid:
                _report_invalid_residue(invalid[0], number, context)
                is_skipping = True
        elif _COLOURED_TITLE.match(line):
            context.report_bad_record(number, "the title has a terminal's colour codes", "Remove them")
            is_skipping = True
        elif len(line) >= _MIN_UNTITLED_SEQUENCE_LENGTH and _SEQUENCE_LINE.fullmatch(line):
            context.report_bad_record(
                number, "a sequence comes before any '>' line", "Add one, or set data.format=text"
            )
            is_skipping = True
    if entry and not is_skipping:
        yield _to_record(entry, context)


def _lines_and_plain_entries(blocks: Iterator[LineBlock]) -> Iterator[NumberedLine | RecordBatch]:
    """The lines, except that the whole entries within a block come as a batch if all of them are plain."""
    for block in blocks:
        text = block.text
        start = text.find("\n>") + 1
        stop = text.rfind("\n>") + 1
        if not _PLAIN_ENTRIES.fullmatch(text, start, stop):
            yield from block.lines()
            continue
        yield from LineBlock(block.number, text[:start]).lines()
        entries = [entry.partition("\n") for entry in text[start + 1 : stop - 1].split("\n>")]
        line_counts = [len(line_break) + body.count("\n") + 1 for _, line_break, body in entries]
        *numbers, next_number = accumulate(line_counts, initial=block.number + text.count("\n", 0, start))
        sequences = [body.replace("\n", "") for _, _, body in entries]
        yield RecordBatch(sequences, numbers, [_sequence_id(title) for title, _, _ in entries])
        yield from LineBlock(next_number, text[stop:]).lines()


def _report_invalid_residue(character: str, line_number: int, context: ReadContext) -> None:
    shown = "a byte that is not text" if character == NOT_TEXT else repr(character)
    context.report_bad_record(line_number, f"{shown} is not a residue")


def _to_record(entry: _Entry, context: ReadContext) -> RawRecord:
    """Normalise an entry's sequence, and count what that changes."""
    as_written = "".join(entry.parts)
    upper_case = as_written.upper()
    ungapped = upper_case.replace("-", "").replace(".", "")
    # Adding zero matters too: the presence of these keys tells that a corpus holds FASTA.
    context.counts["fasta_lower_case"] += int(upper_case != as_written)
    context.counts["fasta_gaps"] += len(upper_case) - len(ungapped)
    context.counts["fasta_stops"] += int(ungapped.endswith("*"))
    return RawRecord(ungapped.rstrip("*"), entry.line_number, _sequence_id(entry.title))


def _sequence_id(title: str) -> str:
    words = title.replace(NOT_TEXT, "\ufffd").split(maxsplit=1)
    return words[0] if words else ""
