"""What the readers share: the rows that they give, and the account of what they pass over."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.errors import UserError

MOST_CHARACTERS = 1 << 29  # in one record; the longest human chromosome has half as many
_MOST_NOTES = 8


class RawRecord(NamedTuple):
    text: str  # empty for an empty cell or entry
    place: str | int  # a line's number, or words such as "row 3"
    label: str | None = None  # a FASTA id, or the cell that data.holdout_by names


@dataclass
class ReadContext:
    """One pass over some files."""

    options: ReadingOptions
    counts: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)  # what was found by itself, for the user to check
    file: object = None

    def where(self, place: str | int) -> str:
        return f"{self.file}, {'line ' if isinstance(place, int) else ''}{place}"

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < _MOST_NOTES:
            self.notes.append(text)

    def bad(self, place: str | int, cause: str, remedy: str = "Mend it") -> None:
        """A record that cannot be read. Returns only if the user has chosen to skip those."""
        if self.options.on_error != "skip":
            raise UserError(f"{self.where(place)}: {cause}.\n{remedy}, or set data.on_error=skip to leave such out.")
        self.counts["skipped"] += 1

    def require_size(self, characters: int, place: str | int) -> None:
        if characters > MOST_CHARACTERS:
            raise UserError(
                f"{self.where(place)}: a record has more than {MOST_CHARACTERS:,} characters.\n"
                "Check the file's line breaks and data.unit, or cut the record into several."
            )
