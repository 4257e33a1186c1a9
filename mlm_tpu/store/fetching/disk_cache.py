"""A host's copies of fetched blocks, in a folder that never outgrows `data.disk_limit_gb`.

    blocks/CHECKSUM-SIZE   one block; its modification time is when it was last used
    blocks/.usage          the bytes that the blocks take on the disk, or more
    blocks.lock            held by whoever writes there

A block is counted before it is written, so a kill can only leave the count too high, until the next scan. It needs no
draft, since half a block fails its checksum.

Every epoch reads each block once. If the store does not fit, evicting the least recently used block would write every
block and find hardly any again. So a block is evicted only if nobody has used it since the cache was opened, oldest
first. When no such block is left, the cache stays as it is.
"""

import heapq
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from mlm_tpu.store.extents import Extent
from mlm_tpu.store.fetching.exiting import stop_if_exiting

# Shares of the free disk, in which the cache's own bytes count as free.
DEFAULT_SHARE = 0.5
MAX_SHARE = 0.9  # Whatever the limit, logs and checkpoints need room too.

MAX_EVICTION_CANDIDATES = 1 << 16  # that one scan remembers
_USAGE_FILE = ".usage"
_USAGE_DIGITS = 20
_SPARE_DISK_BLOCKS = 4  # One is the usage file's, and a new name can grow a folder by three.


class _CachedFile(NamedTuple):
    last_used_ns: int
    name: str
    disk_bytes: int


class DiskCache:
    """Threads and processes may share the folder. A disk that is full, or cannot be written, only costs fetches."""

    def __init__(self, folder: Path, limit_gb: float | None) -> None:
        self._folder = folder
        self._limit_gb = limit_gb
        self._opened_ns = time.time_ns()
        self._thread_lock = threading.Lock()  # A file lock would make threads poll.
        self._is_open = False
        self._limit = 0.0  # in bytes
        self._disk_block = 1  # Files take multiples of so many bytes.
        self._candidates: list[_CachedFile] = []  # for eviction, the oldest last
        self._has_more_candidates = False

    def get(self, extents: Iterable[Extent]) -> dict[Extent, bytes]:
        """The bytes of those extents of which the cache has an intact copy."""
        with suppress(OSError), self._locked():
            self._open()
        copies = {}
        for extent in extents:
            stop_if_exiting()
            data = self._read(extent)
            if data is not None:
                copies[extent] = data
        return copies

    def put(self, extent: Extent, data: bytes) -> None:
        """Keep a copy if there is room, or room can be made."""
        with suppress(OSError), self._locked():
            self._open()
            if self._read(extent) is None:  # Another process may have fetched it too.
                self._write(self._path(extent), data)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._thread_lock, filelock.FileLock(self._folder.with_suffix(".lock")):
            yield

    def _path(self, extent: Extent) -> Path:
        return self._folder / f"{extent.checksum:016x}-{extent.size}"

    def _read(self, extent: Extent) -> bytes | None:
        path = self._path(extent)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        if not extent.matches(data):
            return None
        with suppress(OSError):
            _mark_used(path)
        return data

    def _open(self) -> None:
        """On first use, settle the limit, and bring the folder within it."""
        if self._is_open:
            return
        self._disk_block = os.statvfs(self._folder.parent).f_frsize
        used = self._scan(self._opened_ns)
        available = used + shutil.disk_usage(self._folder.parent).free
        if self._limit_gb is None:
            self._limit = DEFAULT_SHARE * available
        else:
            self._limit = min(self._limit_gb * 1e9, MAX_SHARE * available)

        if used > self._capacity():  # The limit was lowered, so even a block in use may have to go.
            now_ns = time.time_ns()
            used = self._evict(self._scan(now_ns), self._capacity(), now_ns)
        if used <= self._capacity():
            self._write_usage(used)
        elif self._folder.exists():  # A folder that had many files stays large without them.
            shutil.rmtree(self._folder)
        self._is_open = True

    def _write(self, path: Path, data: bytes) -> None:
        needed = self._on_disk(len(data))
        most_used = self._capacity() - needed
        if most_used < 0:
            return
        used = self._read_usage()
        with suppress(FileNotFoundError):
            damaged_bytes = self._on_disk(path.stat().st_size)
            path.unlink()
            used -= min(damaged_bytes, needed)  # If the damage made it longer, those bytes may not have been counted.
        used = self._evict(used, most_used, self._opened_ns)
        if used > most_used:
            self._write_usage(used)
            return

        self._folder.mkdir(exist_ok=True)
        self._write_usage(used + needed)
        try:
            path.write_bytes(data)
        except OSError:
            path.unlink(missing_ok=True)
            self._write_usage(used)
            raise
        _mark_used(path)

    def _evict(self, used: int, most_used: float, unused_since_ns: int) -> int:
        """Delete the blocks unused since then, until the rest take `most_used` bytes. Returns what they do take."""
        while used > most_used:
            if self._candidates:
                used -= self._delete_if_unused(self._candidates.pop())
            elif self._has_more_candidates:
                used = self._scan(unused_since_ns)
            else:
                break
        return used

    def _delete_if_unused(self, file: _CachedFile) -> int:
        """Returns the bytes freed."""
        path = self._folder / file.name
        with suppress(FileNotFoundError):
            if path.stat().st_mtime_ns == file.last_used_ns:
                path.unlink()
                return file.disk_bytes
        return 0

    def _scan(self, unused_since_ns: int) -> int:
        """Find the next candidates for eviction. Returns the bytes that all the blocks take."""
        used = 0

        def unused_files() -> Iterator[_CachedFile]:
            nonlocal used
            for file in self._files():
                used += file.disk_bytes
                if file.last_used_ns < unused_since_ns:
                    yield file

        self._candidates = heapq.nsmallest(MAX_EVICTION_CANDIDATES, unused_files())[::-1]
        self._has_more_candidates = len(self._candidates) == MAX_EVICTION_CANDIDATES
        return used

    def _files(self) -> Iterator[_CachedFile]:
        if not self._folder.exists():
            return
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if entry.is_file() and entry.name != _USAGE_FILE:
                    status = entry.stat()
                    yield _CachedFile(status.st_mtime_ns, entry.name, self._on_disk(status.st_size))

    def _capacity(self) -> float:
        """The bytes that the limit leaves for blocks."""
        folder_bytes = self._folder.stat().st_size if self._folder.exists() else self._disk_block
        return self._limit - self._on_disk(folder_bytes) - _SPARE_DISK_BLOCKS * self._disk_block

    def _on_disk(self, size: int) -> int:
        return size + -size % self._disk_block

    def _read_usage(self) -> int:
        try:
            return int((self._folder / _USAGE_FILE).read_bytes())
        except (FileNotFoundError, ValueError):  # The user may clear the cache at any time.
            return self._scan(self._opened_ns)

    def _write_usage(self, used: int) -> None:
        if not self._folder.exists():
            return
        usage_file = self._folder / _USAGE_FILE
        usage_file.touch()
        with usage_file.open("r+b") as file:  # In place, since ext4 flushes a file that was emptied and written again.
            file.write(b"%0*d" % (_USAGE_DIGITS, used))


def _mark_used(path: Path) -> None:
    now_ns = time.time_ns()  # The kernel's own stamps lag behind this clock.
    os.utime(path, ns=(now_ns, now_ns))
