"""JSON Lines, and JSON of any size. Numbers are read as they are written."""

import codecs
import json
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, cast

import ijson

from mlm_tpu.errors import UserError, first_line
from mlm_tpu.readers.columns import USUAL_NAMES, Columns, choose_columns, is_named
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.input_file import InputFile

_SAMPLE = 100
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None).decode
Items = Iterator[tuple[int | str, Any]]


def is_one_a_line(head: str) -> bool:
    lines = head.strip().split("\n")
    try:
        return len(lines) > 1 and isinstance(_decode(lines[0]), dict | str)
    except (ValueError, RecursionError):
        return False


def read_lines(stream: InputFile, reading: ReadContext) -> Iterator[RawRecord]:
    def items() -> Items:
        for number, line in stream.lines():
            if not line.strip():
                reading.counts["empty"] += 1
                continue
            try:
                yield number, _decode(line)
            except (ValueError, RecursionError) as error:
                reading.bad(number, f"this is not JSON ({getattr(error, 'msg', 'nested too deeply')})")

    return _rows(items(), reading)


def read(stream: InputFile, reading: ReadContext) -> Iterator[RawRecord]:
    """A list, an object that holds a list, or objects one after another."""
    if not stream.head_text.strip():
        return
    try:
        prefix = "item" if stream.head_text.lstrip().startswith("[") else _list_in_object(stream, reading)
        values = ijson.items(_events(stream), prefix)
        yield from _rows(((f"item {n}", value) for n, value in enumerate(values, 1)), reading, prefix)
    except ijson.JSONError as error:
        # Nothing says where the next item begins, so this cannot be skipped.
        raise UserError(
            f"{reading.file} is not whole JSON in {stream.encoding} ({first_line(error)}).\n"
            "Mend it, or set data.encoding; for one value a line, set data.format=jsonl."
        ) from None


def _events(stream: InputFile) -> Iterator[tuple[str, str, Any]]:
    with stream.text() as text:
        text.read(stream.head.startswith(codecs.BOM_UTF8))  # The decoders of UTF-16 and 32 drop their own mark.
        utf8 = SimpleNamespace(read=lambda size: text.read(size).encode())
        yield from ijson.parse(utf8, multiple_values=True)


def _list_in_object(stream: InputFile, reading: ReadContext) -> str:
    """The prefix of the records in a top-level object, or none if the object is a record itself."""
    kinds: dict[str, str] = {}  # of each key's value: string, start_array, or objects for a list of those
    sizes, key, has_ended = Counter[str](), "", False
    for prefix, event, value in _events(stream):
        if has_ended:
            return ""  # One object after another.
        if not prefix:
            key, has_ended = value, event == "end_map"
        elif event == "start_map" and prefix == f"{key}.item":
            kinds[key] = "objects"
        else:
            kinds.setdefault(key, event)
            sizes[key] += len(value) if event == "string" else 0

    wanted = [name for name in reading.options.columns if isinstance(name, str)]
    named = [key for key in kinds if any(is_named(key, name) for name in wanted or USUAL_NAMES)]
    (largest, size), (_, next_size) = [*sizes.most_common(2), ("", 0), ("", 0)][:2]
    if named and (wanted or kinds.get(largest) != "objects"):
        largest = named[0]
    elif len(kinds) > 1 and (kinds.get(largest) not in ("objects", "start_array") or size < 2 * next_size):
        raise UserError(
            f"{reading.file} is one object, with the keys {', '.join(list(kinds)[:12])}.\n"
            "Set data.column to the key that holds the records, or to '*' for all."
        )
    return f"{largest}.item" if kinds.get(largest) in ("objects", "start_array") else ""


def _rows(items: Items, reading: ReadContext, prefix: str = "") -> Iterator[RawRecord]:
    reading.note(f"JSON, from the list {prefix.removesuffix('.item')!r}" if "." in prefix else "JSON")
    first = list(islice(items, _SAMPLE))
    objects = [item for _, item in first if isinstance(item, dict)]
    names, columns = list(dict.fromkeys(chain.from_iterable(objects))), Columns([0], None, None)
    if names:
        columns = choose_columns(names, [[_cell(item.get(name)) for name in names] for item in objects], reading)
    for place, item in chain(first, items):
        if isinstance(item, dict) != bool(names):
            reading.bad(place, f"this is not {'an object' if names else 'a string'}, as the others are")
        elif missing := [names[index] for index in columns.used if names and names[index] not in item]:
            reading.bad(place, f"the key {missing[0]!r} is missing")
        else:
            cells = {index: _cell(item[names[index]] if names else item) for index in columns.used}
            if None not in cells.values():
                yield from columns.rows(cast(dict[int, str], cells), place)
            else:
                reading.bad(place, "the value is not text", "Set data.column to a key that holds strings")


def _cell(value: Any) -> str | None:
    """None for a list, an object, or a string with half a surrogate pair."""
    if value is None or isinstance(value, int | Decimal):
        return "" if value is None else str(value).lower()
    try:
        return value if value.isascii() or value.encode() else None
    except (AttributeError, UnicodeEncodeError):
        return None
