"""Noticing that a file has changed since it was listed."""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from upath import UPath

from mlm_tpu.errors import UserError
from mlm_tpu.prefetch import map_in_threads
from mlm_tpu.readers.hub_files import hub_file
from mlm_tpu.storage import Location

# Upper bounds for one tick of a file system's clock
_COARSE_TICK_SECONDS = 2
_FINE_TICK_SECONDS = 0.05
_MAX_COMPARED_BYTES = 1 << 24
_HASHED_BYTES_PER_READ = 1 << 20
_MIN_FILES_TO_LIST = 16  # of one folder in a bucket. A request lists 1,000 objects.

Stat = tuple[int, list[object]]  # a file's size and version


class Snapshot:
    """A file's size and version at one moment. Comparing costs one `stat`.

    A small file that had only just changed is compared by its content too, until its times can be trusted.
    """

    def __init__(self, file: Location, stat: Stat | None = None) -> None:
        self.file = file
        self.size, self.version = stat or _size_and_version(file)
        on_hub = hub_file(file)
        self.digest = on_hub.blob_id if on_hub else None  # of its bytes, once that is known
        is_compared = self.size <= _MAX_COMPARED_BYTES and was_just_changed(file)
        self._sha256 = sha256(file) if is_compared else None

    def require_unchanged(self) -> None:
        if self._has_changed():
            raise UserError(
                f"{self.file} changed while the data was being prepared.\n"
                "Wait until nothing writes to it, and run the command again."
            )

    def _has_changed(self) -> bool:
        try:
            if _size_and_version(self.file) != (self.size, self.version):
                return True
        except FileNotFoundError:
            return True
        if self._sha256 is None:
            return False
        has_settled = not was_just_changed(self.file)
        if sha256(self.file) != self._sha256:
            return True
        if has_settled:
            self._sha256 = None
        return False


def take_snapshots(files: Sequence[Location]) -> dict[Location, Snapshot]:
    """A snapshot of each file, without a request for each one in a bucket."""
    stats = _bucket_stats(files)
    return {file: Snapshot(file, stats.get(file)) for file in files}


def require_all_unchanged(snapshots: Collection[Snapshot]) -> None:
    stats = _bucket_stats([snapshot.file for snapshot in snapshots])
    for snapshot in snapshots:
        if stats.get(snapshot.file) != (snapshot.size, snapshot.version):
            snapshot.require_unchanged()


def sha256(file: Location, count_bytes: Callable[[int], None] = lambda _: None) -> str:
    hasher = hashlib.sha256()
    with file.open("rb") as binary:
        while data := binary.read(_HASHED_BYTES_PER_READ):
            hasher.update(data)
            count_bytes(len(data))
    return hasher.hexdigest()


def was_just_changed(file: Location) -> bool:
    """Whether another edit could still fall in the same tick of the clock, and leave the file's times as they are."""
    if not isinstance(file, Path):
        return False
    changed_at = file.stat().st_ctime
    tick = _COARSE_TICK_SECONDS if changed_at.is_integer() else _FINE_TICK_SECONDS
    return time.time() - changed_at <= tick


def _size_and_version(file: Location) -> Stat:
    """The version is part of a cache key, so its form is fixed."""
    if isinstance(file, Path):
        stat = file.stat()
        return stat.st_size, [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    on_hub = hub_file(file)
    if on_hub:
        return on_hub.size, [on_hub.blob_id]
    return _object_stat(file.fs.info(file.path))


def _object_stat(info: dict[str, Any]) -> Stat:
    """A bucket numbers each version of an object, and that number holds on a new host too."""
    return int(info["size"]), [info.get("generation")]


def _bucket_stats(files: Sequence[Location]) -> dict[Location, Stat]:
    """Of those files that are in a bucket, and still exist."""
    by_folder = defaultdict(list)
    for file in files:
        if isinstance(file, UPath) and not hub_file(file):
            by_folder[file.parent].append(file)
    groups: list[list[UPath]] = []
    for siblings in by_folder.values():
        groups += [siblings] if len(siblings) >= _MIN_FILES_TO_LIST else [[file] for file in siblings]
    return {file: stat for stats in map_in_threads(_sibling_stats, groups) for file, stat in stats.items()}


def _sibling_stats(files: list[UPath]) -> dict[Location, Stat]:
    first = files[0]
    try:
        if len(files) == 1:
            return {first: _size_and_version(first)}
        prefix = os.path.commonprefix([file.name for file in files])  # noqa: RUF071  It is of names, not of paths.
        entries = first.fs.ls(first.parent.path, detail=True, prefix=prefix)
    except FileNotFoundError:
        return {}
    infos = {entry["name"]: entry for entry in entries if entry["type"] == "file"}
    return {file: _object_stat(infos[file.path]) for file in files if file.path in infos}
