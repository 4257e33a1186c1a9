"""A corpus: the files of one source, read as records."""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.console import ProgressBar
from mlm_tpu.errors import UserError
from mlm_tpu.readers import context as limits
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.demo import demo_file, read_demo
from mlm_tpu.readers.formats import read_records
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.readers.input_file import InputFile, open_input
from mlm_tpu.readers.records import RecordBatch, RecordStream, TokenIds
from mlm_tpu.readers.snapshots import require_all_unchanged, take_snapshots
from mlm_tpu.storage import Location


class Corpus:
    """Files, and the options to read them with. Making one takes a snapshot of each file and loads data.transform.

    `key` is the config key that named the files, and `name` labels them in a mixture.
    """

    def __init__(self, key: str, files: list[Location], options: ReadingOptions | None = None, name: str = "") -> None:
        self.key = key
        self.files = files
        self.options = options or ReadingOptions()
        self.name = name
        self.snapshots = take_snapshots(files)
        self.sizes = [self.snapshots[path].size for path in files]
        self.transform = Hook("data.transform", self.options.transform) if self.options.transform else None

    def records(self, bar: ProgressBar | None = None) -> Iterator[str]:
        """The text of every record in file order, after data.transform, for a tokenizer. `bar` counts bytes."""
        for record in self.texts_and_token_ids(bar):
            if not isinstance(record, str):
                raise UserError(
                    f"{self.key} holds token ids, but the tokenizer would have to be made from its text.\n"
                    "Set tokenizer.source to the tokenizer that made the ids, or model.init_from to its model."
                )
            yield record

    def texts_and_token_ids(self, bar: ProgressBar | None = None) -> Iterator[str | list[int]]:
        """As `records`, but a record that was saved as token ids is a list of them."""
        context = ReadContext(self.options, accepts_token_ids=True)
        is_empty = True
        for record in self.non_empty_records(self.files, context, bar):
            text = self.apply_transform(record, context)
            if text:
                is_empty = False
                yield list(map(int, text.split())) if context.detected.has_token_ids else text
        self.require_unchanged()
        if is_empty:
            raise self.empty_error(context.counts["skipped"], context.counts["empty"])

    def raw_records(
        self, files: Sequence[Location], context: ReadContext, bar: ProgressBar | None = None
    ) -> Generator[RawRecord, None, None]:
        """The records as the files have them, empty ones too. `context.file` is the file of the latest record."""
        for path in files:
            bytes_before = bar.done if bar else 0
            for item in self.read_file(path, context):
                if bar:
                    bar.done = bytes_before + context.position
                if isinstance(item, RawRecord):
                    yield item
                    continue
                for record in item.one_by_one():
                    if record.text or not item.are_lines:
                        yield record
                    else:
                        context.counts["empty"] += 1
            if bar:
                bar.done = bytes_before + self.snapshots[path].size

    def read_file(
        self, path: Location, context: ReadContext, piece: range | None = None
    ) -> Generator[RawRecord | RecordBatch, None, None]:
        """What its reader yields for a file, or for a piece of it."""
        if path == demo_file():
            context.start_file(path)
            yield from read_demo()
            return
        with self.open_file(path, context, piece) as file:
            yield from _within_size_limit(read_records(path, file, context), context)

    @contextmanager
    def open_file(self, path: Location, context: ReadContext, piece: range | None = None) -> Iterator[InputFile]:
        """One of the files. At the end of the block, it is an error if it has changed."""
        context.start_file(path)
        snapshot = self.snapshots[path]
        try:
            with open_input(path, context, piece) as file:
                yield file
        except (UserError, OSError):
            snapshot.require_unchanged()  # A file that is being written looks damaged.
            raise
        snapshot.require_unchanged()

    def require_unchanged(self) -> None:
        """Refuse to go on if a file is no longer what it was when this corpus was made."""
        require_all_unchanged(self.snapshots.values())

    def non_empty_records(
        self, files: Sequence[Location], context: ReadContext, bar: ProgressBar | None = None
    ) -> Iterator[RawRecord]:
        """The raw records that have text, up to data.max_records. They are counted in `context`."""
        records = _count_and_drop_empty(self.raw_records(files, context, bar), context)
        return islice(records, self.options.max_records)

    def apply_transform(self, record: RawRecord, context: ReadContext) -> str:
        """A record's text after data.transform. It is empty if the transform drops the record."""
        if self.transform is None:
            return record.text
        result = self.transform(record.text, where=lambda: context.where(record.place))
        if result is None:
            return ""
        if not isinstance(result, str):
            problem = f"returned {type(result).__name__}"
            raise self.transform.error(problem, context.where(record.place), "a str, or None")
        return result.strip()

    def empty_error(self, skipped: int, empty: int = 0) -> UserError:
        """The error for a corpus without a record, after `skipped` bad ones and `empty` empty ones."""
        files = str(self.files[0])
        if len(self.files) > 1:
            files += f" and {len(self.files) - 1} more file(s)"

        remedies = []
        if skipped:
            remedies.append(f"Set data.on_error=stop to see why {skipped:,} bad records were skipped.")
        if self.transform:
            remedies.append("Check that data.transform does not drop every record.")
        if not remedies:
            remedies.append("Check the files, and data.column if they are tables.")
        blanks = (
            f", only {empty:,} blank line(s) or empty cell(s)" if empty and not skipped and not self.transform else ""
        )
        return UserError(f"{self.key} is empty: there is no record in {files}{blanks}.\n{' '.join(remedies)}")


def content_hash(record: str) -> int:
    """The 64-bit hash of a record's text. It picks the validation records and finds duplicates, so it is fixed."""
    digest = hashlib.blake2b(record.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _within_size_limit(items: RecordStream, context: ReadContext) -> RecordStream:
    for item in items:
        if isinstance(item, RawRecord):
            context.check_record_size(len(item.text), item.place)
            yield item
        elif _longest_unchecked(item) <= limits.MAX_RECORD_CHARACTERS:
            yield item
        else:
            yield from _within_size_limit(item.one_by_one(), context)


def _longest_unchecked(batch: RecordBatch) -> int:
    if batch.are_lines or isinstance(batch.records, TokenIds):  # Lines are checked as they are read.
        return 0
    return max(map(len, batch.records), default=0)


def _count_and_drop_empty(records: Iterator[RawRecord], context: ReadContext) -> Iterator[RawRecord]:
    for record in records:
        if record.text:
            context.counts["read"] += 1
            yield record
        else:
            context.counts["empty"] += 1
