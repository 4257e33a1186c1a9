"""CSV and its relatives, parsed by Python's `csv`. Every cell is a string."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import dropwhile, islice

from mlm_tpu.readers.columns import USUAL_NAMES, choose_columns, plain
from mlm_tpu.readers.context import MOST_CHARACTERS, RawRecord, ReadContext
from mlm_tpu.readers.csv_header import Layout, find_layout
from mlm_tpu.readers.input_file import InputFile

_SAMPLE_LINES = 200
csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))


def looks_like(head: str) -> bool:
    """Rows of one width, whose delimiter is not followed by a space as in prose; or a usual name alone on top."""
    lines = [line for line in head.splitlines()[:_SAMPLE_LINES] if line.strip()]
    for delimiter in ",\t;|":
        rows = list(csv.reader(lines, delimiter=delimiter))
        if any(
            len(row) > 1
            and not USUAL_NAMES.isdisjoint(map(plain, row))
            and all(len(c.split()) < 3 and c[:1] != " " for c in row)
            for row in rows[:3]
        ):
            return True
        whole = rows[:-1] if len(rows) > 2 else rows
        is_tight = all(row[0] and not row[1].startswith(" ") for row in whole if len(row) > 1)
        if len(rows) > 1 and len({*map(len, whole)}) == 1 and len(rows[0]) > 1 and is_tight:
            return True
    return False


def read(stream: InputFile, reading: ReadContext, usual: str = ",") -> Iterator[RawRecord]:
    layout = find_layout([line for _, line in islice(stream.lines("", checked=False), _SAMPLE_LINES)], reading, usual)
    if not layout.sample:
        return
    header = "no header" if not layout.skipped else f"{layout.skipped} line(s) of header"
    reading.note(f"a table of {layout.width} column(s), with {header} and the delimiter {layout.delimiter!r}")
    columns = choose_columns(layout.names, layout.sample, reading, layout.about)
    lines = dropwhile(lambda line: line[0] <= layout.skipped, stream.lines("", checked=False))
    repeated = layout.names if layout.width > 1 else None  # Files joined with `cat` repeat their header.
    for number, cells in _cells(lines, layout, reading):
        if any("\0" in cells[index] for index in columns.used):
            stream.undecodable(number)
        elif cells != repeated:
            yield from columns.rows(cells, number)


def _cells(lines: Iterator[tuple[int, str]], layout: Layout, reading: ReadContext) -> Iterator[tuple[int, list[str]]]:
    """After a bad row, reading goes on from its second line, so that a stray quote swallows no good ones."""
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        reader = csv.reader(feed(), delimiter=layout.delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                if layout.delimiter == "\t" and len(taken) > 1 < layout.width and _all_as_wide(taken, layout.width):
                    raise csv.Error("its quotes are part of the text")
                if not cells:
                    reading.counts["empty"] += 1
                elif not any(cell.strip() for cell in cells):
                    yield taken[0][0], [""] * layout.width
                elif len(cells) >= layout.width and not any(cells[layout.width :]):
                    yield taken[0][0], cells
                else:
                    raise csv.Error(f"the row has {len(cells)} cell(s), where the table has {layout.width}")
                taken.clear()
            return
        except csv.Error as error:
            (number, line), *rest = taken
            reading.require_size(sum(len(text) for _, text in taken), number)
            again.extendleft(reversed(rest))
            taken.clear()
            # Files with tabs, or with one column, are often written without any quoting.
            unquoted = [line] if layout.width == 1 else line.split("\t")
            if len(unquoted) == layout.width and (layout.delimiter == "\t" or (layout.width == 1 and not rest)):
                yield number, unquoted
            else:
                cause = "a quote is never closed" if "end of data" in str(error) else str(error)
                reading.bad(number, cause, "Check its quotes, or set data.delimiter or data.header")


def _all_as_wide(lines: list[tuple[int, str]], width: int) -> bool:
    return all(line.count("\t") + 1 == width for _, line in lines)
