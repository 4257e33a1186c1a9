"""The readers of Parquet, and of the Arrow files of a saved Hugging Face data set."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from mlm_tpu.errors import UserError, first_line
from mlm_tpu.readers.class_labels import class_names
from mlm_tpu.readers.columns import ColumnSelection, report_wrong_type, select_columns
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.input_file import InputFile
from mlm_tpu.readers.records import RecordBatch, RecordStream, TokenIds
from mlm_tpu.readers.table import Cell, PlacedCells, Table

_SAMPLE_ROWS = 100
_BATCH_ROWS = 1024
_BUFFER_BYTES = 1 << 22


class _Field(NamedTuple):
    """A column, or a field that is nested in one."""

    path: tuple[str, ...]
    occurrence: int = 0  # among the columns of the same name

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def take_from(self, batch: pa.RecordBatch) -> pa.Array:
        column = batch.column(batch.schema.get_all_field_indices(self.path[0])[self.occurrence])
        for name in self.path[1:]:
            column = column.flatten()[column.type.get_all_field_indices(name)[0]]
        return column


class _Columns(NamedTuple):
    selection: ColumnSelection
    fields: list[_Field]  # those of `selection.used_columns`
    names_to_read: list[str] | None  # None for all


def read_parquet(file: InputFile, context: ReadContext) -> RecordStream:
    with _explaining_damage("Parquet", context):
        parquet, size = _open_parquet(file)
        # All columns are decoded only for the sample.
        columns = _choose_columns(parquet.iter_batches(_SAMPLE_ROWS, use_threads=False), "Parquet", context)
        if columns is None:
            return
        first_rows = _first_rows(parquet)
        starts = _positions(first_rows, size)
        groups = [index for index, start in enumerate(starts[:-1]) if file.piece is None or start in file.piece]
        if not groups:
            return
        rows_done = first_rows[groups[0]]
        for batch in parquet.iter_batches(_BATCH_ROWS, groups, columns.names_to_read, use_threads=False):
            context.position = size * (rows_done + len(batch)) // max(first_rows[-1], 1)
            yield from _records(batch, rows_done + 1, columns, context)
            rows_done += len(batch)


def row_group_starts(file: InputFile, context: ReadContext) -> list[int]:
    """Where a Parquet file can be cut. A row group belongs to the piece in which it starts."""
    with _explaining_damage("Parquet", context):
        parquet, size = _open_parquet(file)
        return [start for start in _positions(_first_rows(parquet), size) if start < size]


def _open_parquet(file: InputFile) -> tuple[pyarrow.parquet.ParquetFile, int]:
    """The file, and its size in bytes as it is stored."""
    binary = file.binary()
    binary.seek(0, io.SEEK_END)
    size = file.stored_position()
    return pyarrow.parquet.ParquetFile(binary, buffer_size=_BUFFER_BYTES, pre_buffer=False), size


def _first_rows(parquet: pyarrow.parquet.ParquetFile) -> list[int]:
    """[row groups + 1]: the number of rows before each row group, and in all."""
    metadata = parquet.metadata
    return list(accumulate((metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)), initial=0))


def _positions(first_rows: list[int], size: int) -> list[int]:
    """Each row's byte, as if all rows had one size. Unlike the offsets in a file's footer, these are in order."""
    return [size * row // max(first_rows[-1], 1) for row in first_rows]


def read_arrow(file: InputFile, context: ReadContext) -> RecordStream:
    with _explaining_damage("Arrow", context):
        columns = _choose_columns(_arrow_batches(file), "Arrow", context)
        if columns is None:
            return
        rows_done = 0
        for batch in _arrow_batches(file):
            context.position = file.stored_position()
            for start in range(0, len(batch), _BATCH_ROWS):
                yield from _records(batch.slice(start, _BATCH_ROWS), rows_done + start + 1, columns, context)
            rows_done += len(batch)


def parquet_table(file: InputFile, context: ReadContext) -> Table | None:
    with _explaining_damage("Parquet", context):
        parquet, size = _open_parquet(file)

    def batches(names: list[str] | None) -> Iterator[pa.RecordBatch]:
        rows_done = 0
        for batch in parquet.iter_batches(_BATCH_ROWS if names else _SAMPLE_ROWS, columns=names, use_threads=False):
            rows_done += len(batch)
            context.position = size * rows_done // max(parquet.metadata.num_rows, 1)
            yield batch.replace_schema_metadata(parquet.schema_arrow.metadata)

    return _table(batches, "Parquet", context)


def arrow_table(file: InputFile, context: ReadContext) -> Table | None:
    def batches(_names: list[str] | None) -> Iterator[pa.RecordBatch]:
        for batch in _arrow_batches(file):
            context.position = file.stored_position()
            for start in range(0, len(batch), _BATCH_ROWS):
                yield batch.slice(start, _BATCH_ROWS)

    return _table(batches, "Arrow", context)


def _table(
    batches: Callable[[list[str] | None], Iterator[pa.RecordBatch]], format_name: str, context: ReadContext
) -> Table | None:
    """`batches` reads the file from its start, with at least the columns that it is given, or with all."""
    with _explaining_damage(format_name, context):
        sample = next((batch[:_SAMPLE_ROWS] for batch in batches(None) if len(batch)), None)
        if sample is None:
            return None
        sample_rows = list(zip(*map(_to_cells, sample.columns), strict=True))
    context.add_note(format_name)
    schema = sample.schema
    names = schema.names
    nested = [field for column in schema for field in _nested_fields(column.type, (column.name,))]

    def read(columns: list[int]) -> Iterator[PlacedCells]:
        fields = [_field_at(index, names, nested) for index in columns]
        classes = [class_names(schema, field.path) for field in fields]
        has_repeated_names = len(set(names)) < len(names)
        rows_done = 0
        with _explaining_damage(format_name, context):
            for batch in batches(None if has_repeated_names else [field.name for field in fields]):
                arrays = [field.take_from(batch) for field in fields]
                for cells in zip(*map(_to_cells, arrays, classes), strict=True):
                    rows_done += 1
                    yield f"row {rows_done}", cells

    return Table(names, sample_rows, read, nested_names=[field.name for field in nested])


def _arrow_batches(file: InputFile) -> Iterator[pa.RecordBatch]:
    is_streaming_format = not file.head.startswith(b"ARROW1")
    if is_streaming_format:
        batches = iter(pa.ipc.open_stream(file.binary()))
    else:
        reader = pa.ipc.open_file(file.binary())
        batches = map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and damaged ones would crash the process.
        yield batch


@contextmanager
def _explaining_damage(format_name: str, context: ReadContext) -> Iterator[None]:
    try:
        yield
    except MemoryError:  # Arrow's own is an ArrowException too.
        raise
    except pa.ArrowException as error:
        raise UserError(
            f"{context.file} is not a valid {format_name} file ({first_line(error)}).\nDownload or copy it again."
        ) from None


def _choose_columns(batches: Iterator[pa.RecordBatch], format_name: str, context: ReadContext) -> _Columns | None:
    """The columns to read, by the file's first rows. None if it has no row."""
    sample = next((batch[:_SAMPLE_ROWS] for batch in batches if len(batch)), None)
    if sample is None:
        return None
    context.add_note(format_name)
    names = sample.schema.names
    sample_rows = list(zip(*map(_to_strings, sample.columns), strict=True))
    nested = [field for column in sample.schema for field in _nested_fields(column.type, (column.name,))]
    selection = select_columns(
        names,
        sample_rows,
        context,
        nested_names=[field.name for field in nested],
        count_ids=lambda index: _count_ids(_field_at(index, names, nested).take_from(sample)),
    )
    fields = [_field_at(index, names, nested) for index in selection.used_columns]
    has_repeated_names = len(set(names)) < len(names)
    return _Columns(selection, fields, None if has_repeated_names else [field.name for field in fields])


def _nested_fields(data_type: pa.DataType, path: tuple[str, ...]) -> Iterator[_Field]:
    if not pa.types.is_struct(data_type):
        return
    for child in data_type:
        if pa.types.is_struct(child.type):
            yield from _nested_fields(child.type, (*path, child.name))
        else:
            yield _Field((*path, child.name))


def _field_at(index: int, names: list[str], nested: list[_Field]) -> _Field:
    if index >= len(names):
        return nested[index - len(names)]
    name = names[index]
    return _Field((name,), occurrence=names[:index].count(name))


def _records(batch: pa.RecordBatch, first_row: int, columns: _Columns, context: ReadContext) -> RecordStream:
    selection = columns.selection
    arrays = [field.take_from(batch) for field in columns.fields]
    places = [f"row {number}" for number in range(first_row, first_row + len(batch))]
    if context.detected.has_token_ids:
        labels = [""] * len(batch) if selection.group_column is None else _to_strings(arrays[1])
        yield from _token_id_records(arrays[0], places, labels, context)
        return

    cells_by_column: list[list] = [_to_strings(array) for array in arrays]
    used_columns = selection.used_columns
    if not any(None in cells for cells in cells_by_column):
        yield selection.batch(dict(zip(used_columns, cells_by_column, strict=True)), places)
        return
    for place, row in zip(places, zip(*cells_by_column, strict=True), strict=True):
        if None in row:
            report_wrong_type(place, context)
        else:
            yield from selection.records(dict(zip(used_columns, row, strict=True)), place)


def _count_ids(column: pa.Array) -> int:
    """The integers in a column of lists of them, but at least 1. 0 for a column of another type."""
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if not is_list or not pa.types.is_integer(column.type.value_type):
        return 0
    return max(len(column.flatten()), 1)


def _token_id_records(
    column: pa.Array, places: list[str], labels: Sequence[str | None], context: ReadContext
) -> RecordStream:
    """A null is an empty record, and a list with a null in it a bad one."""
    ids = column.flatten()
    if not ids.null_count and None not in labels:
        lengths = pyarrow.compute.list_value_length(column).fill_null(0)
        records = TokenIds(ids.to_numpy().astype(np.int64), lengths.to_numpy().astype(np.int64))
        yield RecordBatch(records, places, [label and label.strip() for label in labels])
    elif len(column) == 1:
        report_wrong_type(places[0], context)
    else:
        for half in (slice(len(column) // 2), slice(len(column) // 2, None)):
            yield from _token_id_records(column[half], places[half], labels[half], context)


def _to_cells(column: pa.Array, classes: dict[str, str] | None = None) -> Sequence[Cell | None]:
    """As `_to_strings`, but with lists. NaN is empty, and `classes` gives numbers their names."""
    if not isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return _to_scalar_cells(column, classes)
    items = iter(_to_scalar_cells(column.flatten(), classes))
    cells: list[Cell | None] = []
    for length in pyarrow.compute.list_value_length(column).to_pylist():
        if length is None:
            cells.append("")
            continue
        texts = [item for item in islice(items, length) if item is not None]
        cells.append(texts if len(texts) == length else None)
    return cells


def _to_scalar_cells(column: pa.Array, classes: dict[str, str] | None) -> list[str | None]:
    cells = _to_strings(column)
    if pa.types.is_floating(column.type):
        return ["" if cell == "nan" else cell for cell in cells]
    if classes and pa.types.is_integer(column.type):
        return [classes.get(cell or "") for cell in cells]
    return cells


def _to_strings(column: pa.Array) -> list[str | None]:
    """A column's cells as strings. A null becomes an empty string, and what is not text becomes None."""
    try:
        return column.cast(pa.large_string()).fill_null("").to_pylist()
    except pa.ArrowNotImplementedError:
        return [None] * len(column)
    except (pa.ArrowInvalid, UnicodeDecodeError):
        # Some bytes are not UTF-8. Casting cell by cell keeps the good cells.
        if len(column) == 1:
            return [None]
        return [_to_strings(column[index : index + 1])[0] for index in range(len(column))]
