"""Whether the first row of a table, in which no header was found, is unlike the rows below it."""

import re
from collections.abc import Sequence

from mlm_tpu.readers.columns import NUMBER

_MISSING = {"", "na", "n/a", "nan", "null", "none", "-", ".", "?", "inf", "-inf"}
_YEAR = re.compile(r"(19|20)\d\d")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
_MAX_NAME_WORDS = 3
_MAX_JUDGED_COLUMNS = 1000


def may_be_header(rows: Sequence[Sequence[str | None]], text_columns: list[int]) -> bool:
    first_row = [(cell or "").strip() for cell in rows[0][:_MAX_JUDGED_COLUMNS]]
    if len(rows) < 2:
        return False
    if len(first_row) > 1 and _counts_columns(first_row):
        return True
    # In `1,Great product`, the label shows that a short text is a record.
    has_a_label = any(
        cell and any(row[index : index + 1] == rows[0][index : index + 1] for row in rows[1:])
        for index, cell in enumerate(first_row)
        if index not in text_columns
    )
    years = 0
    for index, cell in enumerate(first_row):
        below = [(row[index] or "").strip() for row in rows[1:] if index < len(row)]
        below = [other for other in below if other.lower() not in _MISSING]
        if cell.lower() in _MISSING or not below:
            continue
        if _stands_above_numbers(cell, below):
            return True
        if index in text_columns and not has_a_label and _stands_above_records(cell, below):
            return True
        years += bool(_YEAR.fullmatch(cell)) and not any(_YEAR.fullmatch(other) for other in below)
    return years > 1


def _counts_columns(row: list[str]) -> bool:
    """Whether it is 0, 1, 2 and so on, as pandas names columns that have no names."""
    names = row if row[0] else row[1:]
    return names == [str(number) for number in range(len(names))]


def _stands_above_numbers(cell: str, below: list[str]) -> bool:
    if cell.isdecimal():  # such as a dose above measurements
        return len(below) > 1 and all(_FRACTION.fullmatch(other) for other in below)
    return not _is_number(cell) and all(_is_number(other) for other in below)


def _stands_above_records(cell: str, below: list[str]) -> bool:
    if len(below) < 2:
        return False
    if cell.isdecimal():
        return not any(_is_number(other) for other in below)
    is_name = len(cell.split()) <= _MAX_NAME_WORDS and cell[-1].isalnum()
    above_capitals = not cell.isupper() and all(other.isupper() for other in below)
    above_long_text = all(len(other) > 3 * len(cell) for other in below) and not cell.isupper()
    return is_name and (above_capitals or above_long_text)


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or _FRACTION.fullmatch(cell) or re.fullmatch(r"[-+]?\d+[eE][-+]?\d+", cell))
