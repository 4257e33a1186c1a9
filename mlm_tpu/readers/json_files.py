"""The readers of JSON Lines, and of JSON documents of any size. Numbers are read as they are written."""

import json
import re
from collections import Counter, deque
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from itertools import chain
from typing import Any

import ijson

from mlm_tpu.errors import UserError, first_line
from mlm_tpu.readers import context as limits
from mlm_tpu.readers import json_limits
from mlm_tpu.readers.byte_ranges import LINE_BREAK
from mlm_tpu.readers.columns import (
    MAX_LISTED_NAMES,
    TOKEN_ID_COLUMN,
    USUAL_COLUMN_NAMES,
    configured_columns,
    detect_token_ids,
    name_matches,
    report_wrong_type,
    select_columns,
)
from mlm_tpu.readers.context import Place, RawRecord, ReadContext
from mlm_tpu.readers.input_file import InputFile
from mlm_tpu.readers.table import Cell, PlacedCells, Table

_SAMPLE_ITEMS = 100
_SAMPLE_CHARACTERS = 1 << 26
_MAX_NESTED_FIELDS = 100_000  # that are offered to data.column
_MISSING = object()
_INTEGERS = re.compile(r"-?[0-9]{1,18}+(?: -?[0-9]{1,18}+)*+")  # that fit in 64 bits
_decode_line = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None).decode

# ijson's prefixes for the values at the top level, and for the items of a list at the top level
_TOP_LEVEL = ""
_TOP_LEVEL_ITEMS = "item"
# A value's kind is the name of its first ijson event, except that lists of objects or of lists have their own.
_LIST = "start_array"
_OBJECT = "start_map"
_LIST_OF_OBJECTS = "list_of_objects"
_LIST_OF_LISTS = "list_of_lists"

_DEPTH_CHANGE = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}

# Found in ijson's message, which quotes the text around the error
_USUAL_MISTAKES = {
    r"(?s)lexical error: (invalid char in|malformed).*[:,[]\s*-?(NaN|Infinity)": (
        "it has NaN or Infinity.\nWrite null instead, or save it as JSON Lines, which may have them."
    ),
    r"(?s)parse error: (unallowed token|invalid object key).*,\s*[]}]": "it has a trailing comma.\nRemove that.",
    r"probable comment": "it has a comment.\nRemove that.",
    r"premature EOF": "it is cut short.\nDownload or copy it again.",
}

_Path = tuple[str, ...]  # the keys that lead to a nested field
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
    if file.piece is None:
        items = _parse_lines(file, context)
        first_items = _take_sample(items)
        return _records(chain(first_items, items), first_items, context)
    # Every piece goes by the file's first values, but counts only its own lines.
    counts = context.counts
    context.counts = Counter()
    try:
        first_items = _take_sample(_parse_lines(file, context))
    finally:
        context.counts = counts
    return _records(_parse_lines(file.text_of_piece(LINE_BREAK), context), first_items, context)


def read_json(file: InputFile, context: ReadContext) -> Iterator[RawRecord]:
    items = _parse_document(file, context)
    first_items = _take_sample(items)
    return _records(chain(first_items, items), first_items, context)


def json_lines_table(file: InputFile, context: ReadContext) -> Table | None:
    context.add_note("JSON")
    return _table(_parse_lines(file, context), context)


def json_table(file: InputFile, context: ReadContext) -> Table | None:
    return _table(_parse_document(file, context), context)


def _parse_document(file: InputFile, context: ReadContext) -> _Items:
    """The items of a list or of an object that holds a list, or objects one after another."""
    head = file.head_text.strip()
    if not head:
        return
    try:
        is_list = head.startswith("[")
        key = None if is_list else _find_records_key(file, context)
        if key is None:
            context.add_note("JSON")
            prefix = _TOP_LEVEL_ITEMS if is_list else _TOP_LEVEL
            record_depth = int(is_list)
        else:
            context.add_note(f"JSON, from the list {key!r}")
            prefix = _prefix_of_items(key)
            record_depth = 2
        values = ijson.items(_Utf8Reader(file, record_depth, context), prefix, multiple_values=True)
        for number, value in enumerate(values, 1):
            yield f"item {number}", value
    except InvalidOperation:
        raise UserError(f"{context.file} has a number whose exponent is out of range.\nPut it in quotes.") from None
    except (ijson.JSONError, UnicodeDecodeError) as error:
        # Nothing says where the next item begins, so this cannot be skipped.
        for pattern, cause in _USUAL_MISTAKES.items():
            if re.search(pattern, str(error)):
                raise UserError(f"{context.file} is not valid JSON: {cause}") from None
        raise UserError(
            f"{context.file} is not valid JSON in {file.encoding} ({first_line(error)}).\n"
            "Fix it, or set data.encoding. If it has one value per line, set data.format=jsonl."
        ) from None


def _prefix_of_items(key: str) -> str:
    """ijson's prefix for the items of the list under a top-level key. Its backends differ on an empty key."""
    events = ijson.parse(json.dumps({key: [None]}).encode())
    return next(prefix for prefix, event, _ in events if event == "null")


def _parse_lines(file: InputFile, context: ReadContext) -> _Items:
    for number, line in file.lines():
        if not line or line.isspace():
            context.counts["empty"] += 1
            continue
        if len(line) > limits.MAX_JSON_VALUES:
            json_limits.check_line(line, number, context)
        try:
            value = _decode_line(line)
        except RecursionError:
            context.report_bad_record(number, f"it has more than {limits.MAX_JSON_DEPTH} levels of nesting")
        except json.JSONDecodeError as error:
            context.report_bad_record(number, f"this is not JSON ({_syntax_problem(line, error)})")
        else:
            yield number, value


def _syntax_problem(line: str, error: json.JSONDecodeError) -> str:
    rest = line[error.pos :].strip()
    if rest.startswith(("#", "//", "/*")):
        return "JSON has no comments"
    if rest == "," or (rest.startswith(("}", "]")) and line[: error.pos].rstrip().endswith(",")):
        return "it has a trailing comma"
    return f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"


class _Utf8Reader:
    """A file's text as the file of UTF-8 bytes that ijson needs."""

    def __init__(self, file: InputFile, record_depth: int, context: ReadContext) -> None:
        self._blocks = json_limits.checked_blocks(file.blocks(), record_depth, context)

    def read(self, size: int) -> bytes:
        if size == 0:  # ijson asks for nothing first, to learn whether it gets bytes.
            return b""
        return next(self._blocks, b"")


class _ObjectSummary:
    """The kind of value and the amount of text under each key of an object."""

    def __init__(self) -> None:
        self.kinds: dict[str, str] = {}
        self.text_sizes = Counter[str]()

    def add_event(self, key: str, depth: int, event: str, value: Any) -> None:
        """`depth` counts the brackets that are open after the event."""
        if event == _OBJECT and depth == 3 and self.is_list(key):
            self.kinds[key] = _LIST_OF_OBJECTS
        elif event == _LIST and depth == 3 and self.kinds.get(key) == _LIST:
            self.kinds[key] = _LIST_OF_LISTS
        else:
            self.kinds.setdefault(key, event)
            self.text_sizes[key] += len(value) if event == "string" else 0

    def is_list(self, key: str) -> bool:
        return self.kinds.get(key) in (_LIST, _LIST_OF_OBJECTS, _LIST_OF_LISTS)

    def largest_key(self) -> str:
        return max(self.text_sizes, key=self.text_sizes.__getitem__, default="")

    def dominates(self, key: str) -> bool:
        """Whether the key holds at least twice the text of any other."""
        other_sizes = [size for other, size in self.text_sizes.items() if other != key]
        return self.text_sizes[key] >= 2 * max(other_sizes, default=0)


def _find_records_key(file: InputFile, context: ReadContext) -> str | None:
    """The key of the list that holds the records, or None if the top-level values are the records."""
    summary = _summarize_only_object(file, context)
    if summary is None:
        return None
    key = _choose_records_key(summary, context)
    return key if summary.is_list(key) else None


def _summarize_only_object(file: InputFile, context: ReadContext) -> _ObjectSummary | None:
    """The summary of the file's top-level object, or None if more values follow it."""
    summary = _ObjectSummary()
    key = ""
    depth = 0
    has_ended = False
    for event, value in ijson.basic_parse(_Utf8Reader(file, 2, context), multiple_values=True):
        if has_ended:
            return None
        depth += _DEPTH_CHANGE.get(event, 0)
        if depth == 0:
            has_ended = True
        elif depth == 1 and event == "map_key":
            key = value
            context.check_limit(len(summary.kinds), limits.MAX_JSON_VALUES, "values", "its top level")
        elif depth > 1 or event not in _DEPTH_CHANGE:
            summary.add_event(key, depth, event, value)
    return summary


def _choose_records_key(summary: _ObjectSummary, context: ReadContext) -> str:
    """The key that data.column names, or one with a usual name, or the list that holds most of the text."""
    keys = list(summary.kinds)
    configured = [column for column in context.options.columns if isinstance(column, str)]
    wanted_names = configured or USUAL_COLUMN_NAMES
    named_keys = [key for key in keys if any(name_matches(key, name) for name in wanted_names)]
    largest = summary.largest_key()
    # Beside a large list of objects, a key such as "content" only describes the file.
    largest_holds_objects = summary.kinds.get(largest) == _LIST_OF_OBJECTS
    if named_keys and (configured or not largest_holds_objects):
        return named_keys[0]

    is_clear_choice = summary.is_list(largest) and summary.dominates(largest)
    parents = [name.partition(".")[0] for name in configured if "." in name]
    objects = [key for key in keys if summary.kinds[key] == _OBJECT]
    named_objects = [key for key in objects if any(name_matches(key, parent) for parent in parents)]
    if named_objects and not is_clear_choice:
        return named_objects[0]
    may_choose_ids = context.accepts_token_ids and not configured and not any(summary.text_sizes.values())
    if may_choose_ids and summary.kinds.get(TOKEN_ID_COLUMN) == _LIST_OF_LISTS:
        return TOKEN_ID_COLUMN
    if len(keys) > 1 and not is_clear_choice:
        raise UserError(
            f"{context.file} is one object, with the keys {', '.join(keys[:MAX_LISTED_NAMES])}.\n"
            "Set data.column to the key that holds the records, or to '*' for all."
        )
    return largest


def _records(items: _Items, first_items: list[tuple[Place, Any]], context: ReadContext) -> Iterator[RawRecord]:
    """The records of JSON values. The file's first values decide whether all must be objects or strings."""
    sample = [value for _, value in first_items]
    sample_objects = [value for value in sample if isinstance(value, dict)]
    has_keys = any(sample_objects)
    if has_keys:
        return _records_of_objects(items, sample_objects, context)
    detect_token_ids(_count_ids(sample), context)
    return _records_of_strings(items, context)


def _take_sample(items: _Items) -> list[tuple[Place, Any]]:
    """The first items. There are fewer of very large ones."""
    sample = []
    characters = 0
    for place, value in items:
        sample.append((place, value))
        cells = value.values() if isinstance(value, dict) else [value]
        characters += sum(len(cell) for cell in cells if isinstance(cell, str))
        if len(sample) == _SAMPLE_ITEMS or characters > _SAMPLE_CHARACTERS:
            break
    return sample


def _nested_paths(sample: list[dict[str, Any]]) -> list[_Path]:
    """The fields within the objects that the sample's objects hold, outer ones first."""
    paths: dict[_Path, None] = {}
    objects: deque[tuple[_Path, dict[str, Any]]] = deque(((), value) for value in sample)
    while objects and len(paths) < _MAX_NESTED_FIELDS:
        path, parent = objects.popleft()
        for key, value in parent.items():
            if isinstance(value, dict):
                objects.append(((*path, key), value))
            elif path:
                paths[*path, key] = None
    return list(paths)


def _value_at(value: Any, path: _Path) -> Any:
    """A nested field's value. The fields of a null are null."""
    for key in path:
        if value is None:
            return None
        if not isinstance(value, dict) or key not in value:
            return _MISSING
        value = value[key]
    return value


def _keys(sample: list[dict[str, Any]], context: ReadContext) -> list[str]:
    names = list(dict.fromkeys(chain.from_iterable(sample)))
    if len(sample) > 1:
        context.check_limit(len(names), limits.MAX_COLUMNS, "columns", "its first objects")
    return names


def _table(items: _Items, context: ReadContext) -> Table | None:
    first_items = _take_sample(items)
    if not first_items:
        return None
    items = chain(first_items, items)
    sample = [value for _, value in first_items if isinstance(value, dict)]
    if not any(sample):
        return _table_of_values(items, first_items, context)
    names = _keys(sample, context)
    nested = _nested_paths(sample)
    paths = [(name,) for name in names] + nested

    def read(columns: list[int]) -> Iterator[PlacedCells]:
        for place, item in items:
            values = [_value_at(item, paths[index]) for index in columns]
            if not isinstance(item, dict):
                context.report_bad_record(place, "this is not an object, as the other records are")
            elif _MISSING in values:
                path = paths[columns[values.index(_MISSING)]]
                context.report_bad_record(place, f"the key {'.'.join(path)!r} is missing")
            else:
                yield place, list(map(_to_cell_or_list, values))

    sample_rows = [[_to_cell_or_list(value.get(name)) for name in names] for value in sample]
    return Table(names, sample_rows, read, nested_names=[".".join(path) for path in nested])


def _table_of_values(items: _Items, first_items: list[tuple[Place, Any]], context: ReadContext) -> Table:
    """Strings or lists, as a table of one column."""
    options = context.options
    if len(configured_columns(options)) > len(options.columns):
        raise UserError(
            f"The records of {context.file} are not objects, so they have no keys for a label, a pair or a split.\n"
            'Save one object for each row, such as {"text": ..., "label": ...}. In pandas, use orient="records".'
        )
    name = str(options.columns[0]) if options.columns else ""
    sample = [[_to_cell_or_list(value)] for _, value in first_items]
    return Table([name], sample, lambda columns: ((place, [_to_cell_or_list(value)]) for place, value in items))


def _records_of_objects(items: _Items, sample: list[dict[str, Any]], context: ReadContext) -> Iterator[RawRecord]:
    names = _keys(sample, context)
    sample_rows = [[_to_cell(value.get(name)) for name in names] for value in sample]
    nested = _nested_paths(sample)
    paths = [(name,) for name in names] + nested
    selection = select_columns(
        names,
        sample_rows,
        context,
        nested_names=[".".join(path) for path in nested],
        count_ids=lambda index: _count_ids([_value_at(value, paths[index]) for value in sample]),
    )
    used_paths = {index: paths[index] for index in selection.used_columns}
    converters = dict.fromkeys(used_paths, _to_cell)
    if context.detected.has_token_ids:
        converters[selection.text_columns[0]] = _to_token_ids
    first_path = paths[selection.text_columns[0]]
    is_one_key = len(selection.used_columns) == 1 and len(first_path) == 1 and not context.detected.has_token_ids

    for place, value in items:
        if not isinstance(value, dict):
            context.report_bad_record(place, "this is not an object, as the other records are")
            continue
        if is_one_key:  # The usual case, in a fraction of the time
            text = _to_cell(value.get(first_path[0], _MISSING))
            if text is not None:
                yield RawRecord(text.strip(), place)
                continue
        cells: dict[int, Any] = {}
        for index, path in used_paths.items():
            cells[index] = converters[index](_value_at(value, path))
        if None not in cells.values():
            yield from selection.records(cells, place)
            continue
        missing = [".".join(path) for path in used_paths.values() if _value_at(value, path) is _MISSING]
        if missing:
            context.report_bad_record(place, f"the key {missing[0]!r} is missing")
        else:
            report_wrong_type(place, context)


def _records_of_strings(items: _Items, context: ReadContext) -> Iterator[RawRecord]:
    has_token_ids = context.detected.has_token_ids
    for place, value in items:
        if isinstance(value, dict) and not has_token_ids:
            context.report_bad_record(place, "this is not a string, as the other records are")
            continue
        cell = _to_token_ids(value) if has_token_ids else _to_cell(value)
        if cell is None:
            report_wrong_type(place, context)
        else:
            yield RawRecord(cell.strip(), place)


def _to_cell(value: Any) -> str | None:
    """A JSON value as text. None for a list, an object, or a string with half a surrogate pair."""
    if isinstance(value, str):
        return value if value.isascii() or _is_valid_unicode(value) else None
    if value is None:
        return ""
    if isinstance(value, bool | int | Decimal):
        return str(value).lower()  # JSON's spelling of True and of 1E+5
    return None


def _to_cell_or_list(value: Any) -> Cell | None:
    if not isinstance(value, list):
        return _to_cell(value)
    items = [item for item in map(_to_cell, value) if item is not None]
    return items if len(items) == len(value) else None


def _to_token_ids(value: Any) -> str | None:
    """A list of integers as the text of a `RawRecord`. None for any other value but null."""
    if value is None or value == []:
        return ""
    if not isinstance(value, list):
        return None
    text = " ".join(map(str, value))
    return text if _INTEGERS.fullmatch(text) and text.count(" ") + 1 == len(value) else None


def _count_ids(values: list[Any]) -> int:
    """The integers in those values that are lists of them. 0 if any value is text, or if most lists are of others."""
    lists = [value for value in values if value and isinstance(value, list)]
    id_lists = [value for value in lists if _to_token_ids(value)]
    if any(map(_to_cell, values)) or 2 * len(id_lists) <= len(lists):
        return 0
    return sum(map(len, id_lists))


def _is_valid_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
