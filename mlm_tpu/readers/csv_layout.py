"""The first rows of a CSV file, and the layout that is detected from them."""

import csv
import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from mlm_tpu.readers import context as limits

_QUOTED = re.compile(r'"[^"]*"?')


class CsvRow(NamedTuple):
    last_line: int  # A row with quoted line breaks spans several lines.
    cells: list[str]

    @property
    def width(self) -> int:
        return len(self.cells)

    def count_filled(self) -> int:
        """The number of cells that are not blank.

        pandas leaves the name of its index column empty, so the first cell counts if all the others do.
        """
        filled = sum(1 for cell in self.cells if cell.strip())
        only_first_is_blank = filled > 0 and filled == self.width - 1 and not self.cells[0].strip()
        return self.width if only_first_is_blank else filled


@dataclass(frozen=True)
class CsvLayout:
    """A table's delimiter, header and width."""

    delimiter: str
    rows: list[CsvRow]  # the first rows that are not blank
    header_index: int | None  # into `rows`
    width: int
    min_skipped_lines: int = 0
    has_quoting: bool = True  # Otherwise a quote is a character like any other.

    def column_names(self) -> list[str]:
        if self.header_index is None:
            return [""] * self.width
        return self.rows[self.header_index].cells

    def skipped_lines(self) -> int:
        """The number of lines above the first record."""
        if self.header_index is None:
            return self.min_skipped_lines
        return max(self.min_skipped_lines, self.rows[self.header_index].last_line)

    def sample(self) -> list[list[str]]:
        """The cells of the first rows below the header."""
        skipped_lines = self.skipped_lines()
        return [row.cells for row in self.rows if row.last_line > skipped_lines]

    def metadata(self) -> dict[str, object] | None:
        """The JSON object above the header, which files of the Observed Antibody Space have."""
        if self.header_index in (None, 0):
            return None
        try:
            value = json.loads(self.rows[0].cells[0])
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None


def has_too_many_cells(line: str, delimiter: str) -> bool:
    """Whether a line that starts a row is past the limit. It is told without making the cells."""
    if line.count(delimiter) < limits.MAX_COLUMNS:
        return False
    outside_quotes = 0
    start = 0
    for quoted in _QUOTED.finditer(line):
        outside_quotes += line.count(delimiter, start, quoted.start())
        start = quoted.end()
        if outside_quotes >= limits.MAX_COLUMNS:
            return True
    return outside_quotes + line.count(delimiter, start) >= limits.MAX_COLUMNS


def parse_rows(lines: list[str], delimiter: str) -> list[CsvRow]:
    """The rows that are not blank."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [CsvRow(reader.line_num, cells) for cells in reader]
    return [row for row in rows if row.count_filled() > 0]


def commonest_width(rows: list[CsvRow]) -> int:
    if not rows:
        return 1
    [(width, _)] = Counter(row.width for row in rows).most_common(1)
    return width


def regular_share(rows: list[CsvRow]) -> float:
    """The share of the rows that have the commonest width."""
    if not rows:
        return 0.0
    width = commonest_width(rows)
    return sum(1 for row in rows if row.width == width) / len(rows)
