"""Reading labelled data: rows with named fields, where a corpus for pretraining has one text per record."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

from mlm_tpu.console import ProgressBar
from mlm_tpu.errors import UserError
from mlm_tpu.readers.arrow import arrow_table, parquet_table
from mlm_tpu.readers.conll import read_sentences
from mlm_tpu.readers.context import Detected, Place, RawRecord, ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.csv_files import csv_table, tsv_table
from mlm_tpu.readers.demo import demo_file
from mlm_tpu.readers.formats import detect_row_format
from mlm_tpu.readers.input_file import InputFile
from mlm_tpu.readers.json_files import json_lines_table, json_table
from mlm_tpu.readers.row_columns import choose_row_columns
from mlm_tpu.readers.row_fields import BadCellError, RowFields
from mlm_tpu.readers.samples import Sample
from mlm_tpu.readers.table import Cell, Table, as_text
from mlm_tpu.readers.table_checks import check_agreement
from mlm_tpu.storage import Location

__all__ = ["Cell", "Row", "as_text", "read_rows"]

# Each gives None for a file without a row.
_TABLE_READERS: dict[str, Callable[[InputFile, ReadContext], Table | None]] = {
    "csv": csv_table,
    "tsv": tsv_table,
    "json": json_table,
    "jsonl": json_lines_table,
    "parquet": parquet_table,
    "arrow": arrow_table,
}


class Row(NamedTuple):
    """A field whose column the options do not name is None, except for the tags of CoNLL."""

    text: Cell
    file: Location
    place: Place
    pair: Cell | None = None
    label: Cell | None = None
    split: str | None = None  # "train", "validation" or "test", from data.split_column
    group: str | None = None  # a FASTA id, or the cell that data.holdout_by names

    @property
    def where(self) -> str:
        """The file and the place in it, for a message."""
        return f"{self.file}, line {self.place}" if isinstance(self.place, int) else f"{self.file}, {self.place}"


def read_rows(
    corpus: Corpus, context: ReadContext, bar: ProgressBar | None = None, *, keep_dropped: bool = False
) -> Iterator[Row]:
    """Every row in file order, after data.transform. `bar` counts bytes.

    Rows with empty cells are yielded too, unless a labelled row has nothing else.
    As in pretraining, data.max_records counts only those that have a text.
    With `keep_dropped`, a row that data.transform drops is yielded without its text.
    """
    rows_with_text = 0
    with closing(_raw_rows(corpus, context, bar)) as rows:
        for row in rows:
            transformed = _transform(row, corpus, context)
            if transformed is None:
                context.counts["dropped"] += 1
                if keep_dropped:
                    yield row._replace(text="")
            else:
                yield transformed
            rows_with_text += bool(row.text)
            if rows_with_text == corpus.options.max_records:
                break
    corpus.require_unchanged()


def _raw_rows(corpus: Corpus, context: ReadContext, bar: ProgressBar | None) -> Generator[Row, None, None]:
    first_table = None
    for path in corpus.files:
        bytes_before = bar.done if bar else 0
        for row in _file_rows(corpus, path, context):
            if bar:
                bar.done = bytes_before + context.position
            yield row
        if bar:
            bar.done = bytes_before + corpus.snapshots[path].size
        if context.detected.text_columns:
            table = Sample(path, context.detected, [])
            first_table = first_table or table
            for finding in check_agreement(corpus, first_table, table):
                if finding.refuses:
                    raise UserError(finding.message)


def _file_rows(corpus: Corpus, path: Location, context: ReadContext) -> Iterator[Row]:
    format_name = "text"
    if path != demo_file():
        with corpus.open_file(path, context) as file:
            format_name = detect_row_format(path, file, context.options)
            context.detected = Detected(format_name, file.head_text)
            if format_name == "conll":
                yield from _conll_rows(path, file, context)
                return
            if format_name in _TABLE_READERS:
                table = _TABLE_READERS[format_name](file, context)
                if table is not None:
                    yield from _table_rows(path, table, context)
                return

    options = context.options
    wanted = {"data.label": options.label, "data.pair": options.pair, "data.split_column": options.split_column}
    _refuse_columns(wanted, f"{path} is {'FASTA' if format_name == 'fasta' else 'plain text'}")
    for record in corpus.raw_records([path], context):
        yield Row(record.text, path, record.place, group=record.label)


def _conll_rows(path: Location, file: InputFile, context: ReadContext) -> Iterator[Row]:
    options = context.options
    wanted = {
        "data.pair": options.pair,
        "data.split_column": options.split_column,
        "data.holdout_by": options.group_column,
    }
    _refuse_columns(wanted, f"{path} is CoNLL")
    for sentence in read_sentences(file, context):
        yield Row(sentence.words, path, sentence.first_line, label=sentence.tags)


def _refuse_columns(wanted: Mapping[str, object], description: str) -> None:
    for key, column in wanted.items():
        if column is not None:
            raise UserError(
                f"{description}, so it has no column {column!r} for {key}.\n"
                "Use a table, such as CSV or JSON Lines, or set data.format if the file is one."
            )


def _table_rows(path: Location, table: Table, context: ReadContext) -> Iterator[Row]:
    columns = choose_row_columns(table, context)
    fields = RowFields(table, columns, context)
    used = columns.used
    is_labelled = bool(columns.label or columns.split)
    for place, values in table.read(used):
        if None in values:
            name = table.name(used[values.index(None)])
            cause = f"the column {name!r} holds an object, a nested list, broken text or a class without a name"
            context.report_bad_record(place, cause, "Fix it, choose another column or a nested field")
            continue
        cells = {index: _strip(value) for index, value in zip(used, values, strict=True) if value is not None}
        context.check_record_size(sum(len(as_text(cell)) for cell in cells.values()), place)
        if is_labelled and not any(cells.values()):  # such as the commas below a spreadsheet's last row
            context.counts["empty"] += 1
            continue
        try:
            label = fields.label(cells)
            split = fields.split(cells)
        except BadCellError as error:
            context.report_bad_record(place, *error.args)
            continue
        yield Row(fields.text(cells), path, place, fields.pair(cells), label, split, fields.group(cells))


def _strip(cell: Cell) -> Cell:
    return cell.strip() if isinstance(cell, str) else cell


def _transform(row: Row, corpus: Corpus, context: ReadContext) -> Row | None:
    """The row after data.transform, or None if that drops its text or its pair."""
    if corpus.transform is None:
        return row
    texts = {}
    for field, cell in {"text": row.text, "pair": row.pair}.items():
        if isinstance(cell, list):
            raise UserError(
                f"{row.where}: the {field} is a list, but data.transform works on a string.\nRemove data.transform."
            )
        if cell:
            texts[field] = corpus.apply_transform(RawRecord(cell, row.place), context)
    if not all(texts.values()):
        return None
    return row._replace(text=texts.get("text", row.text), pair=texts.get("pair", row.pair))
