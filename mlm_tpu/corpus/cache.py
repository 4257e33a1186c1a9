"""Where trained tokenizers and token stores are kept, under keys made from contents alone."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from mlm_tpu import progress, storage
from mlm_tpu.corpus.data_sets import HUB
from mlm_tpu.corpus.formats.detecting import named_format
from mlm_tpu.corpus.records import Corpus
from mlm_tpu.storage import Location

_QUICK_TO_HASH = 64 << 20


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
            with progress.phase(f"Copying {copy} to this host"):
                storage.copy_files(copy, folder)

        if is_whole.exists():
            return self._local(kind, key, fetch)
        target = self._local(kind, key, build)
        with progress.phase(f"Copying to {copy}"):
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

    def fingerprint(self, *corpora: Corpus) -> str:
        """Stands for the records of these sources, wherever their files lie."""
        if len(corpora) > 1:
            return digest([self.fingerprint(corpus) for corpus in corpora])
        [corpus] = corpora
        with ExitStack() as stack:
            sizes = zip(corpus.files, corpus.sizes, strict=True)
            if sum(size for file, size in sizes if not self._note(file).exists()) > _QUICK_TO_HASH:
                stack.enter_context(progress.phase(f"Hashing {corpus.key}"))
            # An extension is part of how a file is read.
            files = [[self.file_digest(file), named_format(file)] for file in corpus.files]
        options = corpus.options.model_dump(exclude_none=True, exclude={"transform"})
        return digest([files, options, corpus.transform and corpus.transform.fingerprint])

    def _note(self, file: Location) -> Location:
        """Where the digest of a file in this very state is remembered."""
        if isinstance(file, Path):
            stat = file.stat()
            return self.root / "files" / digest([str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        # A bucket numbers each version of an object, and that holds on a new host too.
        return (self.shared or self.root) / "files" / digest([str(file), file.fs.info(file.path).get("generation")])

    def file_digest(self, file: Location) -> str:
        if str(file).startswith(HUB):  # The Hub has hashed it already.
            return file.fs.info(file.path)["blob_id"]  # type: ignore[union-attr]
        note = self._note(file)
        if note.exists():
            return note.read_text()
        settled, hasher = _has_settled(file), hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(1 << 24):
                hasher.update(block)
        if settled:
            storage.write_text(note, hasher.hexdigest())
        return hasher.hexdigest()


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(entry.with_name(f"{entry.name}.lock"))
    with ExitStack() as held:
        try:
            held.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            with progress.phase(f"Waiting for another process to write {entry}"):
                held.enter_context(lock.acquire())
        yield


def _has_settled(file: Location) -> bool:
    """An edit within the same tick of the file system's clock would leave a file's times as they are."""
    if not isinstance(file, Path):
        return True
    changed = file.stat().st_ctime
    return time.time() - changed > (2 if changed.is_integer() else 0.05)
