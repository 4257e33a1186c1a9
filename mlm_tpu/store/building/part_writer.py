"""Writing one part, shard by shard, so that a kill loses little.

A part is always read from its start, and is cut into shards by counting the characters that were read. So the records
of a finished shard are passed over without being transformed or tokenized.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from mlm_tpu import storage
from mlm_tpu.cache import Cache, locked
from mlm_tpu.prefetch import map_ahead
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.corpus import Corpus, content_hash
from mlm_tpu.readers.pieces import RecordChunk, TokenIds, read_piece
from mlm_tpu.store.arrays import Hashes, Ints
from mlm_tpu.store.building.part_files import PART_FILE, list_files, read_part_json, write_part_json
from mlm_tpu.store.building.part_plans import PartPlan
from mlm_tpu.store.building.token_ids import check_token_ids
from mlm_tpu.store.building.tokenized import TokenizedRecords, hash_texts, tokenize
from mlm_tpu.store.parts import Part, encode_shard
from mlm_tpu.tokenization.tokenizer import Tokenizer

# These decide where blocks end, so changing one is a new format.
SHARD_CHARACTERS = 1 << 24
_CHARACTERS_PER_RECORD = 8  # besides its own, for its hash and its length
_CHARACTERS_PER_ID = 4  # in data that is already tokenized

_MAX_THREADS = 12


class _Work(NamedTuple):
    """Consecutive records of one shard, after data.transform."""

    shard: str
    records: list[str] | TokenIds
    groups: Hashes


class PartWriter:
    """Writes what one part lacks. `report(bytes)` is told how much of the part has been read."""

    def __init__(
        self, plan: PartPlan, corpus: Corpus, tokenizer: Tokenizer, cache: Cache, report: Callable[[int], None]
    ) -> None:
        self._plan = plan
        self._corpus = corpus
        self._tokenizer = tokenizer
        self._cache = cache
        self._report = report
        self._context = ReadContext(corpus.options)
        self._shards: dict[str, Part | None] = {}  # by name, in order: the description of each that is finished
        self._records_with_bad_ids = 0

    def write(self, cores: int, damaged: str | None = None) -> Part:
        """`cores` is how many the tokenizer uses. The file named `damaged` counts as missing."""
        # The tokenizer has its own threads. These only keep it fed while other chunks are read or converted.
        threads = min(cores, 2 + cores // 8, _MAX_THREADS)
        home = self._cache.home
        folder = self._plan.folder
        with locked(self._cache.root / folder):
            existing = list_files(home, folder) - {damaged}
            part = read_part_json(home, folder, PART_FILE, existing)
            if part:  # Another process wrote it meanwhile.
                return part
            for abandoned_draft in (self._cache.root / folder).glob(".*.draft"):
                abandoned_draft.unlink(missing_ok=True)

            self._tokenizer.encode([""])  # Fills the tokenizer's cached properties, before the threads race for them.
            tokenized = map_ahead(self._tokenize, self._missing_work(existing), workers=threads, ahead=threads)
            with closing(tokenized):
                for shard, runs in groupby(tokenized, key=itemgetter(0)):
                    self._write_shard(shard, TokenizedRecords.concatenate([records for _, records in runs]))

            part = self._whole_part()
            write_part_json(home, PART_FILE, part)
            return part

    def _missing_work(self, existing: set[str]) -> Iterator[_Work]:
        """Read the whole part, and yield the records of the shards that are not finished."""
        for number, chunk in _cut_at_shards(self._read_chunks()):
            shard = f"shard-{number:05}"
            if shard not in self._shards:
                self._shards[shard] = read_part_json(self._cache.home, self._plan.folder, f"{shard}.json", existing)
            if self._shards[shard] is None:
                yield _Work(shard, self._transform(chunk), self._holdout_groups(chunk))

    def _read_chunks(self) -> Iterator[RecordChunk]:
        bytes_before = 0
        for piece in self._plan.pieces:
            self._context.file = piece.file
            for chunk in read_piece(self._corpus, piece, self._context):
                yield self._with_checked_ids(chunk) if isinstance(chunk.records, TokenIds) else chunk
                self._report(bytes_before + chunk.bytes_read)
            self._require_unchanged()
            bytes_before += piece.size
            self._report(bytes_before)
            if self._context.counts["read"] == self._corpus.options.max_records:
                return

    def _with_checked_ids(self, chunk: RecordChunk) -> RecordChunk:
        skipped_before = self._context.counts["skipped"]
        ids, lengths = check_token_ids(chunk, self._tokenizer, self._context)
        self._records_with_bad_ids += self._context.counts["skipped"] - skipped_before
        return chunk._replace(records=TokenIds(ids.astype(np.int64), lengths))

    def _transform(self, chunk: RecordChunk) -> list[str] | TokenIds:
        if isinstance(chunk.records, TokenIds):
            return chunk.records
        if self._corpus.transform is None:
            return chunk.records
        records = map(RawRecord, chunk.records, chunk.places)
        return [self._corpus.apply_transform(record, self._context) for record in records]

    def _holdout_groups(self, chunk: RecordChunk) -> Hashes:
        """[records]: the hash of each one's group. Empty without data.holdout_by."""
        holdout_by = self._corpus.options.holdout_by
        if not holdout_by:
            return np.empty(0, np.uint64)
        if holdout_by == "file":
            assert self._context.file is not None
            return np.full(len(chunk.places), content_hash(self._plan.file_digests[self._context.file]), np.uint64)
        assert chunk.labels is not None
        return hash_texts([label or "" for label in chunk.labels])

    def _tokenize(self, work: _Work) -> tuple[str, TokenizedRecords]:
        return work.shard, tokenize(work.records, work.groups, self._tokenizer)

    def _write_shard(self, name: str, records: TokenizedRecords) -> None:
        self._require_unchanged()
        shards = []
        if len(records.lengths):
            file = f"{self._plan.folder}/{name}.bin"
            data, shard = encode_shard(file, records.cut_into_blocks(), records.hashes, records.groups)
            storage.write_bytes(self._cache.home / file, data)
            shards.append(shard)
        description = Part(self._plan.folder, shards, records.counts, notes=[])
        write_part_json(self._cache.home, f"{name}.json", description)
        self._shards[name] = description

    def _require_unchanged(self) -> None:
        """Check the current file, before anything from it is kept. Earlier ones were checked at their ends."""
        assert self._context.file is not None
        self._corpus.snapshots[self._context.file].require_unchanged()

    def _whole_part(self) -> Part:
        shards = []
        counts = Counter(self._context.counts)
        for description in self._shards.values():
            assert description is not None
            shards += description.shards
            counts.update(description.counts)
        if self._records_with_bad_ids:  # They count as skipped, and as nothing else.
            counts["read"] -= self._records_with_bad_ids
            counts["without_tokens"] -= self._records_with_bad_ids
        return Part(self._plan.folder, shards, counts, self._context.notes)


def _cut_at_shards(chunks: Iterator[RecordChunk]) -> Iterator[tuple[int, RecordChunk]]:
    """The same records, in chunks that each lie in one shard, with its number. A record belongs where it starts."""
    characters_before = 0
    for chunk in chunks:
        characters = _characters(chunk.records) + _CHARACTERS_PER_RECORD
        numbers = (characters_before + np.cumsum(characters) - characters) // SHARD_CHARACTERS
        characters_before += int(characters.sum())
        starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(numbers)]):
            yield int(numbers[start]), _slice(chunk, start, stop)


def _characters(records: list[str] | TokenIds) -> Ints:
    """[records]"""
    if isinstance(records, TokenIds):
        return records.lengths * _CHARACTERS_PER_ID
    return np.fromiter(map(len, records), np.int64, len(records))


def _slice(chunk: RecordChunk, start: int, stop: int) -> RecordChunk:
    if stop - start == len(chunk.places):
        return chunk
    records: list[str] | TokenIds
    if isinstance(chunk.records, TokenIds):
        ids, lengths = chunk.records
        records = TokenIds(ids[lengths[:start].sum() : lengths[:stop].sum()], lengths[start:stop])
    else:
        records = chunk.records[start:stop]
    labels = None if chunk.labels is None else chunk.labels[start:stop]
    return chunk._replace(records=records, places=chunk.places[start:stop], labels=labels)
