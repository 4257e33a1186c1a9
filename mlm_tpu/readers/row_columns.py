"""Choosing the columns of a table that hold the text, the pair, the label and the split."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlm_tpu.errors import UserError
from mlm_tpu.readers import non_text
from mlm_tpu.readers.columns import (
    configured_columns,
    describe_columns,
    detect_text_column,
    find_columns,
    find_group,
    is_usual_name,
    normalize_name,
)
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.csv_header import ambiguous_header_error
from mlm_tpu.readers.csv_layout import CsvRow
from mlm_tpu.readers.missed_header import may_be_header
from mlm_tpu.readers.spelled_lists import parse_list
from mlm_tpu.readers.table import Cell, Table, as_text

USUAL_WORDS_NAMES = {"tokens", "words"}
_USUAL_LABEL_NAMES = {"label", "labels", "class", "category", "target", "tag", "tags", "ner", "ner_tags", "score"}


@dataclass(frozen=True)
class RowColumns:
    """The columns of each field of a row, by index. A field that the options do not name has none."""

    text: list[int]
    pair: list[int]
    label: list[int]
    split: list[int]
    group: list[int]
    file_group: str | None  # the group of all rows, if data.holdout_by names a key of the file's metadata

    @property
    def used(self) -> list[int]:
        return list(dict.fromkeys([*self.text, *self.pair, *self.label, *self.split, *self.group]))


def choose_row_columns(table: Table, context: ReadContext) -> RowColumns:
    options = context.options
    pair = _find(table, [] if options.pair is None else [options.pair], "data.pair", context)
    if len(pair) > 1:
        raise UserError(f"data.pair matches several columns of {context.file}: {_describe(table, pair)}.\nName one.")
    split = _find(table, options.split_columns, "data.split_column", context)
    label = _find(table, options.label_columns, "data.label", context)
    group_column, file_group = find_group(table.names, table.nested_names, table.metadata, context)
    group = [] if group_column is None else [group_column]

    text = _text_columns(table, label, {*pair, *label, *split}, context)
    columns = RowColumns(text, pair, label, split, group, file_group)
    context.detected.names = [*table.names, *table.nested_names]
    context.detected.text_columns = text
    _check_header(table, columns, context)
    for field, indices in {"text": text, "pair": pair, "label": label, "split": split}.items():
        if indices:
            context.add_note(f"the {field} in the column {_describe(table, indices)}")
    return columns


def _find(table: Table, wanted: Sequence[str | int], key: str, context: ReadContext) -> list[int]:
    found = [index for name in wanted for index in find_columns(table.names, table.nested_names, name, key, context)]
    return list(dict.fromkeys(found))


def _describe(table: Table, indices: list[int]) -> str:
    return describe_columns([*table.names, *table.nested_names], indices)


def _text_columns(table: Table, label: list[int], taken: set[int], context: ReadContext) -> list[int]:
    """`taken` are the columns of the other fields, which neither a pattern nor detection chooses."""
    options = context.options
    found = _find(table, options.columns, "data.column", context)
    if any("*" in str(name) for name in options.columns):
        found = [index for index in found if index not in taken]
    if len(found) > 1 and options.join is None:
        raise UserError(
            f"data.column names several columns of {context.file}, but a row has one text: {_describe(table, found)}.\n"
            "Name the second text in data.pair, or set data.join to the text to join them with."
        )
    if found:
        return found

    free = [index for index in range(len(table.names)) if index not in taken]
    if options.columns or not free:
        raise UserError(
            f"{context.file} has no column left for the text, beside {_describe(table, sorted(taken))}.\n"
            "Check data.column and data.label, and data.delimiter if it is a CSV file."
        )
    words = _words_column(table, free, label)
    if words is not None:
        return [words]
    detected = detect_text_column(table.names, table.nested_names, _sample_as_text(table), context, among=free)
    _check_detected_text(table, detected, free, context)
    return [detected]


def _check_detected_text(table: Table, detected: int, free: list[int], context: ReadContext) -> None:
    """Refuse a column of URLs, ids or the like, if another has text."""

    def kind_of(index: int) -> str | None:
        return non_text.classify([as_text(cell or "") for cell in table.sample_of(index)])

    kind = kind_of(detected)
    if kind in (None, non_text.MARKUP):
        return
    with_text = [index for index in free if any(table.sample_of(index)) and kind_of(index) in (None, non_text.MARKUP)]
    if with_text:
        raise UserError(
            f"{context.file}: the column {_describe(table, [detected])} holds {kind}, "
            f"and there is text in {_describe(table, with_text)}.\nSet data.column to the one to read."
        )


def _words_column(table: Table, free: list[int], label: list[int]) -> int | None:
    """A column such as `tokens`. Beside one such as `text`, it is chosen only if the label has a tag for each word."""
    has_text = any(is_usual_name(table.names[index]) for index in free)
    tag_counts = _list_lengths(table.sample_of(label[0])) if label else []
    for index in free:
        if normalize_name(table.names[index]) not in USUAL_WORDS_NAMES:
            continue
        word_counts = _list_lengths(table.sample_of(index))
        if any(word_counts) and (not has_text or word_counts[:1] == tag_counts[:1]):
            return index
    return None


def _list_lengths(cells: list[Cell | None]) -> list[int]:
    lists = [parse_list(cell) if isinstance(cell, str) else cell for cell in cells]
    return [len(items) for items in lists if items]


def _sample_as_text(table: Table) -> list[list[str | None]]:
    return [[None if cell is None else as_text(cell) for cell in row] for row in table.sample]


def _check_header(table: Table, columns: RowColumns, context: ReadContext) -> None:
    """Refuse a CSV file whose header may have been taken for a row, or whose first row for a header."""
    detected = context.detected
    if context.options.header is not None:
        return
    sample = _sample_as_text(table)
    if detected.first_row_line is not None:
        first_row = [cell or "" for cell in sample[0]]
        labels = [table.sample_of(index) for index in columns.label]
        names_the_label = any(_starts_with_label_name(cells) for cells in labels)
        if names_the_label or may_be_header(sample, columns.text):
            raise ambiguous_header_error(CsvRow(detected.first_row_line, first_row), context)
    elif detected.header_line is not None and _is_header_like_rows(table, columns, context):
        raise ambiguous_header_error(CsvRow(detected.header_line, table.names), context)


def _starts_with_label_name(cells: list[Cell | None]) -> bool:
    return bool(cells) and normalize_name(str(cells[0])) in _USUAL_LABEL_NAMES and cells.count(cells[0]) == 1


def _is_header_like_rows(table: Table, columns: RowColumns, context: ReadContext) -> bool:
    """Whether the label was chosen by number, and its column's name is one of its values, as in `Great,positive`."""
    if any(isinstance(column, str) for column in configured_columns(context.options)):
        return False
    is_repeated_header = [list(row) == table.names for row in table.sample]
    return not any(is_repeated_header) and any(table.names[index] in table.sample_of(index) for index in columns.label)
