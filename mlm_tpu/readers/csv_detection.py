"""Detecting from a file's first lines whether it is CSV, and with which layout. An ambiguous file is refused."""

import csv
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.errors import UserError
from mlm_tpu.readers import context as limits
from mlm_tpu.readers.columns import configured_columns, configured_names, is_usual_name
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.csv_header import (
    MIN_REGULAR_SHARE,
    RowsByDelimiter,
    ambiguous_header_error,
    find_header_by_name,
    find_header_by_shape,
    stands_out,
)
from mlm_tpu.readers.csv_layout import CsvLayout, CsvRow, commonest_width, has_too_many_cells, parse_rows, regular_share

SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 1 << 26
_SAMPLE_CELLS = 1 << 21
_DELIMITERS = ",\t;|"
_PROSE_PUNCTUATION = ",;"
_QUOTED_CELL = re.compile(r'"(?:""|\\"(?!$)|[^"])*+"')
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*')


def looks_like_csv(head: str) -> bool:
    """Whether some delimiter gives the text a usual header, or the shape of a table."""
    for rows in _split_in_each_way(head):
        has_usual_header = any(_looks_like_usual_header(cells) for cells in rows[:3])
        if has_usual_header or _looks_like_table(rows):
            return True
    return False


def has_usual_header(head: str) -> bool:
    """Whether an early line has a usual column name, and most lines below it have as many cells or more."""
    for rows in _split_in_each_way(head):
        for index, cells in enumerate(rows[:3]):
            below = rows[index + 1 :]
            fitting = sum(len(other) >= len(cells) for other in below)
            if _looks_like_usual_header(cells) and 2 * fitting > len(below):
                return True
    return False


def _split_in_each_way(head: str) -> list[list[list[str]]]:
    """The rows of the first lines, under each delimiter."""
    lines = [line for line in head.splitlines()[:SAMPLE_LINES] if line.strip()]
    return [list(csv.reader(lines, delimiter=delimiter)) for delimiter in _DELIMITERS]


def _looks_like_usual_header(cells: list[str]) -> bool:
    has_usual_name = any(is_usual_name(cell) for cell in cells)
    has_prose = any(len(cell.split()) > 2 or cell.startswith(" ") for cell in cells)
    return len(cells) > 1 and has_usual_name and not has_prose


def _looks_like_table(rows: list[list[str]]) -> bool:
    """Whether the rows have one width, and no space after their first delimiter as prose would."""
    if len(rows) < 2 or len(rows[0]) < 2:
        return False
    complete_rows = rows[:-1] if len(rows) > 2 else rows  # The head may end in the middle of a row.
    if any(len(cells) != len(rows[0]) for cells in complete_rows):
        return False
    return all(cells[0] and not cells[1].startswith(" ") for cells in complete_rows)


def is_unquoted_tsv(lines: list[str]) -> bool:
    """Whether each line is a row of cells between tabs, and most quotes stand where quoting would put none."""
    rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    widths = {len(cells) for cells in rows}
    if len(widths) != 1 or widths == {1}:
        return False
    with_quotes = [cell.strip() for cells in rows for cell in cells if '"' in cell]
    quoted = sum(1 for cell in with_quotes if _QUOTED_CELL.fullmatch(cell))
    return 2 * quoted < len(with_quotes)


def sample_lines(lines: Iterable[str]) -> list[str]:
    """The first lines of a table. There are fewer of very long ones."""
    sample = []
    characters = 0
    cells = 0
    for line in islice(lines, SAMPLE_LINES):
        sample.append(line)
        characters += len(line)
        cells += max(line.count(delimiter) for delimiter in _DELIMITERS)
        if characters > _SAMPLE_CHARACTERS or cells > _SAMPLE_CELLS:
            break
    return sample


def detect_layout(lines: list[str], default_delimiter: str, context: ReadContext) -> CsvLayout:
    """The layout of a table that starts with `lines`. `default_delimiter` is the one that the file's name suggests."""
    options = context.options
    skipped_lines = options.header or 0
    delimiters = default_delimiter + _DELIMITERS
    table_lines = lines

    declaration = _EXCEL_DELIMITER_LINE.fullmatch(lines[0]) if lines else None
    if declaration:
        delimiters = declaration[1]
        skipped_lines = max(skipped_lines, 1)
        table_lines = ["", *lines[1:]]  # The blank keeps the line numbers.
    if options.delimiter:
        delimiters = options.delimiter

    usable = list(dict.fromkeys(delimiters))
    for number, line in enumerate(table_lines, 1):
        # A very long cell may hold any number of another delimiter than the table's.
        too_frequent = [delimiter for delimiter in usable if has_too_many_cells(line, delimiter)]
        usable = [delimiter for delimiter in usable if delimiter not in too_frequent]
        if too_frequent and not any(delimiter in line for delimiter in usable):
            raise context.limit_error(limits.MAX_COLUMNS, "columns", number)
    candidates = {delimiter: parse_rows(table_lines, delimiter) for delimiter in usable}
    return _choose_layout(lines, candidates, skipped_lines, context)


def _choose_layout(
    lines: list[str], candidates: RowsByDelimiter, skipped_lines: int, context: ReadContext
) -> CsvLayout:
    options = context.options
    if options.header != 0:
        layout = find_header_by_name(candidates, configured_names(options), skipped_lines)
        if layout:
            return layout
    if options.header is None:
        layout = find_header_by_shape(candidates, context)
        if layout:
            return layout

    delimiter, width = _choose_delimiter(candidates, skipped_lines, options)
    rows = candidates[delimiter]
    if options.header:
        header_index = _last_skipped_row(rows, width, skipped_lines)
        return CsvLayout(delimiter, rows, header_index, width, skipped_lines)
    layout = CsvLayout(delimiter, rows, None, width, skipped_lines)
    header_index = _row_with_numeric_name(layout, options)
    if header_index is not None:
        return replace(layout, header_index=header_index)
    if width > 1:
        _refuse_possible_prose(lines, delimiter, context)
    else:
        _refuse_possible_header(rows, context)
    return layout


def _row_with_numeric_name(layout: CsvLayout, options: ReadingOptions) -> int | None:
    """The index of the table's first row, if it has a configured number that is past the last column."""
    names = {
        str(column) for column in configured_columns(options) if isinstance(column, int) and column >= layout.width
    }
    for index, row in enumerate(layout.rows):
        if row.width == layout.width:
            has_name = any(cell.strip() in names for cell in row.cells)
            return index if has_name and options.header is None else None
    return None


def _choose_delimiter(candidates: RowsByDelimiter, skipped_lines: int, options: ReadingOptions) -> tuple[str, int]:
    """The first delimiter that gives the rows one width, and that width. Failing that, the table has one column."""
    # Column 0 does not count, since a single column has it too.
    expects_several_columns = bool(options.delimiter) or any(configured_columns(options))
    for delimiter, rows in candidates.items():
        body = [row for row in rows if row.last_line > skipped_lines]
        width = commonest_width(body)
        if width > 1 and (expects_several_columns or _is_regular_table(body, delimiter)):
            return delimiter, width
    preferred_delimiter = next(iter(candidates))
    return preferred_delimiter, 1


def _is_regular_table(rows: list[CsvRow], delimiter: str) -> bool:
    share = regular_share(rows)
    starts_with_phrases = all(" " in row.cells[0] for row in rows)
    is_prose = delimiter in _PROSE_PUNCTUATION and starts_with_phrases and share < 1
    return share >= MIN_REGULAR_SHARE and not is_prose


def _last_skipped_row(rows: list[CsvRow], width: int, skipped_lines: int) -> int | None:
    """The index of the last row within the skipped lines that is as wide as the table."""
    indices = [index for index, row in enumerate(rows) if row.last_line <= skipped_lines and row.width == width]
    return indices[-1] if indices else None


def _refuse_possible_prose(lines: list[str], delimiter: str, context: ReadContext) -> None:
    """Refuse a table without a header whose delimiter may as well be punctuation."""
    is_configured_as_table = context.options.delimiter or configured_columns(context.options)
    if is_configured_as_table or delimiter not in _PROSE_PUNCTUATION:
        return
    is_always_followed_by_space = not re.search(rf"{re.escape(delimiter)}\S", "".join(lines))
    if is_always_followed_by_space:
        raise UserError(
            f"{context.file} may be prose, or a table without a header.\n"
            "Set data.format=text, or set data.column to a number."
        )


def _refuse_possible_header(rows: list[CsvRow], context: ReadContext) -> None:
    """Refuse a single column whose first row may be its name."""
    options = context.options
    if options.header is not None or configured_names(options) or len(rows) < 2:
        return
    first_row = rows[0]
    is_one_word = first_row.width == 1 and " " not in first_row.cells[0].strip()
    if is_one_word and stands_out(first_row, rows[1:]):
        raise ambiguous_header_error(first_row, context)
