"""The cache of trained tokenizers, token stores and compiled programs. Its keys depend on contents, not on paths."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from mlm_tpu import console, storage
from mlm_tpu.storage import Location

# The folders of a cache
KINDS = ("blocks", "checks", "files", "listings", "parts", "programs", "records", "stores", "tokenizers")


def digest(value: Any) -> str:
    """A hash of a JSON value, as 32 hex digits. Cache entries and runs store these, so it must never change."""
    canonical = json.dumps(value, sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]


def write_checked_json(file: Location, content: dict[str, Any]) -> None:
    storage.write_text(file, json.dumps(content | {"checksum": digest(content)}, sort_keys=True))


def read_checked_json(file: Location) -> dict[str, Any] | None:
    """What `write_checked_json` wrote. None if it is missing or damaged, so that it is made again."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(content, dict):
        return None
    checksum = content.pop("checksum", None)
    return content if checksum == digest(content) else None


@dataclass(frozen=True)
class Cache:
    """A cache on this host's disk, and optionally a shared one through which hosts exchange entries."""

    root: Path
    shared: Location | None = None

    @classmethod
    def at(cls, cache_dir: str | None) -> "Cache":
        """The cache in `cache_dir`, or else the user's. A bucket becomes the shared cache, behind the user's."""
        user_cache = Path(platformdirs.user_cache_dir("mlm_tpu"))
        if not cache_dir:
            return cls(root=user_cache)
        location = storage.locate(cache_dir)
        if isinstance(location, Path):
            return cls(root=location)
        return cls(root=user_cache, shared=location)

    @property
    def home(self) -> Location:
        """Where token stores are written: the shared cache if there is one."""
        return self.shared or self.root

    @property
    def programs(self) -> Location:
        """The folder of JAX's compilation cache. In the shared cache it outlives a preempted single host."""
        return self.home / "programs"

    def has_folder(self, kind: str, key: Any) -> bool:
        """Whether `folder` would find the entry, and build nothing."""
        name = digest(key)
        if (self.root / kind / name).exists():
            return True
        return self.shared is not None and _complete_marker(self.shared / kind / name).exists()

    def folder(self, kind: str, key: Any, build: Callable[[Path], None]) -> Path:
        """The local folder of the entry for `key`. If no cache has it yet, `build` writes it into an empty folder."""
        name = digest(key)
        local_entry = self.root / kind / name
        if self.shared is None:
            _build_once(local_entry, build)
            return local_entry

        shared_entry = self.shared / kind / name
        complete_marker = _complete_marker(shared_entry)
        if complete_marker.exists():
            _build_once(local_entry, lambda draft: _download(shared_entry, draft))
        else:
            _build_once(local_entry, build)
            _upload(local_entry, shared_entry)
            storage.write_text(complete_marker, "whole")
        return local_entry


def lock_of(entry: Path) -> filelock.BaseFileLock:
    """The lock that a process holds while it writes a cache entry."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(entry.with_name(f"{entry.name}.lock"))


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Hold the file lock of a cache entry. If another process has it, say so and wait."""
    lock = lock_of(entry)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            with console.progress_bar(f"Waiting for another process to write {entry}", is_waiting=True):
                stack.enter_context(lock.acquire())
        yield


def _complete_marker(shared_entry: Location) -> Location:
    """A bucket cannot rename a folder atomically, so this file tells that the upload has finished."""
    return shared_entry.parent / f"{shared_entry.name}.whole"


def _build_once(entry: Path, build: Callable[[Path], None]) -> None:
    """Create `entry` atomically, unless it exists. Of several processes that race, only one calls `build`."""
    if entry.exists():
        return
    with locked(entry):
        if entry.exists():  # Another process built it while this one waited.
            return
        for abandoned_draft in entry.parent.glob(f".{entry.name}.*"):
            shutil.rmtree(abandoned_draft)
        with storage.staged(entry) as draft:
            build(draft)


def _download(shared_entry: Location, local_entry: Path) -> None:
    with console.progress_bar(f"Copying {shared_entry} to this host"):
        storage.copy_files(shared_entry, local_entry)


def _upload(local_entry: Path, shared_entry: Location) -> None:
    with console.progress_bar(f"Copying to {shared_entry}"):
        storage.copy_files(local_entry, shared_entry)
