"""A source's files as records."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.corpus.files import demo_file
from mlm_tpu.corpus.formats import detecting, streams
from mlm_tpu.corpus.formats.reading import Reading, Row
from mlm_tpu.corpus.hooks import Hook
from mlm_tpu.errors import UserError
from mlm_tpu.progress import Phase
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

    def records(self, progress: Phase | None = None) -> Iterator[str]:
        """Every record in file order, transformed. `progress` counts bytes."""
        reading, count = Reading(self.options), 0
        for row in self.filled_rows(self.files, reading, progress):
            if text := self.transformed(row, reading):
                count += 1
                yield text
        if not count:
            raise self.emptiness(reading.tally["skipped"])

    def rows(self, files: Sequence[Location], reading: Reading, progress: Phase | None = None) -> Iterator[Row]:
        """As the files have them, empty ones too. `reading.file` is the file of the latest."""
        for file in files:
            reading.file, before = file, progress.done if progress else 0
            if file == demo_file():
                yield from (Row(text, number) for number, text in enumerate(_demo_paragraphs(), 1))
                continue
            with streams.opened(file, reading) as stream:
                for count, row in enumerate(detecting.read(file, stream, reading)):
                    if progress and count % 256 == 0:
                        progress.done = before + stream.bytes_read
                    reading.require_size(len(row.text), row.place)
                    yield row
            if progress:
                progress.done = before + file.stat().st_size

    def filled_rows(self, files: Sequence[Location], reading: Reading, progress: Phase | None = None) -> Iterator[Row]:
        def counted() -> Iterator[Row]:
            for row in self.rows(files, reading, progress):
                reading.tally["read" if row.text else "empty"] += 1
                if row.text:
                    yield row

        return islice(counted(), self.options.max_records)

    def transformed(self, row: Row, reading: Reading) -> str:
        """Empty if the transform drops the record."""
        if not self.transform:
            return row.text
        result = self.transform(row.text, where=lambda: reading.where(row.place))
        if not isinstance(result, str | None):
            raise self.transform.error(f"returned {type(result).__name__}", reading.where(row.place), "a str, or None")
        return (result or "").strip()

    def emptiness(self, skipped: int) -> UserError:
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
