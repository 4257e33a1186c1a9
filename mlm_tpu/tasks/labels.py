"""Checking a row's label, and numbering the classes."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlm_tpu.architectures import FineTuningTask
from mlm_tpu.errors import UserError
from mlm_tpu.readers.rows import Cell, Row, as_text
from mlm_tpu.tasks.words import as_words
from mlm_tpu.tokenization.tokenizer import Tokenizer

MAX_CLASSES = 100_000
_MAX_FLOAT32 = 3.4e38
_MAX_QUOTED_CHARACTERS = 60
_LISTED_CLASSES = 8
_WHOLE_NUMBER_AS_FLOAT = re.compile(r"-?[0-9]+\.0")


class BadRow(Exception):
    """What is wrong with one row. The caller knows where it is, and whether to skip it."""


def clean_row(row: Row, task: FineTuningTask, tokenizer: Tokenizer) -> Row:
    """The row in the form that its task reads: for tagging, a list of words and one of tags, and else a text."""
    if not as_text(row.text).strip():
        raise BadRow("the text is empty")
    if row.pair is not None and not as_text(row.pair).strip():
        raise BadRow("the cell of data.pair is empty")
    label = row.label
    has_no_class = task == "classification" and label == []  # which is an answer, where several are allowed
    if label is None or not (has_no_class or as_text(label).strip()):
        raise BadRow("the label is empty")

    if task == "tagging":
        words = as_words(row.text, tokenizer)
        return row._replace(text=words, label=_as_tags(label, len(words), is_sequence=bool(tokenizer.residues)))
    if task == "regression":
        _require_number(label)
    elif isinstance(label, list):
        label = [item.strip() for item in label if item.strip()]
    if task == "classification":
        label = _as_class(label) if isinstance(label, str) else list(map(_as_class, label))
    pair = None if row.pair is None else as_text(row.pair)
    return row._replace(text=as_text(row.text), pair=pair, label=label)


def require_one_label(row: Row) -> None:
    if len(labels_of(row)) != 1:
        raise BadRow(f"it has {len(labels_of(row))} labels")


def labels_of(row: Row) -> list[str]:
    """Its classes, its tags or its reference texts."""
    assert row.label is not None, "the row is clean"
    return [row.label] if isinstance(row.label, str) else row.label


@dataclass(frozen=True)
class Classes:
    """The classes of a classifier, or the tags of a tagger."""

    names: tuple[str, ...]
    ids: dict[str, int]  # by name, and by number too if the training rows have numbers

    @classmethod
    def choose(cls, rows: Iterable[Row], given: Sequence[str] | None, head_classes: Sequence[str]) -> "Classes":
        """Those that are given, else a loaded head's if the training rows fit them, else the rows' own, sorted."""
        found = {label for row in rows for label in labels_of(row)}
        if given:
            return cls._named(given, found)
        fits_by_name = bool(found) and found.issubset(head_classes)
        fits_by_number = _are_numbers_of(found, head_classes) and len(found) == len(head_classes)
        if fits_by_name or fits_by_number:
            return cls._named(head_classes, found)
        _require_usable_count(found)
        return cls._named(sorted(found, key=_natural_order), found)

    @classmethod
    def _named(cls, names: Sequence[str], found: set[str]) -> "Classes":
        ids = {name: number for number, name in enumerate(names)}
        if _are_numbers_of(found, names):
            ids |= {str(number): number for number in range(len(names))}
        return cls(tuple(names), ids)

    def require_known(self, row: Row, missing_from: str) -> None:
        for label in labels_of(row):
            if label not in self.ids:
                listed = ", ".join(map(quote, list(self.ids)[:_LISTED_CLASSES]))
                more = f" and {len(self.ids) - _LISTED_CLASSES:,} more" if len(self.ids) > _LISTED_CLASSES else ""
                raise BadRow(f"the label {quote(label)} is not in {missing_from}, which has {listed}{more}")

    def encode(self, row: Row) -> list[int]:
        return [self.ids[label] for label in labels_of(row)]


def _are_numbers_of(labels: set[str], names: Sequence[str]) -> bool:
    """Whether the labels are the classes' numbers, from 0, and cannot be their names."""
    return bool(labels) and labels.isdisjoint(names) and labels.issubset(map(str, range(len(names))))


def _as_class(label: str) -> str:
    """1.0 is the class 1: pandas saves a column of whole numbers so once it has had an empty cell."""
    return label.partition(".")[0] if _WHOLE_NUMBER_AS_FLOAT.fullmatch(label) else label


def _as_tags(label: Cell, words: int, *, is_sequence: bool) -> list[str]:
    """A list, tags with spaces between them, or one letter for each residue."""
    if isinstance(label, list):
        tags = [tag.strip() for tag in label]
    elif is_sequence and len(label.split()) == 1 and words > 1:
        tags = list(label.strip())
    else:
        tags = label.split()
    if len(tags) != words:
        raise BadRow(f"it has {words:,} {'residue' if is_sequence else 'word'}(s), but {len(tags):,} tag(s)")
    if not all(tags):
        raise BadRow(f"tag {tags.index('') + 1:,} is empty")
    return tags


def _require_number(label: Cell) -> None:
    if isinstance(label, list):
        raise BadRow("the label is a list, and regression takes one number")
    number = as_number(label)
    if number is None or abs(number) >= _MAX_FLOAT32:
        raise BadRow(f"the label {quote(label)} is not a finite number, such as 0.5 or 1e-3")


def as_number(label: str) -> float | None:
    """None unless it is a finite number."""
    try:
        number = float(label)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _natural_order(label: str) -> tuple[float, str]:
    """Numbers come first, by their value: 2 stands before 10."""
    number = as_number(label)
    return math.inf if number is None else number, label


def _require_usable_count(found: set[str]) -> None:
    if len(found) < 2:
        only = f"only the label {quote(min(found))}" if found else "no label"
        raise UserError(
            f"The training rows have {only}, so there is nothing to learn.\n"
            "Check data.label, and data.max_records if the file is sorted by label."
        )
    if len(found) > MAX_CLASSES:
        raise UserError(
            f"The training rows have {len(found):,} different labels, and the limit is {MAX_CLASSES:,}.\n"
            "Check data.label. For numbers, set objective.name=regression."
        )


def quote(label: str) -> str:
    return repr(label[:_MAX_QUOTED_CHARACTERS])
