"""A source's files as records."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.console import ProgressBar
from mlm_tpu.errors import UserError
from mlm_tpu.readers import formats, input_file
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.readers.sources import demo_file
from mlm_tpu.storage import Location


@dataclass(frozen=True)
class Corpus:
    """Files, and how to read them. `key` is the config key that named them, and `name` labels them in a mixture."""

    key: str
    files: list[Location]
    options: ReadingOptions = field(default_factory=ReadingOptions)
    name: str = ""

    @cached_property
    def sizes(self) -> list[int]:
        return [file.stat().st_size for file in self.files]

    @cached_property
    def transform(self) -> Hook | None:
        return Hook("data.transform", self.options.transform) if self.options.transform else None

    def records(self, bar: ProgressBar | None = None) -> Iterator[str]:
        """Every record in file order, transformed. `bar` counts bytes."""
        reading, count = ReadContext(self.options), 0
        for row in self.non_empty_records(self.files, reading, bar):
            if text := self.apply_transform(row, reading):
                count += 1
                yield text
        if not count:
            raise self.empty_error(reading.counts["skipped"])

    def raw_records(
        self, files: Sequence[Location], reading: ReadContext, bar: ProgressBar | None = None
    ) -> Iterator[RawRecord]:
        """As the files have them, empty ones too. `reading.file` is the file of the latest."""
        for file in files:
            reading.file, before = file, bar.done if bar else 0
            if file == demo_file():
                yield from (RawRecord(text, number) for number, text in enumerate(_demo_paragraphs(), 1))
                continue
            with input_file.opened(file, reading) as stream:
                for count, row in enumerate(formats.read(file, stream, reading)):
                    if bar and count % 256 == 0:
                        bar.done = before + stream.bytes_read
                    reading.require_size(len(row.text), row.place)
                    yield row
            if bar:
                bar.done = before + file.stat().st_size

    def non_empty_records(
        self, files: Sequence[Location], reading: ReadContext, bar: ProgressBar | None = None
    ) -> Iterator[RawRecord]:
        def counted() -> Iterator[RawRecord]:
            for row in self.raw_records(files, reading, bar):
                reading.counts["read" if row.text else "empty"] += 1
                if row.text:
                    yield row

        return islice(counted(), self.options.max_records)

    def apply_transform(self, row: RawRecord, reading: ReadContext) -> str:
        """Empty if the transform drops the record."""
        if not self.transform:
            return row.text
        result = self.transform(row.text, where=lambda: reading.where(row.place))
        if not isinstance(result, str | None):
            raise self.transform.error(f"returned {type(result).__name__}", reading.where(row.place), "a str, or None")
        return (result or "").strip()

    def empty_error(self, skipped: int) -> UserError:
        others = f" and {len(self.files) - 1} more" if len(self.files) > 1 else ""
        causes = [f"{skipped:,} bad records were skipped"] * bool(skipped)
        causes += ["data.transform may have dropped them all"] * bool(self.transform)
        remedy = f"Look at why {' and '.join(causes)}." if causes else "Check the files, and data.column for a table."
        return UserError(f"{self.key} is empty: there is no record in {self.files[0]}{others}.\n{remedy}")


def content_hash(record: str) -> int:
    return int.from_bytes(hashlib.blake2b(record.encode(), digest_size=8).digest(), "little")


def _demo_paragraphs() -> Iterator[str]:
    from pydoc_data.topics import topics

    # Topics repeat one another's sections, and the rules under headings and around tables are not language.
    paragraphs = (paragraph for topic in topics.values() for paragraph in re.split(r"\n\s*\n", topic))
    cleaned = (" ".join(re.sub(r"[-=*~+]{4,}", " ", paragraph).split()) for paragraph in paragraphs)
    return filter(None, dict.fromkeys(cleaned))
