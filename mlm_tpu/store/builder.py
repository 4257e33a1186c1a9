"""Writing a token store shard by shard, so that a kill loses little and many hosts can share the work.

A part is a run of files, and is read from its start. It is cut into shards by counting characters, so every reader
cuts it alike, and tokenizes only the shards that are its own and are not there yet.
"""

import functools
import json
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache, digest, locked
from mlm_tpu.errors import UserError
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.fingerprints import file_digest, fingerprint
from mlm_tpu.storage import Location
from mlm_tpu.store import shards, token_store
from mlm_tpu.tokenization.tokenizer import Tokenizer

# A store has about this many shards, within these sizes. A change to any needs a new token_store.FORMAT.
SHARDS, MIN_SHARD_CHARACTERS, MOST_CHARACTERS = 256, 1 << 22, 1 << 27


class StoreBuilder:
    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, cache: Cache) -> None:
        self._corpus, self._tokenizer = corpus, tokenizer
        self._file_digest = functools.cache(lambda file: file_digest(file, cache))
        name = digest([token_store.FORMAT, fingerprint([corpus], cache), tokenizer.fingerprint])
        self._local = cache.root / "stores" / name
        self._common: Location = cache.shared / "stores" / name if cache.shared else self._local
        self._shard_size = min(max(sum(corpus.sizes) // SHARDS, MIN_SHARD_CHARACTERS), MOST_CHARACTERS)

    def folder(self) -> Path:
        """The whole store, on this host's disk."""
        if not (self._local / token_store.INDEX).exists():
            with locked(self._local):
                if not (self._common / token_store.INDEX).exists():
                    self.write_share(0, 1)
                    self._write_index()
                self._fetch()
        return self._local

    def write_share(self, host: int, hosts: int) -> None:
        if (self._local / token_store.INDEX).exists() or (self._common / token_store.INDEX).exists():
            return
        parts, present = self._parts(), {file.name for file in storage.children(self._common)}
        by_part = len(parts) >= 2 * hosts  # Then no host reads what it does not tokenize.
        own = range(host, len(parts), hosts) if by_part else range(len(parts))
        waiting = [number for number in own if not self._is_whole(number, present)]
        if not waiting:
            return
        title = f"Tokenizing {self._corpus.key}" + (f", share {host + 1} of {hosts}" if hosts > 1 else "")
        if kept := sum(name.endswith(".arrow") for name in present) * (hosts == 1):
            title += f", after {kept} finished shard(s)"
        with console.progress_bar(title, sum(file.stat().st_size for n in waiting for file in parts[n])) as bar:
            for part in waiting:
                reading, names = ReadContext(self._corpus.options), []
                rows = self._corpus.non_empty_records(parts[part], reading, bar)
                for shard, numbered in groupby(self._with_shard_numbers(rows), itemgetter(0)):
                    names.append(f"shard-{part:05}-{shard:05}.arrow")
                    if names[-1] not in present and (by_part or (part + shard) % hosts == host):
                        records = (self._record(row, reading) for _, row in numbered)
                        self._write(names[-1], shards.encode(records, self._tokenizer))
                about = {"shards": names, "tally": reading.counts, "notes": reading.notes}
                storage.write_text(self._common / _part_name(part), json.dumps(about))

    def _parts(self) -> list[list[Location]]:
        if self._corpus.options.max_records:
            return [self._corpus.files]
        parts: list[list[Location]] = []
        filled = self._shard_size
        for file, size in zip(self._corpus.files, self._corpus.sizes, strict=True):
            if filled >= self._shard_size // 2:
                parts.append([])
                filled = 0
            parts[-1].append(file)
            filled += size
        return parts

    def _is_whole(self, part: int, present: set[str]) -> bool:
        name = _part_name(part)
        return name in present and present.issuperset(storage.read_json(self._common / name)["shards"])

    def _with_shard_numbers(self, rows: Iterator[RawRecord]) -> Iterator[tuple[int, RawRecord]]:
        characters = 0
        for row in rows:
            yield characters // self._shard_size, row
            characters += len(row.text) + 1

    def _record(self, row: RawRecord, reading: ReadContext) -> shards.Record:
        by = self._corpus.options.holdout_by
        group = self._file_digest(reading.file) if by == "file" else (row.label or "") if by else None
        return self._corpus.apply_transform(row, reading), group

    def _write(self, name: str, data: bytes) -> None:
        for abandoned in self._local.glob(f".{name}.*"):
            abandoned.unlink(missing_ok=True)
        for folder in dict.fromkeys([self._local, self._common]):
            storage.write_bytes(folder / name, data)

    def _copy_here(self, names: list[str]) -> None:
        if missing := [name for name in names if not (self._local / name).exists()]:
            with console.progress_bar(f"Copying {self._common} to this host", len(missing)) as bar:
                for name in missing:
                    storage.write_bytes(self._local / name, (self._common / name).read_bytes())
                    bar.done += 1

    def _write_index(self) -> None:
        parts = [storage.read_json(self._common / _part_name(number)) for number in range(len(self._parts()))]
        names, tally, records = [name for part in parts for name in part["shards"]], Counter[str](), 0
        self._copy_here(names)
        for part in parts:
            tally.update(part["tally"])
        for shard in (shards.mapped(self._local / name) for name in names):
            tally.update(shards.tally_of(shard))
            records += len(shard)
        if not records and tally["without_tokens"]:
            raise UserError(f"The tokenizer finds no token in {self._corpus.key}.\nUse another tokenizer.source.")
        if not records:
            raise self._corpus.empty_error(tally["skipped"])
        notes = list(dict.fromkeys(note for part in parts for note in part["notes"]))
        about = {"format": token_store.FORMAT, "shards": names, "tally": tally, "notes": notes}
        storage.write_json(self._common / token_store.INDEX, about)

    def _fetch(self) -> None:
        if self._common != self._local:
            about = storage.read_json(self._common / token_store.INDEX)
            self._copy_here(about["shards"])
            storage.write_json(self._local / token_store.INDEX, about)


def _part_name(number: int) -> str:
    return f"part-{number:05}.json"
