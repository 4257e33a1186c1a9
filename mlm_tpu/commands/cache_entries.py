"""What a cache holds, from one listing of each of its folders. Only names that mlm-tpu writes count as its own."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mlm_tpu.prefetch import map_in_threads
from mlm_tpu.storage import Location

UNFINISHED_PARTS = "unfinished-parts"
ENTRY_KINDS = ("stores", UNFINISHED_PARTS, "tokenizers", "records", "programs", "blocks", "metadata")

_KEY = "[0-9a-f]{32}"
# An entry's folder, the marker of its upload, or a draft of it
_KEYED_FOLDER = re.compile(rf"\.?{_KEY}(/.+|\.whole|\.(scratch|[0-9a-f]{{8}}\.draft)/.+)")
_KEYED_FILE = re.compile(rf"\.?{_KEY}(\.[0-9a-f]{{8}}\.draft)?")
_OWN_NAMES = {
    "stores": _KEYED_FOLDER,
    "parts": _KEYED_FOLDER,
    "tokenizers": _KEYED_FOLDER,
    "records": re.compile(rf"({_KEY}|\.\w+)/(train|validation|test)\.jsonl"),
    "programs": re.compile(r"[^/]+-[0-9a-f]{64}-(cache|atime)"),
    "blocks": re.compile(r"[0-9a-f]{16}-\d+|\.usage"),
    "checks": _KEYED_FILE,
    "files": _KEYED_FILE,
    "listings": _KEYED_FILE,
}


class CachedFile(NamedTuple):
    name: str  # from the cache's folder
    size: int
    modified: float  # seconds since the epoch


@dataclass
class Entry:
    """What the user can remove by one name."""

    name: str  # "stores/KEY", "tokenizers/KEY", or a kind that has only one entry
    description: str
    files: list[CachedFile]
    parts: dict[str, list[CachedFile]] = field(default_factory=dict)  # by "parts/KEY". Stores may share them.
    details: dict[str, Any] = field(default_factory=dict)  # of a store

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]

    def all_files(self) -> list[CachedFile]:
        return self.files + [file for files in self.parts.values() for file in files]


def find_entries(home: Location) -> list[Entry]:
    """By kind, and the newest first."""
    files = {folder: _own_files(home, folder) for folder in _OWN_NAMES}
    parts = _by_key(files["parts"])
    store_files = _by_key(files["stores"])
    stores = map_in_threads(lambda name: _store(home, name, store_files[name], parts), store_files)
    listed = {name for store in stores for name in store.parts}
    unfinished = {name: part for name, part in parts.items() if name not in listed}

    entries = [
        *stores,
        Entry(UNFINISHED_PARTS, f"{len(unfinished):,} part(s) of no finished store", [], unfinished),
        *(Entry(name, "a trained tokenizer", own) for name, own in _by_key(files["tokenizers"]).items()),
        Entry("records", "data that Python passed in memory", files["records"]),
        Entry("programs", "compiled programs", files["programs"]),
        Entry("blocks", "blocks fetched from shared stores", files["blocks"]),
        Entry("metadata", "file hashes, checks and Hub listings", files["checks"] + files["files"] + files["listings"]),
    ]
    entries = [entry for entry in entries if entry.all_files()]
    return sorted(entries, key=lambda entry: (ENTRY_KINDS.index(entry.kind), -last_modified(entry.all_files())))


def last_modified(files: Iterable[CachedFile]) -> float:
    return max((file.modified for file in files), default=0)


def _store(home: Location, name: str, files: list[CachedFile], parts: dict[str, list[CachedFile]]) -> Entry:
    own_parts = {}
    try:
        manifest = json.loads((home / name / "store.json").read_bytes())
        own_parts = {part: parts[part] for part in manifest.get("parts", []) if part in parts}
        counts = manifest["tally" if manifest["format"] == 1 else "counts"]
        details: dict[str, Any] = {
            "format": int(manifest["format"]),
            "sources": [str(source["name"]) for source in manifest.get("sources", [])],
            "records": counts["read"] - counts.get("dropped", 0) - counts.get("without_tokens", 0),
            "tokens": int(manifest["tokens"]) if "tokens" in manifest else None,
        }
    except FileNotFoundError:
        return Entry(name, "unfinished", files)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return Entry(name, "damaged, or from a later release", files, own_parts)

    description = f"{', '.join(details['sources']) or 'format 1'}: {details['records']:,} records"
    if details["tokens"] is not None:
        description += f", {details['tokens']:,} tokens"
    return Entry(name, description, files, own_parts, details)


def _by_key(files: list[CachedFile]) -> dict[str, list[CachedFile]]:
    """The files of each "FOLDER/KEY"."""
    groups = defaultdict(list)
    for file in files:
        folder, _, name = file.name.partition("/")
        groups[f"{folder}/{name.removeprefix('.')[:32]}"].append(file)
    return dict(groups)


def _own_files(home: Location, folder: str) -> list[CachedFile]:
    files = _files_under(home / folder)
    return [file._replace(name=f"{folder}/{file.name}") for file in files if _OWN_NAMES[folder].fullmatch(file.name)]


def _files_under(folder: Location) -> Iterator[CachedFile]:
    """With their names from that folder. Links within it are not followed."""
    if not isinstance(folder, Path):
        for path, info in folder.fs.find(folder.path, detail=True).items():
            yield CachedFile(path.removeprefix(f"{folder.path}/"), int(info["size"]), info["mtime"].timestamp())
        return
    for parent, _, names in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            with suppress(FileNotFoundError):  # Another process has renamed its draft.
                status = os.lstat(path)
                yield CachedFile(path.removeprefix(f"{folder}/"), status.st_size, status.st_mtime)
