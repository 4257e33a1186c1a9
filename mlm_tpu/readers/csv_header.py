"""Finding the header among the first rows of a CSV file."""

import re
from typing import NamedTuple

from mlm_tpu.errors import UserError
from mlm_tpu.readers.columns import NUMBER, is_usual_name, name_matches
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.csv_layout import CsvLayout, CsvRow, commonest_width, regular_share

MIN_REGULAR_SHARE = 0.8  # of rows with one width, for them to count as a table
_HEADER_WITHIN_ROWS = 20
_MAX_ROWS_ABOVE_SINGLE_COLUMN = 3
_MAX_SHOWN_ROW_LENGTH = 80
_COLUMN_NAME = re.compile(
    r"(?![A-Z*.-]{8,}$)"  # not a protein sequence
    r"[^\W\d][\w.#%()/:-]{0,39}"  # a word that does not start with a digit
    r"( [\w#%()/-]{1,20}){0,2}"  # and at most two more
)

RowsByDelimiter = dict[str, list[CsvRow]]  # the same lines, parsed with each candidate delimiter in order of preference


class _HeaderRank(NamedTuple):
    """The evidence that a row is the header, strongest first. The greatest rank wins."""

    has_configured_name: bool
    fits_rows_below: bool
    has_only_titles_above: bool
    filled_cells: int
    earliness: int


def find_header_by_name(candidates: RowsByDelimiter, configured: list[str], skipped_lines: int) -> CsvLayout | None:
    """The layout whose header has a configured name, or a usual name."""
    best_layout = None
    best_rank = None
    for delimiter, rows in candidates.items():
        for index, row in enumerate(rows[:_HEADER_WITHIN_ROWS]):
            rank = _rank_named_header(rows, index, configured, skipped_lines)
            if rank is None:
                continue
            if best_rank is None or rank > best_rank:
                best_rank = rank
                best_layout = CsvLayout(delimiter, rows, index, row.width, skipped_lines)
    return best_layout


def find_header_by_shape(candidates: RowsByDelimiter, context: ReadContext) -> CsvLayout | None:
    """The layout whose header has several cells that look like names, above cells that do not."""
    for delimiter, rows in candidates.items():
        for index, row in enumerate(rows[:_HEADER_WITHIN_ROWS]):
            if not _is_shaped_like_header(rows, index):
                continue
            rows_below = rows[index + 1 :]
            if rows_below and not stands_out(row, rows_below):
                raise ambiguous_header_error(row, context)
            return CsvLayout(delimiter, rows, index, row.width)
    return None


def stands_out(row: CsvRow, rows_below: list[CsvRow]) -> bool:
    """Whether some cell of the row looks like a name, and most cells under it do not."""
    for column, cell in enumerate(row.cells):
        if not _looks_like_name(cell):
            continue
        cells_below = [other.cells[column] for other in rows_below if column < other.width]
        names_below = sum(1 for other in cells_below if _looks_like_name(other))
        if names_below < len(rows_below) / 2:
            return True
    return False


def ambiguous_header_error(row: CsvRow, context: ReadContext) -> UserError:
    shown = ", ".join(row.cells)[:_MAX_SHOWN_ROW_LENGTH]
    return UserError(
        f"{context.where(row.last_line)}: {shown!r} may be a header or a record.\n"
        f"Set data.header={row.last_line} if it is a header, or data.header=0 if there is none."
    )


def _rank_named_header(rows: list[CsvRow], index: int, configured: list[str], skipped_lines: int) -> _HeaderRank | None:
    """The rank of a row as a header with a known name, or None if it cannot be one."""
    row = rows[index]
    has_configured_name = any(name_matches(cell, name) for cell in row.cells for name in configured)
    if not has_configured_name and not _is_usual_header(row, skipped_lines):
        return None
    rank = _HeaderRank(
        has_configured_name=has_configured_name,
        fits_rows_below=_fits_rows_below(rows, index),
        has_only_titles_above=_has_only_titles_above(rows, index),
        filled_cells=row.count_filled(),
        earliness=-index,
    )
    is_certain = rank.has_configured_name and rank.fits_rows_below and rank.filled_cells > 1
    return rank if is_certain or rank.has_only_titles_above else None


def _is_usual_header(row: CsvRow, skipped_lines: int) -> bool:
    # The header may come right after the skipped lines, as when data.header counts only a metadata line.
    is_too_low = skipped_lines > 0 and row.last_line > skipped_lines + 1
    has_usual_name = any(is_usual_name(cell) for cell in row.cells)
    has_number = any(NUMBER.fullmatch(cell) for cell in row.cells)
    return has_usual_name and not has_number and not is_too_low


def _is_shaped_like_header(rows: list[CsvRow], index: int) -> bool:
    row = rows[index]
    rows_below = rows[index + 1 :]
    if not _is_row_of_names(row):
        return False
    if not _has_only_titles_above(rows, index) or not _fits_rows_below(rows, index):
        return False
    if rows_below and _is_numbered_like(row, rows_below[0]):
        return False
    heads_regular_table = regular_share(rows_below) >= MIN_REGULAR_SHARE and len(rows_below) >= index
    has_one_word_names = not any(" " in cell.strip() for cell in row.cells)
    return heads_regular_table or (index == 0 and has_one_word_names)


def _is_row_of_names(row: CsvRow) -> bool:
    """Whether the row has several cells that all look like names, except for at most one blank."""
    names = [cell for cell in row.cells if cell.strip()]
    if row.width < 2 or len(names) < row.width - 1:
        return False
    is_padded_title = len(names) == 1 and row.cells[0] != ""
    return not is_padded_title and all(_looks_like_name(name) for name in names)


def _looks_like_name(cell: str) -> bool:
    return _COLUMN_NAME.fullmatch(cell.strip()) is not None


def _has_only_titles_above(rows: list[CsvRow], index: int) -> bool:
    """Whether all rows above this one may be titles, comments or metadata."""
    row = rows[index]
    if row.width == 1:
        return index <= _MAX_ROWS_ABOVE_SINGLE_COLUMN
    return all(_may_be_title(above, row) for above in rows[:index])


def _may_be_title(row: CsvRow, header: CsvRow) -> bool:
    is_comment = row.cells[0].startswith("#")
    return is_comment or row.width != header.width or row.count_filled() < header.count_filled()


def _fits_rows_below(rows: list[CsvRow], index: int) -> bool:
    rows_below = rows[index + 1 :]
    return not rows_below or commonest_width(rows_below) == rows[index].width


def _is_numbered_like(row: CsvRow, next_row: CsvRow) -> bool:
    """Whether some cell differs from the one below it only in its numbers, as "doc1" does from "doc2"."""
    for cell, cell_below in zip(row.cells, next_row.cells, strict=False):
        if re.search(r"\d", cell) and _mask_numbers(cell) == _mask_numbers(cell_below):
            return True
    return False


def _mask_numbers(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)
