"""The readers of Parquet, and of the Arrow files of a saved Hugging Face data set."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet

from mlm_tpu.errors import UserError, first_line
from mlm_tpu.readers.columns import ColumnSelection, not_text_remedy, select_columns
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.input_file import InputFile

_SAMPLE_ROWS = 100
_BATCH_ROWS = 1024
_BUFFER_BYTES = 1 << 22

# Reads a file from its start. The batches hold at least the named columns, and for None all columns.
_BatchReader = Callable[[list[str] | None], Iterator[pa.RecordBatch]]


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


def read_parquet(file: InputFile, context: ReadContext) -> Iterator[RawRecord]:
    return _read_table(partial(_parquet_batches, file), "Parquet", context)


def read_arrow(file: InputFile, context: ReadContext) -> Iterator[RawRecord]:
    return _read_table(lambda names: _arrow_batches(file), "Arrow", context)


def _parquet_batches(file: InputFile, names: list[str] | None) -> Iterator[pa.RecordBatch]:
    parquet = pyarrow.parquet.ParquetFile(file.binary(), buffer_size=_BUFFER_BYTES, pre_buffer=False)
    batch_rows = _BATCH_ROWS if names else _SAMPLE_ROWS  # All columns are decoded only for the sample.
    return parquet.iter_batches(batch_rows, columns=names, use_threads=False)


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


def _read_table(read_batches: _BatchReader, format_name: str, context: ReadContext) -> Iterator[RawRecord]:
    try:
        non_empty_batches = (batch for batch in read_batches(None) if len(batch))
        first_batch = next(non_empty_batches, None)
        if first_batch is None:
            return
        context.add_note(format_name)
        names = first_batch.schema.names
        sample_columns = [_to_strings(column[:_SAMPLE_ROWS]) for column in first_batch.columns]
        sample_rows = list(zip(*sample_columns, strict=True))
        nested = [field for column in first_batch.schema for field in _nested_fields(column.type, (column.name,))]
        selection = select_columns(names, sample_rows, context, nested_names=[field.name for field in nested])

        used_fields = [_field_at(index, names, nested) for index in selection.used_columns]
        has_repeated_names = len(set(names)) < len(names)
        batches = read_batches(None if has_repeated_names else [field.name for field in used_fields])
        yield from _records(_rows(batches, used_fields), selection, context)
    except MemoryError:  # Arrow's own is an ArrowException too.
        raise
    except pa.ArrowException as error:
        raise UserError(
            f"{context.file} is not a valid {format_name} file ({first_line(error)}).\nDownload or copy it again."
        ) from None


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


def _rows(batches: Iterator[pa.RecordBatch], fields: list[_Field]) -> Iterator[tuple]:
    """The cells of these fields, row by row."""
    for batch in batches:
        columns = [_to_strings(field.take_from(batch)) for field in fields]
        yield from zip(*columns, strict=True)


def _records(rows: Iterator[tuple], selection: ColumnSelection, context: ReadContext) -> Iterator[RawRecord]:
    used_columns = selection.used_columns
    for number, row in enumerate(rows, 1):
        place = f"row {number}"
        if None in row:
            context.report_bad_record(place, "the value is not text", not_text_remedy(context))
        else:
            cells = dict(zip(used_columns, row, strict=True))
            yield from selection.records(cells, place)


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
