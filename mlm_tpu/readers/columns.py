"""Choosing the columns of a table that hold the records."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.errors import UserError
from mlm_tpu.readers.context import Place, RawRecord, ReadContext
from mlm_tpu.readers.records import RecordBatch

USUAL_COLUMN_NAMES = {
    # Text
    "text",
    "texts",
    "content",
    "sentence",
    "sentences",
    "document",
    "body",
    "paragraph",
    # Sequences
    "sequence",
    "sequences",
    "seq",
    "protein_sequence",
    "aa_sequence",
    "sequence_aa",
    # Antibody chains in the Observed Antibody Space
    "sequence_alignment_aa",
    "sequence_alignment_aa_heavy",
    "sequence_alignment_aa_light",
}
TOKEN_ID_COLUMN = "input_ids"
_USUAL_TOKEN_ID_NAMES = {TOKEN_ID_COLUMN, "token_ids", "tokens"}
# What a tokenizer saves beside the ids
_NEVER_TOKEN_IDS = {"attention_mask", "special_tokens_mask", "token_type_ids", "position_ids", "word_ids"}
NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")  # also a date or a time
MAX_LISTED_NAMES = 12  # in a message
_MAX_SHOWN_NAME_LENGTH = 40

SampleRows = Sequence[Sequence[str | None]]  # None is a cell that is not text, such as a list


@dataclass(frozen=True)
class ColumnSelection:
    """The columns to read, by index, and how a row of them becomes records."""

    text_columns: list[int]
    join: str | None = None  # data.join. Without it, each text column gives a record of its own.
    group_column: int | None = None  # the column that data.holdout_by names
    file_group: str | None = None  # the group of all rows, if data.holdout_by names a key of the file's metadata

    @property
    def used_columns(self) -> list[int]:
        if self.group_column is None:
            return self.text_columns
        return [*self.text_columns, self.group_column]

    def records(self, cells: Sequence[str] | Mapping[int, str], place: Place) -> Iterator[RawRecord]:
        """The records of one row."""
        group = self.file_group if self.group_column is None else cells[self.group_column].strip()
        if self.join is None:
            for index in self.text_columns:
                yield RawRecord(cells[index].strip(), place, group)
        else:
            texts = [cells[index].strip() for index in self.text_columns]
            yield RawRecord(self.join.join(filter(None, texts)), place, group)

    def batch(self, cells: Mapping[int, Sequence[str]], places: Sequence[Place]) -> RecordBatch:
        """The records of several rows, from the cells of each used column."""
        columns = [list(map(str.strip, cells[index])) for index in self.text_columns]
        labels: Sequence[str | None] = [self.file_group] * len(places)
        if self.group_column is not None:
            labels = list(map(str.strip, cells[self.group_column]))
        if len(columns) == 1:
            return RecordBatch(columns[0], places, labels)
        if self.join is not None:
            texts = [self.join.join(filter(None, row)) for row in zip(*columns, strict=True)]
            return RecordBatch(texts, places, labels)
        width = len(columns)
        return RecordBatch(_row_by_row(columns), _row_by_row([places] * width), _row_by_row([labels] * width))


def _row_by_row(columns: Sequence[Sequence[Any]]) -> list[Any]:
    return list(chain.from_iterable(zip(*columns, strict=True)))


def normalize_name(name: str) -> str:
    """A column's name without its case and spacing."""
    folded = name.strip().casefold()
    # The search for a header comes here with every cell of 200 rows, and a pattern is slow on long sequences.
    return folded if folded.isalnum() else re.sub(r"[\s_]+", "_", folded)


def name_matches(name: str, wanted: str) -> bool:
    """Whether a column's name is the wanted one, which may be a pattern with `*`."""
    name = normalize_name(name)
    wanted = normalize_name(wanted)
    return name == wanted or ("*" in wanted and fnmatchcase(name, wanted))


def is_usual_name(name: str) -> bool:
    return normalize_name(name) in USUAL_COLUMN_NAMES


def configured_columns(options: ReadingOptions) -> list[str | int]:
    """The entries of data.column, and those of the keys that name the other columns of labelled data."""
    pair = [] if options.pair is None else [options.pair]
    return [*options.columns, *pair, *options.label_columns, *options.split_columns]


def configured_names(options: ReadingOptions) -> list[str]:
    """The configured columns that are names, not numbers."""
    return [column for column in configured_columns(options) if isinstance(column, str)]


def select_columns(
    names: list[str],
    sample: SampleRows,
    context: ReadContext,
    metadata: Mapping[str, object] | None = None,
    nested_names: Sequence[str] = (),
    count_ids: Callable[[int], int] = lambda index: 0,
) -> ColumnSelection:
    """The columns that the options name, or else the one that clearly holds the records.

    `metadata` is what a line above the header says of the whole file. `nested_names`, such as "doc.text", are chosen
    only by name, and their indices follow those of `names`. `count_ids` gives the number of integers in a column's
    first rows if it holds lists of them, and else 0.
    """
    options = context.options
    all_names = [*names, *nested_names]
    text_columns = []
    for wanted in options.columns:
        text_columns += find_columns(names, nested_names, wanted, "data.column", context)
    if not text_columns:
        text_columns = [detect_text_column(names, nested_names, sample, context, range(len(names)), count_ids)]
    labels = [repr(all_names[index].strip() or index) for index in text_columns]
    context.add_note(f"the column {' and '.join(labels)}")
    context.detected.names = all_names
    context.detected.top_level_columns = len(names)
    context.detected.sample = sample
    context.detected.text_columns = text_columns
    if len(text_columns) == 1 and _may_name_token_ids(all_names[text_columns[0]], options):
        detect_token_ids(count_ids(text_columns[0]), context)

    group_column, file_group = find_group(names, nested_names, metadata, context)
    return ColumnSelection(text_columns, options.join, group_column, file_group)


def find_group(
    names: list[str], nested_names: Sequence[str], metadata: Mapping[str, object] | None, context: ReadContext
) -> tuple[int | None, str | None]:
    """What data.holdout_by names: a column, or else the value of a key of the file's metadata."""
    group_name = context.options.group_column
    if group_name is None:
        return None, None
    for key, value in (metadata or {}).items():
        if name_matches(key, group_name):
            return None, str(value)
    wanted = int(group_name) if group_name.isdecimal() else group_name
    group_columns = find_columns(names, nested_names, wanted, "data.holdout_by", context)
    return group_columns[0], None


def _may_name_token_ids(name: str, options: ReadingOptions) -> bool:
    """Labels are lists of integers too. So a column must have a usual name, or be the one that the user chose."""
    if options.columns:
        return normalize_name(name) not in _NEVER_TOKEN_IDS
    return is_usual_name(name) or normalize_name(name) in _USUAL_TOKEN_ID_NAMES


def detect_token_ids(sampled_ids: int, context: ReadContext) -> None:
    """Note that the file's records are token ids, if its first records are lists that hold `sampled_ids` integers."""
    if not sampled_ids or not context.accepts_token_ids:
        return
    if context.options.transform:
        raise UserError(
            f"{context.file} holds token ids, but data.transform works on text.\n"
            "Remove data.transform, or set data.column to a column of strings."
        )
    context.detected.has_token_ids = True
    context.add_note("token ids")


def report_wrong_type(place: Place, context: ReadContext) -> None:
    """Report a value that is not what the file's records are."""
    if context.detected.has_token_ids:
        context.report_bad_record(place, "the value is not a list of token ids, as the other records are")
    else:
        context.report_bad_record(place, "the value is not text", _not_text_remedy(context))


def find_columns(
    names: list[str], nested_names: Sequence[str], wanted: str | int, key: str, context: ReadContext
) -> list[int]:
    """The columns that the config key `key` asks for. Only a pattern may find several."""
    found = _matching_columns(names, wanted)
    if not found and isinstance(wanted, str):
        found = [len(names) + index for index in _matching_columns(nested_names, wanted)]
    if not found:
        columns = describe_columns(names, range(len(names))) + describe_nested(nested_names)
        is_csv = context.detected.format in ("csv", "tsv")
        other_remedy = ", or set data.header and data.delimiter if those are not its columns" if is_csv else ""
        raise UserError(
            f"{context.file} has no column {wanted!r}, but {columns}.\nSet {key} to one of them{other_remedy}."
        )
    is_pattern = "*" in str(wanted)
    if len(found) > 1 and not is_pattern:
        columns = describe_columns([*names, *nested_names], found)
        raise UserError(
            f"{context.file} has several columns named {wanted!r}: {columns}.\nSet {key} to the number of one."
        )
    return found


def _matching_columns(names: Sequence[str], wanted: str | int) -> list[int]:
    if isinstance(wanted, int) and wanted < len(names):
        return [wanted]
    wanted = str(wanted)  # A number past the last column is a name.
    exact = [index for index, name in enumerate(names) if name.strip() == wanted]
    if exact:
        return exact
    return [index for index, name in enumerate(names) if name_matches(name, wanted)]


def detect_text_column(
    names: list[str],
    nested_names: Sequence[str],
    sample: SampleRows,
    context: ReadContext,
    among: Sequence[int],
    count_ids: Callable[[int], int] = lambda index: 0,
) -> int:
    """The only column with a usual name, or else that of token ids, or else the only one with long cells."""
    columns = [[row[index] for row in sample if index < len(row)] for index in range(len(names))]
    excluded = set(range(len(names))).difference(among)
    for index in excluded:
        columns[index] = []
    text_sizes = [_text_size(cells) for cells in columns]
    largest_size = max(text_sizes)

    def holds_only_numbers(index: int) -> bool:
        return any(columns[index]) and text_sizes[index] == 0

    def may_have_long_cells(index: int) -> bool:
        has_unmeasured_cells = None in columns[index]
        return has_unmeasured_cells or 3 * text_sizes[index] > largest_size

    def has_only_labels_beside(index: int) -> bool:
        """Whether the only text beside these numbers is shorter than they are, and the same in every row."""
        is_constant = all(len(set(filter(None, columns[other]))) == 1 for other in among if text_sizes[other])
        return is_constant and 0 < largest_size < sum(map(len, filter(None, columns[index])))

    candidates = [index for index in among if is_usual_name(names[index])]
    # A usual name can mislead: "sequence" may be a running number.
    has_named_candidate = any(not holds_only_numbers(index) or has_only_labels_beside(index) for index in candidates)
    if not has_named_candidate and context.accepts_token_ids:
        id_columns = [index for index in among if normalize_name(names[index]) in _USUAL_TOKEN_ID_NAMES]
        # A column with more characters than there are ids may be the text that they were made from.
        id_columns = [index for index in id_columns if count_ids(index) > largest_size]
        if len(id_columns) == 1:
            return id_columns[0]
    if not has_named_candidate and any(text_sizes):
        candidates = [index for index in among if may_have_long_cells(index)]
    if not candidates:
        candidates = list(among)
    has_no_text = not any(text_sizes) and not any(None in cells for cells in columns)
    if len(candidates) > 1 and has_no_text:
        raise UserError(
            f"{context.file} has no column of text: its first rows have only numbers, dates or empty cells in "
            f"{describe_columns(names, candidates)}.\nCheck the file, or set data.column to read one all the same."
        )
    if len(candidates) > 1:
        listed = describe_columns(names, candidates) + describe_nested(nested_names)
        is_labelled = bool(context.options.label_columns)
        choice = "one, and data.pair to a second text" if is_labelled else "a name, a number or a list of them"
        raise UserError(
            f"{context.file} has several columns that may hold the records: {listed}.\nSet data.column to {choice}."
        )
    return candidates[0]


def _text_size(cells: Sequence[str | None]) -> int:
    """The characters in the cells that are not numbers."""
    return sum(len(cell) for cell in cells if cell and not NUMBER.fullmatch(cell.strip()))


def describe_nested(nested_names: Sequence[str]) -> str:
    """The end of a list of columns, such as ", with the nested fields 'doc.text'"."""
    listed = ", ".join(repr(name[: 2 * _MAX_SHOWN_NAME_LENGTH]) for name in nested_names[:MAX_LISTED_NAMES])
    return f", with the nested fields {listed}" if listed else ""


def _not_text_remedy(context: ReadContext) -> str:
    """What to do about a value that is a list or an object."""
    detected = context.detected
    parents = tuple(f"{detected.names[index]}." for index in detected.text_columns)
    fields = [name for name in detected.names if name.startswith(parents)]
    if context.accepts_token_ids and parents == (f"{TOKEN_ID_COLUMN}.",):
        return "Save token ids as lists of integers, with no string in their column"
    example = f", such as {' or '.join(fields[:3])}" if fields else ""
    return f"Set data.column to a column of strings{example}"


def describe_columns(names: list[str], indices: Sequence[int]) -> str:
    """A list for a message, such as "0 ('id'), 1 ('text')"."""
    labels = []
    for index in indices[:MAX_LISTED_NAMES]:
        name = names[index].strip()[:_MAX_SHOWN_NAME_LENGTH]
        labels.append(f"{index} ({name!r})" if name else str(index))
    description = ", ".join(labels)
    if len(indices) > MAX_LISTED_NAMES:
        description += f" and {len(indices) - MAX_LISTED_NAMES} more"
    return description
