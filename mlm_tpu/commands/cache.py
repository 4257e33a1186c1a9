"""`cache list` and `cache remove`."""

import glob
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock
from rich.filesize import decimal

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache, lock_of, locked
from mlm_tpu.commands.cache_entries import ENTRY_KINDS, UNFINISHED_PARTS, CachedFile, Entry, find_entries, last_modified
from mlm_tpu.errors import UserError
from mlm_tpu.storage import Location

_SHOWN_KEY_DIGITS = 12
_KEY_PREFIX = re.compile(r"((?P<kind>\w+)/)?(?P<digits>[0-9a-f]{4,32})")
_COMPLETION_MARKERS = ("/store.json", "/part.json", ".whole")
# A bucket has no locks, so a recent file is the only sign of a `prepare` on another host.
_QUIET_MINUTES = 10


def list_cache(cache_dir: str | None) -> dict[str, Any]:
    """What `cache list --json` prints."""
    home = _existing_cache(cache_dir).home
    entries = find_entries(home)
    described = [
        {
            "name": entry.name,
            "kind": entry.kind,
            "description": entry.description,
            "bytes": _size(entry.all_files()),
            "modified": datetime.fromtimestamp(last_modified(entry.all_files()), UTC).isoformat(timespec="seconds"),
            **entry.details,
        }
        for entry in entries
    ]
    total = _size({file for entry in entries for file in entry.all_files()})
    return {"cache_dir": str(home), "bytes": total, "entries": described}


def describe_cache(listing: dict[str, Any]) -> list[str]:
    """`list_cache` as a table."""
    entries = listing["entries"]
    if not entries:
        return [f"The cache in {listing['cache_dir']} is empty."]
    row = "{:25}{:>10}  {:12}{}".format
    lines = [row("NAME", "SIZE", "MODIFIED", "HOLDS")]
    for entry in entries:
        description = console.printable(entry["description"])
        lines.append(row(_short(entry["name"]), decimal(entry["bytes"]), entry["modified"][:10], description))
    total = f"{decimal(listing['bytes'])} in {listing['cache_dir']}."
    if listing["bytes"] < sum(entry["bytes"] for entry in entries):
        total += " Parts that stores share count once."
    return [*lines, total]


def remove_from_cache(cache_dir: str | None, names: Sequence[str]) -> list[str]:
    """Remove all that is named, or else nothing. Returns the lines to print."""
    cache = _existing_cache(cache_dir)
    entries = find_entries(cache.home)
    chosen = {entry.name: entry for name in names for entry in _named(name, entries, cache.home)}
    kept_parts = {part for entry in entries if entry.name not in chosen for part in entry.parts}
    parts = {part: files for entry in chosen.values() for part, files in entry.parts.items() if part not in kept_parts}
    files = [file for entry in chosen.values() for file in entry.files]
    files += [file for part_files in parts.values() for file in part_files]

    if parts:  # A store that is being built lists its parts only at its end.
        _require_no_build(cache, entries)
    with ExitStack() as locks:
        for name in chosen:
            if name == "blocks":  # Its lock is held for one block at a time.
                locks.enter_context(locked(cache.root / name))
            elif "/" in name:
                locks.enter_context(_acquire(cache.root / name))
        with console.progress_bar(f"Removing {len(files):,} file(s)"):
            _delete(cache.home, [file.name for file in files])
    return [*(f"Removed {_short(name)}" for name in chosen), f"Freed {decimal(_size(files))} in {cache.home}."]


def _existing_cache(cache_dir: str | None) -> Cache:
    """A mistyped folder must not look like an empty cache."""
    cache = Cache.at(cache_dir)
    if cache_dir and not cache.home.is_dir():
        raise UserError(f"There is no folder {cache.home}.\nCheck --cache-dir, and for a bucket your access to it.")
    return cache


def _named(name: str, entries: list[Entry], home: Location) -> list[Entry]:
    """A name only chooses among the entries, and never becomes a path."""
    if name in ENTRY_KINDS:
        return [entry for entry in entries if entry.kind == name]
    prefix = _KEY_PREFIX.fullmatch(name.removeprefix(f"{home}/").removesuffix("/"))  # `prepare` prints a whole path.
    matches = [
        entry
        for entry in entries
        if prefix and prefix["kind"] in (None, entry.kind) and entry.name.partition("/")[2].startswith(prefix["digits"])
    ]
    if not matches:
        raise UserError(
            f"The cache in {home} has nothing named {name!r}, so nothing was removed.\n"
            f"Give a name from `mlm-tpu cache list`, at least 4 digits of it, or one of {', '.join(ENTRY_KINDS)}."
        )
    if len(matches) > 1:
        candidates = ", ".join(entry.name for entry in matches)
        raise UserError(f"{name!r} could be any of {candidates}, so nothing was removed.\nGive more of the name.")
    return matches


def _require_no_build(cache: Cache, entries: list[Entry]) -> None:
    for folder in ("stores", "parts"):
        for lock_file in (cache.root / folder).glob("[0-9a-f]" * 32 + ".lock"):
            with _acquire(lock_file.with_suffix("")):
                pass
    unfinished = [file for entry in entries if entry.kind == UNFINISHED_PARTS for file in entry.all_files()]
    if cache.shared and time.time() - last_modified(unfinished) < 60 * _QUIET_MINUTES:
        raise UserError(
            f"A store may still be being built in {cache.shared}, so nothing was removed.\n"
            f"Wait until that has ended, or has written nothing for {_QUIET_MINUTES} minutes."
        )


def _acquire(entry: Path) -> filelock.AcquireReturnProxy:
    try:
        return lock_of(entry).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"Another process is writing {entry}, so nothing was removed.\nWait until it has ended, or stop it."
        ) from None


def _delete(home: Location, names: list[str]) -> None:
    """The markers go first, so that what an interruption leaves does not look complete."""
    markers = [name for name in names if name.endswith(_COMPLETION_MARKERS)]
    if isinstance(home, Path):
        folders_and_files = {"/".join(name.split("/")[:2]) for name in names}
        for name in [*markers, *folders_and_files]:
            storage.remove(home / name)
        return
    for group in (markers, set(names).difference(markers)):
        with suppress(FileNotFoundError):  # There is nothing to delete, or it has gone meanwhile.
            home.fs.rm([glob.escape(f"{home.path}/{name}") for name in group])  # One request deletes 100.


def _size(files: Iterable[CachedFile]) -> int:
    return sum(file.size for file in files)


def _short(name: str) -> str:
    kind, slash, key = name.partition("/")
    return f"{kind}{slash}{key[:_SHOWN_KEY_DIGITS]}"
