"""Building a token store shard by shard, so that a kill loses little and many hosts can share the work.

The corpus is divided into parts: runs of consecutive files. A part is always read from its start, and is cut into
shards by counting characters. So every host cuts it alike, and tokenizes only those of its own shards that are missing.

    shard-PART-SHARD.arrow   the tokens; see `shards`
    part-PART.json           the part's shard names, and its reader's counts and notes; written once it has been read
    store.json               the same for the whole store; written last
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache, digest, locked
from mlm_tpu.errors import UserError
from mlm_tpu.readers.context import RawRecord, ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.fingerprints import fingerprint, snapshot_digest
from mlm_tpu.storage import Location
from mlm_tpu.store.format_1 import shards, token_store
from mlm_tpu.tokenization.tokenizer import Tokenizer

# A store has about TARGET_SHARDS shards, within these sizes. Changing any of the three needs a new token_store.FORMAT.
TARGET_SHARDS = 256
MIN_SHARD_CHARACTERS = 1 << 22
MAX_SHARD_CHARACTERS = 1 << 27


class StoreBuilder:
    """Finds or builds the token store of one corpus and one tokenizer."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, cache: Cache) -> None:
        self._corpus = corpus
        self._tokenizer = tokenizer
        self._file_digest = functools.cache(lambda file: snapshot_digest(corpus.snapshots[file], cache))

        name = digest([token_store.FORMAT, fingerprint([corpus], cache), tokenizer.fingerprint])
        self._local = cache.root / "stores" / name
        # Where the hosts pool their shards. Without a shared cache, that is the local folder itself.
        self._shared: Location = cache.shared / "stores" / name if cache.shared else self._local

        even_share = sum(corpus.sizes) // TARGET_SHARDS
        self._shard_characters = min(max(even_share, MIN_SHARD_CHARACTERS), MAX_SHARD_CHARACTERS)

    def folder(self) -> Path:
        """The complete store on this host's disk. Whatever is missing is tokenized or downloaded first."""
        if _is_complete(self._local):
            return self._local
        with locked(self._local):
            if not _is_complete(self._shared):
                self.write_share(host=0, hosts=1)
                self._write_index()
            if self._shared != self._local:
                self._download_store()
        return self._local

    def write_share(self, host: int, hosts: int) -> None:
        """Tokenize the missing shards that fall to `host`, of `hosts` that build the store together."""
        if _is_complete(self._local) or _is_complete(self._shared):
            return
        parts = self._parts()
        existing = {file.name for file in storage.children(self._shared)}

        # With enough parts, each host takes whole ones, and so reads nothing that it does not tokenize. Otherwise
        # every host reads every part, and they take turns at its shards.
        divide_by_part = len(parts) >= 2 * hosts
        own_parts = range(host, len(parts), hosts) if divide_by_part else range(len(parts))
        unfinished_parts = [part for part in own_parts if not self._is_part_finished(part, existing)]
        if not unfinished_parts:
            return

        def should_write(part: int, shard: int) -> bool:
            is_own = divide_by_part or (part + shard) % hosts == host
            return is_own and _shard_name(part, shard) not in existing

        title = self._progress_title(host, hosts, existing)
        total_bytes = sum(self._corpus.snapshots[file].size for part in unfinished_parts for file in parts[part])
        with console.progress_bar(title, total_bytes) as bar:
            for part in unfinished_parts:
                self._write_part(part, parts[part], should_write, bar)

    def _parts(self) -> list[list[Location]]:
        """The files of each part. Every part but the last has at least half a shard's worth of bytes."""
        if self._corpus.options.max_records:  # The limit counts through all the files, so one reader must see them.
            return [self._corpus.files]
        parts: list[list[Location]] = []
        part_bytes = 0
        for file, size in zip(self._corpus.files, self._corpus.sizes, strict=True):
            if not parts or part_bytes >= self._shard_characters // 2:
                parts.append([])
                part_bytes = 0
            parts[-1].append(file)
            part_bytes += size
        return parts

    def _is_part_finished(self, part: int, existing: set[str]) -> bool:
        """Whether a part's JSON file, and every shard that it lists, are among the `existing` file names."""
        if _part_name(part) not in existing:
            return False
        try:
            part_index = token_store.read_index(self._shared / _part_name(part))
        except ValueError:  # It is damaged, and reading the part again writes it anew.
            return False
        return existing.issuperset(part_index["shards"])

    def _progress_title(self, host: int, hosts: int, existing: set[str]) -> str:
        title = f"Tokenizing {self._corpus.key}"
        if hosts > 1:
            return f"{title}, share {host + 1} of {hosts}"
        finished_shards = sum(name.endswith(".arrow") for name in existing)
        if finished_shards:
            return f"{title}, after {finished_shards} finished shard(s)"
        return title

    def _write_part(
        self, part: int, files: list[Location], should_write: Callable[[int, int], bool], bar: console.ProgressBar
    ) -> None:
        """Read a part to its end, tokenize the shards that `should_write(part, shard)` picks, and list them all."""
        context = ReadContext(self._corpus.options)
        rows = self._corpus.non_empty_records(files, context, bar)
        shard_names = []
        for shard, numbered_rows in groupby(self._with_shard_numbers(rows), key=itemgetter(0)):
            name = _shard_name(part, shard)
            shard_names.append(name)
            if should_write(part, shard):
                # A generator, because the context knows only the file of the latest row.
                records = (self._prepare_record(row, context) for _, row in numbered_rows)
                data = shards.encode(records, self._tokenizer)
                self._require_unchanged(context)
                self._write_shard(name, data)

        self._require_unchanged(context)
        part_index = {"shards": shard_names, shards.COUNTS_KEY: context.counts, "notes": context.notes}
        storage.write_text(self._shared / _part_name(part), json.dumps(part_index))

    def _require_unchanged(self, context: ReadContext) -> None:
        """Check the current file, before anything from it is kept. Earlier ones were checked at their ends."""
        assert context.file is not None
        self._corpus.snapshots[context.file].require_unchanged()

    def _with_shard_numbers(self, rows: Iterator[RawRecord]) -> Iterator[tuple[int, RawRecord]]:
        """Each row of a part, with the number of the shard in which it starts."""
        characters = 0
        for row in rows:
            yield characters // self._shard_characters, row
            characters += len(row.text) + 1

    def _prepare_record(self, row: RawRecord, context: ReadContext) -> shards.Record:
        group = self._holdout_group(row, context)
        text = self._corpus.apply_transform(row, context)
        return shards.Record(text, group)

    def _holdout_group(self, row: RawRecord, context: ReadContext) -> str | None:
        holdout_by = self._corpus.options.holdout_by
        if not holdout_by:
            return None
        if holdout_by == "file":
            return self._file_digest(context.file)
        return row.label or ""

    def _write_shard(self, name: str, data: bytes) -> None:
        for abandoned_draft in self._local.glob(f".{name}.*"):
            abandoned_draft.unlink(missing_ok=True)
        storage.write_bytes(self._local / name, data)
        if self._shared != self._local:
            storage.write_bytes(self._shared / name, data)

    def _write_index(self) -> None:
        """Merge the parts' JSON files into `store.json`, which marks the store as complete."""
        shard_names: list[str] = []
        notes: list[str] = []
        counts = Counter[str]()
        for part in range(len(self._parts())):
            part_index = storage.read_json(self._shared / _part_name(part))
            shard_names += part_index["shards"]
            notes += part_index["notes"]
            counts.update(part_index[shards.COUNTS_KEY])

        self._download_shards(shard_names)
        record_count = 0
        for name in shard_names:
            with token_store.reporting_damage(self._local):
                shard = shards.memory_map(self._local / name)
                counts.update(shards.read_counts(shard))
            record_count += len(shard)
        if record_count == 0:
            raise self._empty_store_error(counts)

        index = {
            "format": token_store.FORMAT,
            "shards": shard_names,
            shards.COUNTS_KEY: counts,
            "notes": list(dict.fromkeys(notes)),
        }
        storage.write_json(self._shared / token_store.INDEX, index)

    def _empty_store_error(self, counts: Counter[str]) -> UserError:
        if counts["without_tokens"]:
            return UserError(f"The tokenizer finds no token in {self._corpus.key}.\nUse another tokenizer.source.")
        return self._corpus.empty_error(counts["skipped"], counts["empty"])

    def _download_store(self) -> None:
        """Copy the complete shared store to this host, its index last."""
        with token_store.reporting_damage(self._shared):
            index = token_store.read_index(self._shared / token_store.INDEX)
        self._download_shards(index["shards"])
        storage.write_json(self._local / token_store.INDEX, index)

    def _download_shards(self, names: list[str]) -> None:
        missing = [name for name in names if not (self._local / name).exists()]
        if not missing:
            return
        with console.progress_bar(f"Copying {self._shared} to this host", len(missing)) as bar:
            for name in missing:
                data = (self._shared / name).read_bytes()
                storage.write_bytes(self._local / name, data)
                bar.done += 1


def _is_complete(folder: Location) -> bool:
    return (folder / token_store.INDEX).exists()


def _part_name(part: int) -> str:
    return f"part-{part:05}.json"


def _shard_name(part: int, shard: int) -> str:
    return f"shard-{part:05}-{shard:05}.arrow"
