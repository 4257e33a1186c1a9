"""What the readers of CSV, JSON and Arrow offer for labelled data: any of a table's columns, row by row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mlm_tpu.readers.context import Place

Cell = str | list[str]  # Numbers are spelled as the file has them. An empty cell is "".
PlacedCells = tuple[Place, Sequence[Cell | None]]  # None is a value that no cell can hold, such as an object.


@dataclass(frozen=True)
class Table:
    names: list[str]
    sample: Sequence[Sequence[Cell | None]]  # the first rows, without nested fields
    read: Callable[[list[int]], Iterator[PlacedCells]]  # the cells of these columns, in this order
    nested_names: Sequence[str] = ()  # Their indices follow those of `names`.
    metadata: Mapping[str, object] | None = None  # what a line above the header says of the whole file
    spells_lists: bool = False  # Every cell is a string, as in CSV, so a list can only be spelled out.

    def name(self, index: int) -> str:
        return [*self.names, *self.nested_names][index].strip() or str(index)

    def sample_of(self, index: int) -> list[Cell | None]:
        return [row[index] for row in self.sample if index < min(len(row), len(self.names))]


def as_text(cell: Cell) -> str:
    """A list, such as of sentences, is joined with spaces."""
    return cell if isinstance(cell, str) else " ".join(item.strip() for item in cell)
