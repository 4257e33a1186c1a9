"""A path for Orbax that is a name, never a pattern.

Orbax works on etils paths, which read `[1]`, `*` or `?` in their own name as a pattern. Under `run[1]` it would not
find the files that it has just written, and in a bucket it would delete those of `run1`.
"""

import glob
from collections.abc import Iterator
from typing import Self

from etils import epath

from mlm_tpu import storage


class LiteralPath(epath.gpath.PosixGPath):
    @classmethod
    def of(cls, path: storage.Location) -> Self:
        return cls(str(path))

    def glob(self, pattern: str) -> Iterator[Self]:
        for match in epath.Path(glob.escape(str(self))).glob(pattern):
            yield type(self)(str(match))

    def rmtree(self, missing_ok: bool = False) -> None:
        storage.remove(storage.locate(str(self)))

    def unlink(self, missing_ok: bool = False) -> None:
        storage.remove(storage.locate(str(self)))
