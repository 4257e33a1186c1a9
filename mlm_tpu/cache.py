"""Where trained tokenizers and token stores are kept, under keys made from contents alone."""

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


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Cache:
    """Entries are used from `root`, on this host's disk. `shared` carries them from one host to the others."""

    root: Path
    shared: Location | None = None

    @classmethod
    def at(cls, cache_dir: str | None) -> "Cache":
        own = Path(platformdirs.user_cache_dir("mlm_tpu"))
        named = storage.locate(cache_dir) if cache_dir else own
        return cls(named) if isinstance(named, Path) else cls(own, named)

    @property
    def programs(self) -> Location:
        """For JAX's compiled programs. In a shared place they outlive a preempted slice."""
        return (self.shared or self.root) / "programs"

    def folder(self, kind: str, key: Any, build: Callable[[Path], None]) -> Path:
        """The entry for `key`, which `build` writes if it is nowhere yet."""
        if self.shared is None:
            return self._local(kind, key, build)
        copy, is_whole = self.shared / kind / digest(key), self.shared / kind / f"{digest(key)}.whole"

        def fetch(folder: Path) -> None:
            with console.progress_bar(f"Copying {copy} to this host"):
                storage.copy_files(copy, folder)

        if is_whole.exists():
            return self._local(kind, key, fetch)
        target = self._local(kind, key, build)
        with console.progress_bar(f"Copying to {copy}"):
            storage.copy_files(target, copy)
        storage.write_text(is_whole, "whole")
        return target

    def _local(self, kind: str, key: Any, build: Callable[[Path], None]) -> Path:
        """Processes that race build it once."""
        target = self.root / kind / digest(key)
        if target.exists():
            return target
        with locked(target):
            if not target.exists():
                for abandoned in target.parent.glob(f".{target.name}.*"):
                    shutil.rmtree(abandoned)
                with storage.staged(target) as draft:
                    build(draft)
        return target


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(entry.with_name(f"{entry.name}.lock"))
    with ExitStack() as held:
        try:
            held.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            with console.progress_bar(f"Waiting for another process to write {entry}"):
                held.enter_context(lock.acquire())
        yield
