"""The reader of CSV and TSV, built on Python's `csv`. Every cell is a string."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from mlm_tpu.readers import context as limits
from mlm_tpu.readers.columns import ColumnSelection, select_columns
from mlm_tpu.readers.context import MAX_RECORD_CHARACTERS, ReadContext
from mlm_tpu.readers.csv_detection import detect_layout, is_unquoted_tsv, sample_lines
from mlm_tpu.readers.csv_layout import CsvLayout, has_too_many_cells
from mlm_tpu.readers.input_file import NOT_TEXT, InputFile, LineBlock, NumberedLine
from mlm_tpu.readers.records import RecordBatch, RecordStream
from mlm_tpu.readers.table import PlacedCells, Table

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))

_NumberedCells = tuple[int, list[str]]  # a row, and the number of its first line


def read_csv(file: InputFile, context: ReadContext, default_delimiter: str = ",") -> RecordStream:
    layout = detect_layout(_first_lines(file), default_delimiter, context)
    sample = layout.sample()
    if not sample:
        return
    _note_layout(layout, context)
    names = layout.column_names()
    selection = select_columns(names, sample, context, layout.metadata())
    used_columns = selection.used_columns

    blocks = _blocks(file)
    lines = _RewindableLines(blocks, layout, context)
    for block in blocks:
        batch = _plain_rows(block, layout, selection)
        if batch:
            yield batch
            continue
        lines.start_at(block)
        for number, cells in _usable_rows(_parse_body(lines, layout, context), layout, used_columns, file):
            yield from selection.records(cells, number)


def read_tsv(file: InputFile, context: ReadContext) -> RecordStream:
    return read_csv(file, context, default_delimiter="\t")


def csv_table(file: InputFile, context: ReadContext, default_delimiter: str = ",") -> Table | None:
    first_lines = _first_lines(file)
    if context.options.delimiter in (None, "\t") and is_unquoted_tsv(first_lines):
        # As in GLUE. Such quotes would join the rows that detection goes by.
        without_quotes = [line.replace('"', "'") for line in first_lines]
        layout = replace(detect_layout(without_quotes, "\t", context), has_quoting=False)
    else:
        layout = detect_layout(first_lines, default_delimiter, context)
    if not layout.sample():
        return None
    _note_layout(layout, context)

    def read(columns: list[int]) -> Iterator[PlacedCells]:
        blocks = _blocks(file)
        lines = _RewindableLines(blocks, layout, context)
        for block in blocks:
            lines.start_at(block)
            for number, cells in _usable_rows(_parse_body(lines, layout, context), layout, columns, file):
                yield number, [cells[index] for index in columns]

    return Table(layout.column_names(), layout.sample(), read, metadata=layout.metadata(), spells_lists=True)


def tsv_table(file: InputFile, context: ReadContext) -> Table | None:
    return csv_table(file, context, default_delimiter="\t")


def _first_lines(file: InputFile) -> list[str]:
    return sample_lines(line for block in _blocks(file) for line in block.split())


def _usable_rows(
    rows: Iterator[_NumberedCells], layout: CsvLayout, used_columns: list[int], file: InputFile
) -> Iterator[_NumberedCells]:
    names = layout.column_names()
    for number, cells in rows:
        is_repeated_header = layout.width > 1 and cells == names  # as in files joined with `cat`
        if any(NOT_TEXT in cells[index] for index in used_columns):
            file.report_undecodable(number)
        elif not is_repeated_header:
            yield number, cells


def _blocks(file: InputFile) -> Iterator[LineBlock]:
    # Quoted line breaks stay as they are, and a bad byte matters only in a column that is used.
    return file.line_blocks(newline="", keep_undecodable=True, max_characters=limits.MAX_CSV_ROW_CHARACTERS)


def _reader(lines: Iterable[str], layout: CsvLayout) -> Iterator[list[str]]:
    quote = '"' if layout.has_quoting else None
    return csv.reader(lines, delimiter=layout.delimiter, quotechar=quote, skipinitialspace=True, strict=True)


def _plain_rows(block: LineBlock, layout: CsvLayout, selection: ColumnSelection) -> RecordBatch | None:
    """The records of a block in which each line is a full row below the header. None for any other block."""
    if block.number <= layout.skipped_lines() or NOT_TEXT in block.text or len(block.text) >= limits.MAX_COLUMNS:
        return None
    lines = block.split()
    try:
        rows = list(_reader(lines, layout))
    except csv.Error:
        return None
    if len(rows) < len(lines) or set(map(len, rows)) != {layout.width} or layout.column_names() in rows:
        return None
    cells = {index: [row[index] for row in rows] for index in selection.used_columns}
    may_have_blank_rows = not all(map(str.strip, cells[selection.text_columns[0]]))
    if may_have_blank_rows and not all(any(map(str.strip, row)) for row in rows):
        return None
    return selection.batch(cells, range(block.number, block.number + len(rows)))


def _note_layout(layout: CsvLayout, context: ReadContext) -> None:
    skipped_lines = layout.skipped_lines()
    if not skipped_lines:
        context.detected.first_row_line = layout.rows[0].last_line
    if layout.header_index is not None:
        context.detected.header_line = skipped_lines
    header = f"{skipped_lines} line(s) of header" if skipped_lines else "no header"
    context.add_note(f"a table of {layout.width} column(s), with {header} and the delimiter {layout.delimiter!r}")


class _RewindableLines:
    """The input of `csv.reader`. It remembers the lines of the current row, so that they can be parsed again.

    It gives the lines of one block, and goes on into the next only to finish a row.
    """

    def __init__(self, blocks: Iterator[LineBlock], layout: CsvLayout, context: ReadContext) -> None:
        self.current_row: list[NumberedLine] = []
        self._blocks = blocks
        self._lines: Iterator[NumberedLine] = iter(())
        self._delimiter = layout.delimiter
        self._skipped_lines = layout.skipped_lines()
        self._context = context
        self._row_characters = 0
        self._rewound: deque[NumberedLine] = deque()

    def start_at(self, block: LineBlock) -> None:
        self._lines = self._lines_from(block)

    def _lines_from(self, first_block: LineBlock) -> Iterator[NumberedLine]:
        for block in chain([first_block], self._blocks):
            yield from islice(block.lines(), max(self._skipped_lines + 1 - block.number, 0), None)
            if not self.current_row:
                return

    def __iter__(self) -> Iterator[str]:
        while self._rewound:
            numbered = self._rewound.popleft()
            self.current_row.append(numbered)
            yield numbered[1]
        max_columns = limits.MAX_COLUMNS
        for numbered in self._lines:
            number, line = numbered
            if self.current_row:
                self._check_continuation(line)
            elif len(line) >= max_columns and has_too_many_cells(line, self._delimiter):
                raise self._context.limit_error(max_columns, "columns", number)
            self.current_row.append(numbered)
            yield line

    def _check_continuation(self, line: str) -> None:
        number, first_line = self.current_row[0]
        if len(self.current_row) == 1:
            self._row_characters = len(first_line)
        self._row_characters += len(line)
        if self._row_characters > limits.MAX_CSV_ROW_CHARACTERS or len(self.current_row) >= limits.MAX_CSV_ROW_LINES:
            self._context.check_limit(self._row_characters, limits.MAX_CSV_ROW_CHARACTERS, "characters", number)
            self._context.check_limit(len(self.current_row) + 1, limits.MAX_CSV_ROW_LINES, "lines", number)

    def accept_row(self) -> None:
        self.current_row.clear()

    def reject_row(self) -> list[NumberedLine]:
        """Return the lines of the current row. The next iteration starts at the second of them."""
        rejected = self.current_row
        self.current_row = []
        self._row_characters = 0
        self._rewound.extendleft(reversed(rejected[1:]))
        return rejected


def _parse_body(lines: _RewindableLines, layout: CsvLayout, context: ReadContext) -> Iterator[_NumberedCells]:
    """The table's rows. After a bad row, parsing resumes at its second line: a stray quote swallows no good rows."""
    while True:
        try:
            yield from _parse_until_error(lines, layout, context)
            return
        except csv.Error as error:
            rejected = lines.reject_row()
            number, _ = rejected[0]
            cells = _split_without_quoting(rejected, layout)
            if cells is None:
                cause = "a quote is never closed" if "end of data" in str(error) else str(error)
                context.report_bad_record(number, cause, "Check its quotes, or set data.delimiter or data.header")
            else:
                yield number, cells


def _parse_until_error(lines: _RewindableLines, layout: CsvLayout, context: ReadContext) -> Iterator[_NumberedCells]:
    """The rows up to the first bad one, for which it raises `csv.Error`."""
    width = layout.width
    for cells in _reader(lines, layout):
        number, _ = lines.current_row[0]
        spans_lines = len(lines.current_row) > 1
        if spans_lines and _are_separate_tsv_rows(lines.current_row, layout):
            raise csv.Error("its quotes are part of the text")

        if not cells:
            context.counts["empty"] += 1
        elif not any(map(str.strip, cells)):
            yield number, [""] * width
        elif len(cells) < width or any(cells[width:]):  # Empty cells beyond the last column do no harm.
            raise csv.Error(f"the row has {len(cells)} cell(s), but the table has {width}")
        else:
            yield number, cells
        lines.accept_row()


def _are_separate_tsv_rows(lines: list[NumberedLine], layout: CsvLayout) -> bool:
    """Whether each of the lines that quotes seem to join is a complete row by itself."""
    if layout.delimiter != "\t" or layout.width == 1:
        return False
    return all(line.count("\t") + 1 == layout.width for _, line in lines)


def _split_without_quoting(rejected: list[NumberedLine], layout: CsvLayout) -> list[str] | None:
    """The cells of a rejected row's first line if its quotes are plain text, or None if that gives no row either.

    Files with tabs, or with one column, are often written without any quoting.
    """
    _, line = rejected[0]
    is_tsv = layout.delimiter == "\t"
    if layout.width == 1:
        return [line] if is_tsv or len(rejected) == 1 else None
    cells = line.split("\t")
    return cells if is_tsv and len(cells) == layout.width else None
