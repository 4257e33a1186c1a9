"""Parquet, and the Arrow files of a saved Hugging Face data set. Only the chosen columns are decoded."""

from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.parquet

from mlm_tpu.errors import UserError, first_line
from mlm_tpu.readers.columns import choose_columns
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.input_file import InputFile

_SAMPLE, _ROWS_AT_ONCE = 100, 1024
Batches = Callable[[list[str] | None], Iterator[pa.RecordBatch]]


def read_parquet(stream: InputFile, reading: ReadContext) -> Iterator[RawRecord]:
    def batches(names: list[str] | None) -> Iterator[pa.RecordBatch]:
        file = pyarrow.parquet.ParquetFile(stream.binary(), buffer_size=1 << 22, pre_buffer=False)
        return file.iter_batches(_ROWS_AT_ONCE if names else _SAMPLE, columns=names, use_threads=False)

    return _rows(batches, reading, "Parquet")


def read_arrow(stream: InputFile, reading: ReadContext) -> Iterator[RawRecord]:
    def batches(names: list[str] | None) -> Iterator[pa.RecordBatch]:
        if not stream.head.startswith(b"ARROW1"):
            return iter(pa.ipc.open_stream(stream.binary()))
        file = pa.ipc.open_file(stream.binary())
        return map(file.get_batch, range(file.num_record_batches))

    return _rows(batches, reading, "Arrow")


def _rows(batches: Batches, reading: ReadContext, kind: str) -> Iterator[RawRecord]:
    try:
        if (first := next((batch for batch in batches(None) if len(batch)), None)) is None:
            return
        reading.note(kind)
        names, number = first.schema.names, 0
        sample = [_strings(column[:_SAMPLE]) for column in first.columns]
        columns = choose_columns(names, list(zip(*sample, strict=True)), reading)
        for batch in batches([names[index] for index in columns.used]):
            for values in zip(*(_strings(batch[names[index]]) for index in columns.used), strict=True):
                number += 1
                cells = {index: cell for index, cell in zip(columns.used, values, strict=True) if cell is not None}
                if None in values:
                    reading.bad(f"row {number}", "the value is not text", "Set data.column to a column of strings")
                else:
                    yield from columns.rows(cells, f"row {number}")
    except pa.ArrowException as error:
        raise UserError(f"{reading.file} is not a whole {kind} file ({first_line(error)}).\nFetch it again.") from None


def _strings(column: pa.Array) -> list[str | None]:
    """A null is empty. None stands for what is not text."""
    try:
        return column.cast(pa.large_string()).fill_null("").to_pylist()
    except pa.ArrowNotImplementedError:
        return [None] * len(column)
    except pa.ArrowInvalid:  # Some bytes are not UTF-8.
        return [None] if len(column) == 1 else [_strings(column[n : n + 1])[0] for n in range(len(column))]
