"""The reader of plain text: one record per line, paragraph or file."""

from collections.abc import Iterator
from itertools import dropwhile

from mlm_tpu.readers import context as limits
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.input_file import InputFile, NumberedLine


def read_text(file: InputFile, context: ReadContext) -> Iterator[RawRecord]:
    header_lines = context.options.header or 0
    lines = dropwhile(lambda numbered: numbered[0] <= header_lines, file.lines())
    if context.options.unit == "file":
        return _whole_file(lines, context)
    if context.options.unit == "paragraph":
        return _paragraphs(lines, context)
    return _single_lines(lines, context)


def _single_lines(lines: Iterator[NumberedLine], context: ReadContext) -> Iterator[RawRecord]:
    for number, line in lines:
        text = line.strip()
        if text:
            yield RawRecord(text, number)
        else:
            context.counts["empty"] += 1


def _paragraphs(lines: Iterator[NumberedLine], context: ReadContext) -> Iterator[RawRecord]:
    paragraph = _MultilineRecord(context)
    for number, line in lines:
        if line.strip():
            paragraph.add(number, line)
        elif paragraph.lines:
            yield paragraph.to_record()
            paragraph = _MultilineRecord(context)
    if paragraph.lines:
        yield paragraph.to_record()


def _whole_file(lines: Iterator[NumberedLine], context: ReadContext) -> Iterator[RawRecord]:
    document = _MultilineRecord(context)
    for number, line in lines:
        document.add(number, line)
    yield document.to_record()


class _MultilineRecord:
    """The lines of one record so far. Its size is checked as it grows, before it can exhaust the memory."""

    def __init__(self, context: ReadContext) -> None:
        self.lines: list[str] = []
        self._context = context
        self._first_line = 1
        self._characters = 0

    def add(self, number: int, line: str) -> None:
        if not self.lines:
            self._first_line = number
        self.lines.append(line)
        self._characters += len(line)
        if self._characters > limits.MAX_RECORD_CHARACTERS or len(self.lines) > limits.MAX_RECORD_LINES:
            self._context.check_record_size(self._characters, self._first_line)
            self._context.check_limit(len(self.lines), limits.MAX_RECORD_LINES, "lines", self._first_line)

    def to_record(self) -> RawRecord:
        return RawRecord("".join(self.lines).strip(), self._first_line)
