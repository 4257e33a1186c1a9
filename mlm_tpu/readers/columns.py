"""Which columns of a table hold the records."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from mlm_tpu.errors import UserError
from mlm_tpu.readers.context import RawRecord, ReadContext

_CHAINS = "sequence_alignment_aa", "sequence_alignment_aa_heavy", "sequence_alignment_aa_light"
USUAL_NAMES = {
    *("text", "texts", "content", "sentence", "sentences", "document", "body", "paragraph"),
    *("sequence", "sequences", "seq", "protein_sequence", "aa_sequence", "sequence_aa", *_CHAINS),
}
NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")
_MOST_LISTED = 12
Sample = Sequence[Sequence[str | None]]  # some rows; None is a cell that is not text, such as a list


def plain(name: str) -> str:
    """A column's name without its case and spacing."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def is_named(name: str, wanted: str) -> bool:
    return plain(name) == plain(wanted) or ("*" in wanted and fnmatchcase(plain(name), plain(wanted)))


@dataclass(frozen=True)
class Columns:
    chosen: list[int]
    join: str | None
    group: int | None  # the column of data.holdout_by
    fixed_group: str | None = None

    @property
    def used(self) -> list[int]:
        return self.chosen + ([] if self.group is None else [self.group])

    def rows(self, cells: Sequence[str] | dict[int, str], place: int | str) -> Iterator[RawRecord]:
        label = self.fixed_group if self.group is None else cells[self.group].strip()
        texts = [cells[index].strip() for index in self.chosen]
        for text in texts if self.join is None else [self.join.join(filter(None, texts))]:
            yield RawRecord(text, place, label)


def choose_columns(
    names: list[str], sample: Sample, reading: ReadContext, about: dict[str, object] | None = None
) -> Columns:
    """`about` is what a metadata line says of the whole file."""
    options = reading.options
    chosen = [index for wanted in options.columns for index in _find(names, wanted, "data.column", reading)]
    chosen = chosen or [_clear_choice(names, sample, reading)]
    reading.note("the column " + " and ".join(repr(names[index].strip() or index) for index in chosen))
    if options.group_column is None:
        return Columns(chosen, options.join, None)
    for key, value in (about or {}).items():
        if is_named(key, options.group_column):
            return Columns(chosen, options.join, None, str(value))
    wanted = int(options.group_column) if options.group_column.isdecimal() else options.group_column
    return Columns(chosen, options.join, _find(names, wanted, "data.holdout_by", reading)[0])


def _find(names: list[str], wanted: str | int, key: str, reading: ReadContext) -> list[int]:
    if isinstance(wanted, int):
        found = [wanted] if wanted < len(names) else []
    else:
        found = [index for index, name in enumerate(names) if name.strip() == wanted]
        found = found or [index for index, name in enumerate(names) if is_named(name, wanted)]
    if not found:
        raise UserError(
            f"{reading.file} has no column {wanted!r}, but {_listed(names, range(len(names)))}.\n"
            f"Set {key} to one of them, or data.header and data.delimiter if those are not its columns."
        )
    if len(found) > 1 and "*" not in str(wanted):
        raise UserError(f"{reading.file} has the columns {_listed(names, found)}.\nSet {key} to the number of one.")
    return found


def _clear_choice(names: list[str], sample: Sample, reading: ReadContext) -> int:
    """The only column with a usual name, or else the only one with long cells."""
    columns = [[row[index] for row in sample if index < len(row)] for index in range(len(names))]
    sizes = [sum(len(cell) for cell in cells if cell and not NUMBER.fullmatch(cell.strip())) for cells in columns]
    likely = [index for index, name in enumerate(names) if plain(name) in USUAL_NAMES]
    # "sequence" may also name a running number.
    if any(sizes) and all(any(columns[index]) and not sizes[index] for index in likely):
        likely = [index for index, size in enumerate(sizes) if 3 * size > max(sizes) or None in columns[index]]
    likely = likely or list(range(len(names)))
    if len(likely) > 1:
        raise UserError(
            f"{reading.file} has several columns that may hold the records: {_listed(names, likely)}.\n"
            "Set data.column to a name, a number or a list of them."
        )
    return likely[0]


def _listed(names: list[str], indices: Sequence[int]) -> str:
    shown = [f"{index} ({names[index].strip()[:40]!r})" if names[index].strip() else str(index) for index in indices]
    return ", ".join(shown[:_MOST_LISTED]) + (f" and {len(shown) - _MOST_LISTED} more" * (len(shown) > _MOST_LISTED))
