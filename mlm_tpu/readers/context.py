"""What all readers share: the record that they yield, and the context that counts and reports what they skip."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.errors import UserError

MAX_RECORD_CHARACTERS = 1 << 29  # twice the longest human chromosome
_MAX_NOTES = 8

Place = int | str  # of a record in its file: a line number, or words such as "row 3"


class RawRecord(NamedTuple):
    """A record as its file has it, before data.transform."""

    text: str  # empty for an empty cell or FASTA entry
    place: Place
    label: str | None = None  # a FASTA id, or the cell that data.holdout_by names


@dataclass
class ReadContext:
    """The options and the running statistics of one pass over some files."""

    options: ReadingOptions
    counts: Counter[str] = field(default_factory=Counter)  # Token stores keep these, so the keys are fixed.
    notes: list[str] = field(default_factory=list)  # what was detected, for the user to check
    file: object = None  # the file that is being read

    def where(self, place: Place) -> str:
        """The current file and a place in it, for a message."""
        if isinstance(place, int):
            return f"{self.file}, line {place}"
        return f"{self.file}, {place}"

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
            raise UserError(
                f"{self.where(place)}: a record has more than {MAX_RECORD_CHARACTERS:,} characters.\n"
                "Check the file's line breaks and data.unit, or split the record into several."
            )
