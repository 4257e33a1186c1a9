"""What all readers share: the record that they yield, and the context that counts and reports what they skip."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.errors import UserError
from mlm_tpu.readers.byte_ranges import count_lines
from mlm_tpu.storage import Location

# The limits on one record. docs/data.md lists them.
MAX_RECORD_CHARACTERS = 1 << 29  # twice the longest human chromosome
MAX_RECORD_LINES = 10_000_000  # FASTA of the greatest size, in lines of 60, has fewer
MAX_BLANK_LINES = 2_000_000  # twice the rows of a spreadsheet
MAX_CSV_ROW_CHARACTERS = 1 << 28  # Python's csv takes 4 bytes for each, besides the line and the cell.
MAX_CSV_ROW_LINES = 5_000_000
MAX_COLUMNS = 250_000
MAX_JSON_DEPTH = 500
MAX_JSON_VALUES = 5_000_000
MAX_JSON_DIGITS = 4_300  # Python's own limit for an integer

_MAX_NOTES = 8

Place = int | str  # of a record in its file: a line number, or words such as "row 3"


class RawRecord(NamedTuple):
    """A record as its file has it, before data.transform."""

    text: str  # empty for an empty cell or FASTA entry. Token ids are spelled as in "101 7592 102".
    place: Place
    label: str | None = None  # a FASTA id, or the cell that data.holdout_by names


@dataclass
class Detected:
    """What a reader made of one file, for `checks` to judge."""

    format: str = ""
    head: str = ""  # the start of the file's text
    names: list[str] = field(default_factory=list)  # of its columns, and then of their nested fields
    top_level_columns: int = 0
    sample: Sequence[Sequence[str | None]] = ()  # its first rows, without nested fields
    text_columns: list[int] = field(default_factory=list)
    first_row_line: int | None = None  # where the first row of a CSV file ends, if no header was found
    header_line: int | None = None  # where its header ends, if one was
    has_token_ids: bool = False  # in place of text


@dataclass
class ReadContext:
    """The options and the running statistics of one pass over some files."""

    options: ReadingOptions
    counts: Counter[str] = field(default_factory=Counter)  # Token stores keep these, so the keys are fixed.
    notes: list[str] = field(default_factory=list)  # what was detected, for the user to check
    file: Location | None = None  # the file that is being read
    detected: Detected = field(default_factory=Detected)  # in that file
    accepts_token_ids: bool = False  # Otherwise a list of integers is a bad record, as any list is.
    labels_are_text: bool = False  # In CSV, one that spells a list, such as [1, 2], is then not taken for one.
    first_byte: int = 0  # of the piece that is being read. Its lines are numbered from there.
    position: int = 0  # how many of the file's bytes, as it is stored, lie behind the reader

    def start_file(self, file: Location) -> None:
        self.file = file
        self.detected = Detected()
        self.first_byte = 0
        self.position = 0

    def where(self, place: Place) -> str:
        """The current file and a place in it, for a message."""
        if not isinstance(place, int):
            return f"{self.file}, {place}"
        # This reads all that comes before the piece, so it waits until a message needs it.
        earlier_lines = count_lines(self.file, self.first_byte) if self.file and self.first_byte else 0
        return f"{self.file}, line {earlier_lines + place}"

    def add_note(self, note: str) -> None:
        if note not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(note)

    def report_bad_record(self, place: Place, cause: str, remedy: str = "Fix it") -> None:
        """Raise an error for an unreadable record, or only count it under data.on_error=skip."""
        if self.options.on_error != "skip":
            raise UserError(f"{self.where(place)}: {cause}.\n{remedy}, or set data.on_error=skip to skip bad records.")
        self.counts["skipped"] += 1

    def check_record_size(self, characters: int, place: Place) -> None:
        if characters > MAX_RECORD_CHARACTERS:
            raise self.limit_error(MAX_RECORD_CHARACTERS, "characters", place)

    def check_limit(self, count: int, limit: int, unit: str, place: Place) -> None:
        if count > limit:
            raise self.limit_error(limit, unit, place)

    def limit_error(self, limit: int, unit: str, place: Place) -> UserError:
        """A record past a limit is refused whatever data.on_error says: finding its end could take any time."""
        return UserError(
            f"{self.where(place)}: a record has more than {limit:,} {unit}.\n"
            "Check the file's line breaks and quotes, data.format and data.unit, or split the record into several."
        )
