"""The first records of a file, and what the checks find in them."""

from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from mlm_tpu.errors import UserError
from mlm_tpu.readers import non_text
from mlm_tpu.readers.context import Detected, RawRecord, ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.storage import Location

SAMPLE_RECORDS = 100
_SAMPLE_CHARACTERS = 1 << 22
_MAX_SHOWN_CHARACTERS = 60
NEVER_TEXT = (non_text.URLS, non_text.FILE_NAMES, non_text.JSON)


class Finding(NamedTuple):
    kind: str  # Only the first warning of each kind is shown.
    message: str  # the cause and the remedy
    refuses: bool = False


@dataclass(frozen=True)
class Sample:
    file: Location
    detected: Detected
    records: list[RawRecord]


def take_sample(corpus: Corpus, file: Location, count: int) -> Sample:
    context = ReadContext(corpus.options, accepts_token_ids=True)
    records = []
    characters = 0
    try:
        with closing(corpus.raw_records([file], context)) as raw_records:
            for record in islice(raw_records, count):
                records.append(record)
                characters += len(record.text)
                if characters > _SAMPLE_CHARACTERS:
                    break
    finally:
        _refuse_code_fence(file, context)  # It is the true cause of whatever else went wrong.
    return Sample(file, context.detected, records)


def _refuse_code_fence(file: Location, context: ReadContext) -> None:
    is_fenced = context.detected.head.lstrip().startswith("```")
    if is_fenced and context.detected.format != "text" and context.options.on_error != "skip":
        raise UserError(f"{file} is wrapped in a Markdown code fence.\nRemove the lines that start with ```.") from None


def classify(corpus: Corpus, file: Location, records: list[RawRecord]) -> str | None:
    """What the records are instead of text, unless data.transform makes text of them."""
    kind = non_text.classify([record.text for record in records])
    if kind and corpus.transform:
        return non_text.classify(transformed(corpus, file, records))
    return kind


def transformed(corpus: Corpus, file: Location, records: list[RawRecord]) -> list[str]:
    context = ReadContext(corpus.options, file=file)
    return [corpus.apply_transform(record, context) if record.text else "" for record in records]


def example_of(records: list[RawRecord]) -> str:
    text = next((record.text for record in records if record.text), "")
    return repr(text[:_MAX_SHOWN_CHARACTERS])
