"""The texts that a caller hands to a loaded model, as lists that the readers of files would give."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mlm_tpu.errors import UserError
from mlm_tpu.readers.rows import Cell


def as_texts(records: Iterable[Any]) -> list[str]:
    """None and NaN are empty, as in a file."""
    if isinstance(records, str):
        return [records]
    _refuse_table(records)
    return [_as_text(record, number) for number, record in enumerate(records, 1)]


def as_texts_or_words(records: Iterable[Any]) -> list[Cell]:
    """As `as_texts`, but a record may also be a list, a tuple or an array of words."""
    if isinstance(records, str):
        return [records]
    _refuse_table(records)
    return [_as_cell(record, number) for number, record in enumerate(records, 1)]


def _refuse_table(records: Any) -> None:
    if isinstance(records, Mapping) or hasattr(records, "columns"):  # Iterating would give the columns' names.
        raise UserError(f"The texts are a {type(records).__name__}.\nPass one column of it, such as data['text'].")


def _as_cell(record: Any, number: int) -> Cell:
    if isinstance(record, list | tuple | np.ndarray):
        return [_as_text(word, number) for word in record]
    return _as_text(record, number)


def _as_text(value: Any, number: int) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str):
        raise UserError(
            f"Text {number:,} holds a value of the type {type(value).__name__}.\n"
            "Pass strings. Of rows with several fields, pass one field, such as row['text']."
        )
    return str(value)
