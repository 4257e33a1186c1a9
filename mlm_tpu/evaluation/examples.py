"""Reading and checking the rows of an evaluation's files."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from mlm_tpu import console
from mlm_tpu.cache import Cache
from mlm_tpu.config.evaluations import Evaluation, SourcesKey
from mlm_tpu.errors import UserError
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.outputs import Outputs
from mlm_tpu.readers.rows import Row, as_text, read_rows
from mlm_tpu.readers.sources import list_source
from mlm_tpu.tasks.labels import as_number, quote
from mlm_tpu.tokenization.tokenizer import Tokenizer

T = TypeVar("T")


class Example(NamedTuple):
    """A row without an empty cell. A field that the evaluation does not read is ""."""

    text: str
    pair: str
    label: str
    split: str | None
    where: str


def read_examples(settings: Evaluation, key: SourcesKey = "path") -> list[Example]:
    """Every row of the files that this key of the entry names."""
    examples = []
    for source in settings.sources(key):
        listing = list_source(source, key, Outputs(caches=[Cache.at(None).root]))
        for note in listing.notes:
            console.say(f"Evaluation {settings.name}: {note}")
        examples += _read_corpus(Corpus(key, listing.files, settings.options(source)), settings.name)
    return examples


def sample(items: Sequence[T], max_records: int | None) -> list[T]:
    """A random subset in the same order. It depends only on how many items there are, and never on `seed`."""
    if max_records is None or len(items) <= max_records:
        return list(items)
    chosen = np.random.RandomState(0).permutation(len(items))[:max_records]  # NumPy never changes this stream.
    return [items[index] for index in sorted(chosen)]


def parse_numbers(examples: Sequence[Example]) -> list[float]:
    """Their labels."""
    numbers = []
    for example in examples:
        number = as_number(example.label)
        if number is None:
            raise UserError(
                f"{example.where}: the label {quote(example.label)} is not a finite number.\n"
                "Write it as 0.5 or 1e-3, or remove the row. Check label and header too."
            )
        numbers.append(number)
    return numbers


def require_different_labels(labels: Sequence[object], rows: str) -> None:
    """Neither a correlation nor a probe makes sense otherwise. `rows` says which these are."""
    if len(set(labels)) < 2:
        raise UserError(f"Its {len(labels):,} {rows} row(s) all have the same label.\nCheck label and max_records.")


def require_tokens(examples: Sequence[Example], tokenizer: Tokenizer) -> None:
    """A text without a token has no embedding and no likelihood."""
    texts = [(text, example.where) for example in examples for text in (example.text, example.pair) if text]
    _, lengths = tokenizer.encode_flat([text for text, _ in texts])
    if not lengths.all():
        text, where = texts[lengths.argmin()]
        raise UserError(f"{where}: the tokenizer makes no token of {quote(text)}.\nCorrect or remove the row.")


def _read_corpus(corpus: Corpus, name: str) -> list[Example]:
    context = ReadContext(corpus.options)
    examples = []
    for row in read_rows(corpus, context):
        problem = _problem(row)
        if problem:
            context.report_bad_record(row.place, problem, "Correct the row")
            continue
        text, pair, label = (as_text(cell or "").strip() for cell in (row.text, row.pair, row.label))
        examples.append(Example(text, pair, label, row.split, row.where))
    skipped = context.counts["skipped"]
    if not examples:
        raise corpus.empty_error(skipped)
    if skipped:
        console.warn(f"Evaluation {name}: {skipped:,} bad row(s) of {corpus.key} are skipped.")
    return examples


def _problem(row: Row) -> str | None:
    for name, cell in {"text": row.text, "pair's second text": row.pair, "label": row.label}.items():
        if cell is not None and not as_text(cell).strip():
            return f"the {name} is empty"
    if isinstance(row.label, list) and len(row.label) > 1:
        return "the label is a list, and an evaluation takes one value"
    return None
