"""The readers of JSON Lines, and of JSON documents of any size. Numbers are read as they are written."""

import json
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Any

import ijson

from mlm_tpu.errors import UserError, first_line
from mlm_tpu.readers.columns import (
    MAX_LISTED_NAMES,
    USUAL_COLUMN_NAMES,
    configured_names,
    name_matches,
    select_columns,
)
from mlm_tpu.readers.context import Place, RawRecord, ReadContext
from mlm_tpu.readers.input_file import InputFile

_SAMPLE_ITEMS = 100
_decode_line = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None).decode

# ijson's prefixes for the values at the top level, and for the items of a list at the top level
_TOP_LEVEL = ""
_TOP_LEVEL_ITEMS = "item"
# A value's kind is the name of its first ijson event, except that a list of objects has a kind of its own.
_LIST = "start_array"
_LIST_OF_OBJECTS = "list_of_objects"

_Items = Iterator[tuple[Place, Any]]


def looks_like_json_lines(head: str) -> bool:
    """Whether there are several lines, and the first is a complete object or string."""
    lines = head.strip().split("\n")
    if len(lines) < 2:
        return False
    try:
        return isinstance(_decode_line(lines[0]), dict | str)
    except (ValueError, RecursionError):
        return False


def read_json_lines(file: InputFile, context: ReadContext) -> Iterator[RawRecord]:
    context.add_note("JSON")
    return _records(_parse_lines(file, context), context)


def read_json(file: InputFile, context: ReadContext) -> Iterator[RawRecord]:
    """Read a list, an object that holds a list, or objects one after another."""
    head = file.head_text.strip()
    if not head:
        return
    try:
        prefix = _TOP_LEVEL_ITEMS if head.startswith("[") else _find_records_prefix(file, context)
        context.add_note(_describe(prefix))
        values = ijson.items(_parse_events(file), prefix)
        items = ((f"item {number}", value) for number, value in enumerate(values, 1))
        yield from _records(items, context)
    except ijson.JSONError as error:
        # Nothing says where the next item begins, so this cannot be skipped.
        raise UserError(
            f"{context.file} is not valid JSON in {file.encoding} ({first_line(error)}).\n"
            "Fix it, or set data.encoding. If it has one value per line, set data.format=jsonl."
        ) from None


def _describe(prefix: str) -> str:
    if prefix in (_TOP_LEVEL, _TOP_LEVEL_ITEMS):
        return "JSON"
    return f"JSON, from the list {prefix.removesuffix('.item')!r}"


def _parse_lines(file: InputFile, context: ReadContext) -> _Items:
    for number, line in file.lines():
        if not line.strip():
            context.counts["empty"] += 1
            continue
        try:
            yield number, _decode_line(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply")
            context.report_bad_record(number, f"this is not JSON ({reason})")


def _parse_events(file: InputFile) -> Iterator[tuple[str, str, Any]]:
    """ijson's (prefix, event, value) for the whole file."""
    return ijson.parse(_Utf8Reader(file.blocks()), multiple_values=True)


class _Utf8Reader:
    """Blocks of text as the file of UTF-8 bytes that ijson needs."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks

    def read(self, size: int) -> bytes:
        if size == 0:  # ijson asks for nothing first, to learn whether it gets bytes.
            return b""
        return next(self._blocks, "").encode()


class _ObjectSummary:
    """The kind of value and the amount of text under each key of an object."""

    def __init__(self) -> None:
        self.kinds: dict[str, str] = {}
        self.text_sizes = Counter[str]()

    def add_event(self, key: str, prefix: str, event: str, value: Any) -> None:
        if event == "start_map" and prefix == f"{key}.item":
            self.kinds[key] = _LIST_OF_OBJECTS
        else:
            self.kinds.setdefault(key, event)
            self.text_sizes[key] += len(value) if event == "string" else 0

    def is_list(self, key: str) -> bool:
        return self.kinds.get(key) in (_LIST, _LIST_OF_OBJECTS)

    def largest_key(self) -> str:
        return max(self.text_sizes, key=self.text_sizes.__getitem__, default="")

    def dominates(self, key: str) -> bool:
        """Whether the key holds at least twice the text of any other."""
        other_sizes = [size for other, size in self.text_sizes.items() if other != key]
        return self.text_sizes[key] >= 2 * max(other_sizes, default=0)


def _find_records_prefix(file: InputFile, context: ReadContext) -> str:
    """ijson's prefix for the records of a file that does not start with a list."""
    summary = _summarize_only_object(file)
    if summary is None:
        return _TOP_LEVEL
    key = _choose_records_key(summary, context)
    return f"{key}.item" if summary.is_list(key) else _TOP_LEVEL


def _summarize_only_object(file: InputFile) -> _ObjectSummary | None:
    """The summary of the file's top-level object, or None if more values follow it."""
    summary = _ObjectSummary()
    key = ""
    has_ended = False
    for prefix, event, value in _parse_events(file):
        if has_ended:
            return None
        if prefix == _TOP_LEVEL:
            key = value
            has_ended = event == "end_map"
        else:
            summary.add_event(key, prefix, event, value)
    return summary


def _choose_records_key(summary: _ObjectSummary, context: ReadContext) -> str:
    """The key that data.column names, or one with a usual name, or the list that holds most of the text."""
    keys = list(summary.kinds)
    configured = configured_names(context.options)
    wanted_names = configured or USUAL_COLUMN_NAMES
    named_keys = [key for key in keys if any(name_matches(key, name) for name in wanted_names)]
    largest = summary.largest_key()
    # Beside a large list of objects, a key such as "content" only describes the file.
    largest_holds_objects = summary.kinds.get(largest) == _LIST_OF_OBJECTS
    if named_keys and (configured or not largest_holds_objects):
        return named_keys[0]

    is_clear_choice = summary.is_list(largest) and summary.dominates(largest)
    if len(keys) > 1 and not is_clear_choice:
        raise UserError(
            f"{context.file} is one object, with the keys {', '.join(keys[:MAX_LISTED_NAMES])}.\n"
            "Set data.column to the key that holds the records, or to '*' for all."
        )
    return largest


def _records(items: _Items, context: ReadContext) -> Iterator[RawRecord]:
    """The records of JSON values. The first values decide whether all must be objects or strings."""
    first_items = list(islice(items, _SAMPLE_ITEMS))
    sample_objects = [value for _, value in first_items if isinstance(value, dict)]
    all_items = chain(first_items, items)
    has_keys = any(sample_objects)
    if has_keys:
        yield from _records_of_objects(all_items, sample_objects, context)
    else:
        yield from _records_of_strings(all_items, context)


def _records_of_objects(items: _Items, sample: list[dict[str, Any]], context: ReadContext) -> Iterator[RawRecord]:
    names = list(dict.fromkeys(chain.from_iterable(sample)))
    sample_rows = [[_to_cell(value.get(name)) for name in names] for value in sample]
    selection = select_columns(names, sample_rows, context)
    used_names = {index: names[index] for index in selection.used_columns}

    for place, value in items:
        if not isinstance(value, dict):
            context.report_bad_record(place, "this is not an object, as the other records are")
            continue
        missing = [name for name in used_names.values() if name not in value]
        if missing:
            context.report_bad_record(place, f"the key {missing[0]!r} is missing")
            continue
        cells: dict[int, Any] = {index: _to_cell(value[name]) for index, name in used_names.items()}
        if None in cells.values():
            _report_not_text(place, context)
        else:
            yield from selection.records(cells, place)


def _records_of_strings(items: _Items, context: ReadContext) -> Iterator[RawRecord]:
    for place, value in items:
        if isinstance(value, dict):
            context.report_bad_record(place, "this is not a string, as the other records are")
            continue
        cell = _to_cell(value)
        if cell is None:
            _report_not_text(place, context)
        else:
            yield RawRecord(cell.strip(), place)


def _report_not_text(place: Place, context: ReadContext) -> None:
    context.report_bad_record(place, "the value is not text", "Set data.column to a key that holds strings")


def _to_cell(value: Any) -> str | None:
    """A JSON value as text. None for a list, an object, or a string with half a surrogate pair."""
    if isinstance(value, str):
        return value if value.isascii() or _is_valid_unicode(value) else None
    if value is None:
        return ""
    if isinstance(value, bool | int | Decimal):
        return str(value).lower()  # JSON's spelling of True and of 1E+5
    return None


def _is_valid_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
