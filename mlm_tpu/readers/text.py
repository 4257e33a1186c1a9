"""The reader of plain text: one record per line, paragraph or file."""

from collections.abc import Iterator
from itertools import dropwhile

from mlm_tpu.readers import context as limits
from mlm_tpu.readers.byte_ranges import LINE_BREAK, PARAGRAPH_BREAK
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.input_file import InputFile, LineBlock, NumberedLine
from mlm_tpu.readers.records import RecordBatch, RecordStream


def read_text(file: InputFile, context: ReadContext) -> RecordStream:
    unit = context.options.unit
    file = file.text_of_piece(PARAGRAPH_BREAK if unit == "paragraph" else LINE_BREAK)
    is_first_piece = context.first_byte == 0
    header_lines = (context.options.header or 0) if is_first_piece else 0
    if unit in (None, "line"):
        return _single_lines(file.line_blocks(), header_lines)
    lines = dropwhile(lambda numbered: numbered[0] <= header_lines, file.lines())
    return _whole_file(lines, context) if unit == "file" else _paragraphs(lines, context)


def _single_lines(blocks: Iterator[LineBlock], header_lines: int) -> Iterator[RecordBatch]:
    for block in blocks:
        first_number = max(block.number, header_lines + 1)
        lines = block.text.removesuffix("\n").split("\n")[first_number - block.number :]
        numbers = range(first_number, first_number + len(lines))
        yield RecordBatch(list(map(str.strip, lines)), numbers, [None] * len(lines), are_lines=True)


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
