"""Opening the format-1 stores that a cache still has. None is ever built: format 2 holds the same records."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache, digest, locked
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.fingerprints import fingerprint
from mlm_tpu.store import index
from mlm_tpu.store.arrays import Ints
from mlm_tpu.store.format_1 import arrow_store
from mlm_tpu.store.format_1.splits import split_store
from mlm_tpu.store.histograms import LengthHistogram
from mlm_tpu.store.records import Records
from mlm_tpu.store.token_store import StoredSource, TokenStore
from mlm_tpu.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class _MappedSource:
    """All of a source's records, as one block."""

    records: Records
    blocks: int
    histogram: LengthHistogram

    def read_histogram(self, blocks: Ints) -> LengthHistogram:
        return self.histogram

    def load(self, blocks: Ints) -> Records:
        return self.records


def find_stores(corpora: list[Corpus], tokenizer: Tokenizer, cache: Cache) -> list[str] | None:
    """The folder of each corpus's store, from the cache's folder. None unless all are there."""
    keys = [digest([arrow_store.FORMAT, fingerprint([corpus], cache), tokenizer.fingerprint]) for corpus in corpora]
    folders = [f"stores/{key}" for key in keys]
    if all(_is_complete(cache.root / folder) or _is_complete(cache.home / folder) for folder in folders):
        return folders
    return None


def open_stores(folders: list[str], cache: Cache, holdout: float, *, deduplicate: bool) -> TokenStore:
    for folder in folders:
        _copy_to_host(cache.home / folder, cache.root / folder)
    store = arrow_store.ArrowStore(*(cache.root / folder for folder in folders))
    splits = split_store(store, holdout, deduplicate=deduplicate)
    all_records = Records.end_to_end(store.shard_tokens, store.lengths)

    def by_source(indices: Ints) -> list[StoredSource]:
        sources = map(all_records.select, np.split(indices, np.searchsorted(indices, store.source_ends[:-1])))
        return [
            _MappedSource(records, min(len(records), 1), LengthHistogram.of(records.lengths)) for records in sources
        ]

    hashes = store.hashes
    return TokenStore(
        folders=[cache.root / folder for folder in folders],
        counts=store.counts,
        notes=store.notes,
        tokens=int(store.lengths.sum()),
        kept=by_source(splits.train.indices),
        held_out=by_source(splits.validation.indices) if splits.validation else None,
        withheld=splits.withheld,
        duplicates=splits.duplicates,
        read_hashes=lambda: iter([hashes]),
    )


def copy_format_2_store(shared: storage.Location, cache: Cache) -> None:
    """Copy what this host lacks of a store of format 2, with its parts."""
    if _is_complete(cache.root / "stores" / shared.name):
        return
    folders = [*index.read_description(shared)["parts"], f"stores/{shared.name}"]
    with console.progress_bar(f"Copying {shared} to this host", len(folders)) as bar:
        for folder in folders:
            # A JSON file says that the others are there, so it comes last.
            for file in sorted(storage.children(cache.home / folder), key=lambda file: file.suffix == ".json"):
                if not (cache.root / folder / file.name).exists():
                    storage.write_bytes(cache.root / folder / file.name, file.read_bytes())
            bar.done += 1


def _is_complete(folder: storage.Location) -> bool:
    return (folder / arrow_store.INDEX).exists()


def _copy_to_host(shared: storage.Location, local: Path) -> None:
    """Copy what this host lacks of a store, its index last."""
    if _is_complete(local):
        return
    with locked(local):
        with arrow_store.reporting_damage(shared):
            listed = arrow_store.read_index(shared / arrow_store.INDEX)
        missing = [name for name in listed["shards"] if not (local / name).exists()]
        with console.progress_bar(f"Copying {shared} to this host", len(missing)) as bar:
            for name in missing:
                storage.write_bytes(local / name, (shared / name).read_bytes())
                bar.done += 1
        storage.write_json(local / arrow_store.INDEX, listed)
