"""Finding a table's delimiter and header in its first lines. What cannot be told is refused."""

import csv
import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from mlm_tpu.errors import UserError
from mlm_tpu.readers.columns import NUMBER, USUAL_NAMES, is_named, plain
from mlm_tpu.readers.context import ReadContext

_DELIMITERS = ",\t;|"
_MOST_ABOVE_HEADER, _MOST_ABOVE_ONE_COLUMN = 20, 3
_NAME = re.compile(r"(?![A-Z*.-]{8,}$)[^\W\d][\w.#%()/:-]{0,39}( [\w#%()/-]{1,20}){0,2}")


class Line(NamedTuple):
    end: int  # the number of the row's last line
    cells: list[str]

    @property
    def filled(self) -> int:
        """pandas leaves the name of its first column empty, so that cell counts if all the others do."""
        count = sum(bool(cell.strip()) for cell in self.cells)
        return count + (0 < count == len(self.cells) - 1 and not self.cells[0].strip())


@dataclass(frozen=True)
class Layout:
    delimiter: str
    rows: list[Line]  # the first that are not blank
    header: int | None  # among those rows
    width: int
    least_skipped: int = 0

    @property
    def names(self) -> list[str]:
        return [""] * self.width if self.header is None else self.rows[self.header].cells

    @property
    def skipped(self) -> int:
        """The lines above the first record."""
        return max(self.least_skipped, 0 if self.header is None else self.rows[self.header].end)

    @property
    def sample(self) -> list[list[str]]:
        return [row.cells for row in self.rows if row.end > self.skipped]

    @property
    def about(self) -> dict[str, object] | None:
        """A JSON object above the header, as units of the Observed Antibody Space have."""
        with suppress(ValueError):
            if self.header and isinstance(found := json.loads(self.rows[0].cells[0]), dict):
                return found
        return None


def find_layout(lines: list[str], reading: ReadContext, usual: str) -> Layout:
    """`usual` is the delimiter that the file's name suggests."""
    options, declared = reading.options, re.fullmatch(r'"?sep=(.)"?\s*', lines[0] if lines else "")  # Excel's
    delimiters = options.delimiter or (declared[1] if declared else dict.fromkeys(usual + _DELIMITERS))
    tables = {delimiter: _parse(["", *lines[1:]] if declared else lines, delimiter) for delimiter in delimiters}
    wanted = [name for name in options.columns if isinstance(name, str)]
    above = max(options.header or 0, bool(declared))

    if options.header != 0 and (named := _named_header(tables, wanted, above)):
        return named
    if options.header is None and (guessed := _unnamed_header(tables, reading)):
        return guessed
    delimiter, rows, width = _without_names(tables, above, is_told=bool(options.delimiter or any(options.columns)))
    if options.header:
        header = [index for index, row in enumerate(rows) if row.end <= above and len(row.cells) == width]
        return Layout(delimiter, rows, header[-1] if header else None, width, above)
    is_spaced = not re.search(rf"{re.escape(delimiter)}\S", "".join(lines))
    if width > 1 and delimiter in ",;" and is_spaced and not (options.delimiter or options.columns):
        raise UserError(
            f"{reading.file} may be prose, or a table without a header.\n"
            "Set data.format=text, or data.column to a number."
        )
    if options.header is None and width == 1 and not wanted and len(rows) > 1:
        first = rows[0].cells[0].strip()
        if " " not in first and len(rows[0].cells) == 1 and _stands_out(rows[0], rows[1:]):
            raise _unclear_header(rows[0], reading)
    return Layout(delimiter, rows, None, width, above)


def _parse(lines: list[str], delimiter: str) -> list[Line]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [row for cells in reader if (row := Line(reader.line_num, cells)).filled]


def _usual_width(rows: list[Line]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    width, count = Counter(len(row.cells) for row in rows).most_common(1)[0] if rows else (1, 0)
    return width, count / max(len(rows), 1)


def _may_head(rows: list[Line], index: int) -> bool:
    """Whether all above this row may be titles or metadata, which fill fewer cells than a record."""
    row = rows[index]
    if len(row.cells) == 1:
        return index <= _MOST_ABOVE_ONE_COLUMN
    return all(
        other.cells[0].startswith("#") or len(other.cells) != len(row.cells) or other.filled < row.filled
        for other in rows[:index]
    )


def _fits(rows: list[Line], index: int) -> bool:
    return len(rows) == index + 1 or _usual_width(rows[index + 1 :])[0] == len(rows[index].cells)


def _named_header(tables: dict[str, list[Line]], wanted: list[str], above: int) -> Layout | None:
    """The row with the column that the user has named, or with a usual name."""
    found = []
    for delimiter, rows in tables.items():
        for index, row in enumerate(rows[:_MOST_ABOVE_HEADER]):
            is_wanted = any(is_named(cell, name) for cell in row.cells for name in wanted)
            is_usual = any(plain(cell) in USUAL_NAMES for cell in row.cells) and not any(
                map(NUMBER.fullmatch, row.cells)
            )
            # A named header is taken even below the lines that the user has counted, as under a metadata line.
            if is_wanted or (is_usual and row.end <= (above or row.end) + 1):
                is_sure = is_wanted and row.filled > 1 and _fits(rows, index)
                if is_sure or _may_head(rows, index):
                    rank = is_wanted, _fits(rows, index), _may_head(rows, index), row.filled, -index
                    found.append((rank, Layout(delimiter, rows, index, len(row.cells), above)))
    return max(found, key=lambda item: item[0])[1] if found else None


def _unnamed_header(tables: dict[str, list[Line]], reading: ReadContext) -> Layout | None:
    """A row of several cells that look like names, above cells that do not."""
    for delimiter, rows in tables.items():
        for index, row in enumerate(rows[:_MOST_ABOVE_HEADER]):
            names, below = [cell.strip() for cell in row.cells if cell.strip()], rows[index + 1 :]
            if len(row.cells) < 2 or not all(map(_NAME.fullmatch, names)) or not _may_head(rows, index):
                continue
            if len(names) < max(len(row.cells) - 1, 1 + bool(row.cells[0])) or _is_numbered_like(row, below):
                continue
            is_regular = _fits(rows, index) and _usual_width(below)[1] >= 0.8 and len(below) >= index
            if is_regular or (index == 0 and not any(" " in name for name in names) and _fits(rows, index)):
                if below and not _stands_out(row, below):
                    raise _unclear_header(row, reading)
                return Layout(delimiter, rows, index, len(row.cells))
    return None


def _stands_out(row: Line, below: list[Line]) -> bool:
    """Whether some cell is a name, and most of those under it are not."""
    return any(
        _NAME.fullmatch(cell.strip())
        and 2 * sum(bool(_NAME.fullmatch("".join(other.cells[index : index + 1]).strip())) for other in below)
        < len(below)
        for index, cell in enumerate(row.cells)
    )


def _is_numbered_like(row: Line, below: list[Line]) -> bool:
    """As "doc1" is above "doc2"."""
    pairs = zip(row.cells, below[0].cells if below else (), strict=False)
    return any(re.search(r"\d", a) and re.sub(r"\d+", "0", a) == re.sub(r"\d+", "0", b) for a, b in pairs)


def _without_names(tables: dict[str, list[Line]], above: int, *, is_told: bool) -> tuple[str, list[Line], int]:
    """The delimiter that gives the rows one width, or else a single column."""
    for delimiter, rows in tables.items():
        records = [row for row in rows if row.end > above]
        width, share = _usual_width(records)
        is_prose = delimiter in ",;" and all(" " in cell for row in records for cell in row.cells[:1]) and share < 1
        if width > 1 and (is_told or (share >= 0.8 and not is_prose)):
            return delimiter, rows, width
    return *next(iter(tables.items())), 1


def _unclear_header(row: Line, reading: ReadContext) -> UserError:
    return UserError(
        f"{reading.where(row.end)}: {', '.join(row.cells)[:80]!r} may be a header or a record.\n"
        f"Set data.header={row.end} if it is a header, and data.header=0 if there is none."
    )
