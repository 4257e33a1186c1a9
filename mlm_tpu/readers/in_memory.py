"""Records that are in memory: a list, a `datasets.Dataset` or a pandas DataFrame.

They are written to the cache as JSON Lines, under a hash of their content, and from there on they are a file like any
other. Parquet would be quicker, but its bytes change with pyarrow's version, and with them a run's fingerprint.
"""

import hashlib
import json
import math
import re
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache
from mlm_tpu.errors import UserError
from mlm_tpu.readers.class_labels import class_names

_BATCH_ROWS = 1024
_FORMS = "Pass a list of strings or of dicts, a datasets.Dataset or a pandas DataFrame."


def as_source(records: Any, split: str, cache: Cache) -> dict[str, Any]:
    """The settings of a source that has these records. A list of texts has one column, whatever data.column says."""
    source: dict[str, Any] = {"path": _write(records, split, cache), "format": "jsonl", "encoding": "utf-8"}
    is_table = _is_instance(records, "pandas", "DataFrame") or _is_instance(records, "datasets", "Dataset")
    has_columns = is_table or any(isinstance(record, Mapping) for record in records)
    return source if has_columns else source | {"column": "text"}


@contextmanager
def naming_rows(cache: Cache) -> Iterator[None]:
    """The readers' errors name the file and its line, of which the caller knows nothing."""
    place = re.compile(re.escape(str(cache.root / "records")) + r"/\w+/(\w+)\.jsonl(, line)?")
    try:
        yield
    except UserError as error:
        error.args = (place.sub(lambda match: f"data[{match[1]!r}]" + (", row" if match[2] else ""), str(error)),)
        raise


def _write(records: Any, split: str, cache: Cache) -> Path:
    """The file that holds them. Its line N is their row N, counted from 1."""
    name = f"data[{split!r}]"
    rows = _rows(records, name)
    if not len(records):
        raise UserError(f"{name} is empty.\nPass at least one record, or leave the split out.")
    folder = cache.root / "records"
    storage.make_folder(folder)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        draft = Path(scratch, f"{split}.jsonl")
        content_hash = hashlib.sha256()
        with draft.open("wb") as stream, console.progress_bar(f"Reading {name}", len(records)) as bar:
            for row in rows:
                line = json.dumps(_as_json(row)).encode() + b"\n"
                stream.write(line)
                content_hash.update(line)
                bar.done += 1
        file = folder / content_hash.hexdigest()[:32] / draft.name
        if not file.exists():  # Another process may be reading it, and would take a new file for changed data.
            storage.sync(draft)
            storage.move(draft, file)
    return file


def _rows(records: Any, name: str) -> Iterable[Mapping[Any, Any]]:
    if _is_instance(records, "datasets", "Dataset"):
        if records.format["type"] == "custom":
            raise UserError(f"{name} has a transform, which would be left out.\nApply it with Dataset.map instead.")
        return _dataset_rows(records)
    if _is_instance(records, "pandas", "DataFrame"):
        if not records.columns.is_unique:
            raise UserError(f"{name} has two columns of the same name.\nRename one.")
        return (dict(zip(records.columns, row, strict=True)) for row in records.itertuples(index=False, name=None))
    if isinstance(records, str | bytes | Path):
        raise UserError(f"{name} is one {type(records).__name__}.\nName a file in the config. {_FORMS}")
    # A set has another order in each process, and an iterator may have no end.
    if isinstance(records, Mapping | Set) or not isinstance(records, Collection):
        raise UserError(f"{name} cannot be a {type(records).__name__}.\n{_FORMS}")
    return (_as_row(record, number, name) for number, record in enumerate(records, 1))


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """Without importing the module, which takes seconds."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name))


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """A ClassLabel gives its names, as it does in a saved data set."""
    schema = dataset.features.arrow_schema
    classes = {column: class_names(schema, (column,)) for column in schema.names}
    for table in dataset.with_format("arrow").iter(_BATCH_ROWS):
        for row in table.to_pylist():
            yield {column: _with_class_names(cell, classes[column]) for column, cell in row.items()}


def _with_class_names(cell: Any, names: dict[str, str] | None) -> Any:
    if not names:
        return cell
    return [names.get(str(number)) for number in cell] if isinstance(cell, list) else names.get(str(cell))


def _as_row(record: Any, number: int, name: str) -> Mapping[Any, Any]:
    """A record that is no dict is a text, or its token ids."""
    if isinstance(record, Mapping):
        return record
    is_text = isinstance(record, str | bytes) or _is_missing(record)
    is_token_ids = isinstance(record, list | np.ndarray) and all(isinstance(item, Integral) for item in record)
    if is_text or is_token_ids:
        return {"text": record}
    raise UserError(
        f"Row {number:,} of {name} is a {type(record).__name__}.\n"
        "Pass a string, a list of token ids, or a dict such as {'text': ..., 'label': ...}."
    )


def _as_json(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if _is_missing(value):
        return None
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _is_missing(value: Any) -> bool:
    is_pandas_null = type(value).__name__ in ("NAType", "NaTType")
    return value is None or is_pandas_null or (isinstance(value, float) and math.isnan(value))
