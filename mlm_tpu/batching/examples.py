"""Cutting records into examples that fit a row. An example is what gets one attention segment."""

from typing import Protocol

import numpy as np

from mlm_tpu.store.format_1.token_store import Ints, Records
from mlm_tpu.tasks.hashing import Keys, Purpose, hashed, randint
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import Tokens


class ExampleReader(Protocol):
    """A split's examples. Their order is part of a run: an example's masks and crops come from a hash of its index."""

    lengths: Ints  # [examples]
    source_ends: Ints  # [sources]: where each source's examples end

    def read(self, indices: Ints, keys: Keys) -> Tokens:
        """The tokens of these examples, end to end."""


class RecordExamples:
    """One example per record. A longer one than `max_tokens` is split, cropped anew for each key, or truncated."""

    def __init__(self, records: Records, max_tokens: int, overlong: str) -> None:
        starts = records.starts
        lengths = records.lengths
        self.source_ends = records.source_ends
        if overlong == "split":
            # Long records are few, so their later pieces are inserted behind them.
            long = np.flatnonzero(lengths > max_tokens)
            later_pieces = Ragged((lengths[long] - 1) // max_tokens)
            insert_at = later_pieces.repeat(long + 1)
            tokens_before = (later_pieces.offsets + 1) * max_tokens
            starts = np.insert(starts, insert_at, later_pieces.repeat(starts[long]) + tokens_before)
            lengths = np.insert(lengths, insert_at, later_pieces.repeat(lengths[long]) - tokens_before)
            self.source_ends = self.source_ends + np.searchsorted(insert_at, self.source_ends, side="right")
        self.lengths = np.minimum(lengths, max_tokens)
        self._store = records.store
        self._starts = starts
        self._max_crop_offsets = lengths - self.lengths if overlong == "crop" else None

    def read(self, indices: Ints, keys: Keys) -> Tokens:
        starts = self._starts[indices]
        if self._max_crop_offsets is not None:
            starts = starts + randint(hashed(Purpose.CROP, keys), self._max_crop_offsets[indices] + 1)
        return self._store.read(starts, self.lengths[indices])


class ConcatenatedExamples:
    """Each source's records joined into one stream, in file order, and cut into examples of `max_tokens`."""

    def __init__(self, records: Records, max_tokens: int, separator: int | None) -> None:
        separator_length = 0 if separator is None else 1
        self._store = records.store
        self._record_starts = records.starts
        self._record_lengths = records.lengths
        self._separator = separator
        self._stream = Ragged(self._record_lengths + separator_length)

        source_bounds = np.append(0, self._stream.ends)[np.append(0, records.source_ends)]
        source_starts = source_bounds[:-1]
        source_stops = source_bounds[1:] - separator_length  # The task ends a source's last example itself.
        source_lengths = np.maximum(source_stops - source_starts, 0)
        by_source = Ragged(-(-source_lengths // max_tokens))
        self._starts_in_stream = by_source.repeat(source_starts) + by_source.offsets * max_tokens
        self.lengths = np.minimum(by_source.repeat(source_stops) - self._starts_in_stream, max_tokens)
        self.source_ends = by_source.ends

    def read(self, indices: Ints, keys: Keys) -> Tokens:
        starts = self._starts_in_stream[indices]
        stops = starts + self.lengths[indices]
        first_record, last_record = np.searchsorted(self._stream.ends, [starts, stops - 1], side="right")

        # One part for each record that an example overlaps, counted from that record's start.
        parts = Ragged(last_record - first_record + 1)
        records = parts.ranges(first_record)
        part_starts = np.maximum(parts.repeat(starts) - self._stream.starts[records], 0)
        part_stops = parts.repeat(stops) - self._stream.starts[records]
        part_lengths = np.minimum(part_stops, self._record_lengths[records]) - part_starts

        tokens = self._store.read(self._record_starts[records] + part_starts, part_lengths)
        if self._separator is None:
            return tokens
        reaches_separator = part_stops > self._record_lengths[records]
        return np.insert(tokens, np.cumsum(part_lengths)[reaches_separator], self._separator)
