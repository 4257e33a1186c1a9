"""Reading labelled data: rows with named fields, where a corpus for pretraining has one text per record."""

from typing import NamedTuple

from mlm_tpu.readers.context import Place
from mlm_tpu.storage import Location

Cell = str | list[str]  # Numbers are spelled as the file has them. An empty cell is "".


class Row(NamedTuple):
    """A field whose column the options do not name is None."""

    text: Cell
    file: Location
    place: Place
    pair: Cell | None = None
    label: Cell | None = None
    split: str | None = None  # "train", "validation" or "test", from data.split_column
    group: str | None = None  # a FASTA id, or the cell that data.holdout_by names

    @property
    def where(self) -> str:
        """The file and the place in it, for a message."""
        return f"{self.file}, line {self.place}" if isinstance(self.place, int) else f"{self.file}, {self.place}"


def as_text(cell: Cell) -> str:
    """A list, such as of sentences, is joined with spaces."""
    return cell if isinstance(cell, str) else " ".join(item.strip() for item in cell)
