"""Noticing that a file has changed since it was listed."""

import hashlib
import time
from pathlib import Path

from mlm_tpu.errors import UserError
from mlm_tpu.storage import Location

# Upper bounds for one tick of a file system's clock
_COARSE_TICK_SECONDS = 2
_FINE_TICK_SECONDS = 0.05
_MAX_COMPARED_BYTES = 1 << 24


class Snapshot:
    """A file's size and version at one moment. Comparing costs one `stat`.

    A small file that had only just changed is compared by its content too, until its times can be trusted.
    """

    def __init__(self, file: Location) -> None:
        self.file = file
        self.size, self.version = _size_and_version(file)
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


def sha256(file: Location) -> str:
    with file.open("rb") as binary:
        # Local and fsspec files both have the `readinto` that BinaryIO does not declare.
        return hashlib.file_digest(binary, "sha256").hexdigest()  # type: ignore[call-overload]


def was_just_changed(file: Location) -> bool:
    """Whether another edit could still fall in the same tick of the clock, and leave the file's times as they are."""
    if not isinstance(file, Path):
        return False
    changed_at = file.stat().st_ctime
    tick = _COARSE_TICK_SECONDS if changed_at.is_integer() else _FINE_TICK_SECONDS
    return time.time() - changed_at <= tick


def _size_and_version(file: Location) -> tuple[int, list[object]]:
    """The version is part of a cache key, so its form is fixed."""
    if isinstance(file, Path):
        stat = file.stat()
        return stat.st_size, [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    # A bucket numbers each version of an object, and that number holds on a new host too.
    info = file.fs.info(file.path)
    return int(info["size"]), [info.get("generation")]
