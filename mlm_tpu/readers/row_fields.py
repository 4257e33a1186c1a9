"""A row's text, pair, label and split, from its cells."""

from collections.abc import Mapping

from mlm_tpu.readers.columns import normalize_name
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.row_columns import USUAL_WORDS_NAMES, RowColumns
from mlm_tpu.readers.spelled_lists import is_abbreviated_list, parse_list
from mlm_tpu.readers.table import Cell, Table, as_text

_SPLIT_BY_NAME = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
}
_BOOLEANS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_MAX_SHOWN_CELL_LENGTH = 40

Cells = Mapping[int, Cell]  # by column


class BadCellError(Exception):
    """Its arguments are the cause and the remedy of a bad record."""


class RowFields:
    def __init__(self, table: Table, columns: RowColumns, context: ReadContext) -> None:
        self._columns = columns
        self._options = context.options
        self._spells_lists = table.spells_lists and not context.labels_are_text
        self._names = {index: table.name(index) for index in columns.used}
        self._is_named_as_words = normalize_name(self._names[columns.text[0]]) in USUAL_WORDS_NAMES

    def text(self, cells: Cells) -> Cell:
        texts = [cells[index] for index in self._columns.text]
        if len(texts) > 1:
            return (self._options.join or "").join(filter(None, map(as_text, texts)))
        text = self._unspelled(texts[0])
        if isinstance(text, list) and (self._is_named_as_words or self._has_list_label(cells)):
            return text
        return texts[0]

    def pair(self, cells: Cells) -> Cell | None:
        return cells[self._columns.pair[0]] if self._columns.pair else None

    def group(self, cells: Cells) -> str | None:
        return as_text(cells[self._columns.group[0]]) if self._columns.group else self._columns.file_group

    def label(self, cells: Cells) -> Cell | None:
        columns = self._columns.label
        if not columns:
            return None
        if len(columns) > 1:
            return [self._names[index] for index in columns if self._is_set(cells, index)]
        label = self._unspelled(cells[columns[0]])
        if self._spells_lists and isinstance(label, str) and is_abbreviated_list(label):
            cause = f"the list in the column {self._names[columns[0]]!r} was shortened with '...' when it was saved"
            raise BadCellError(cause, "Save the table as JSON Lines or Parquet")
        separator = self._options.label_separator
        if separator is None or isinstance(label, list):
            return label
        return [part.strip() for part in label.split(separator) if part.strip()]

    def split(self, cells: Cells) -> str | None:
        """A column holds the names of splits, or is itself named like one and moves the rows where it is true."""
        columns = self._columns.split
        if not columns:
            return None
        own_splits = [_SPLIT_BY_NAME.get(self._names[index].lower()) for index in columns]
        split = None if "train" in own_splits else "train"
        for index, own_split in zip(columns, own_splits, strict=True):
            value = as_text(cells[index]).lower()
            if value in _SPLIT_BY_NAME:
                split = _SPLIT_BY_NAME[value]
            elif own_split is None:
                raise BadCellError(
                    f"{self._describe(cells, index)}, which is no split", "Use train, validation or test"
                )
            elif value and self._is_set(cells, index):
                split = own_split
        if split is None:
            raise BadCellError("the row is in no split", "Add the column of its split to data.split_column")
        return split

    def _has_list_label(self, cells: Cells) -> bool:
        return any(isinstance(self._unspelled(cells[index]), list) for index in self._columns.label)

    def _unspelled(self, cell: Cell) -> Cell:
        items = parse_list(cell) if self._spells_lists and isinstance(cell, str) else None
        return cell if items is None else items

    def _is_set(self, cells: Cells, index: int) -> bool:
        value = _BOOLEANS.get(as_text(cells[index]).lower())
        if value is None:
            raise BadCellError(
                f"{self._describe(cells, index)}, but must say yes or no", "Use 0 and 1, or true and false"
            )
        return value

    def _describe(self, cells: Cells, index: int) -> str:
        return f"the column {self._names[index]!r} has {as_text(cells[index])[:_MAX_SHOWN_CELL_LENGTH]!r}"
