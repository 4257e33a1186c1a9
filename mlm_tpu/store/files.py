"""Reading a store's files. No byte is handed out before its checksum has been checked."""

from collections.abc import Callable, Sequence

from mlm_tpu.cache import Cache
from mlm_tpu.errors import UserError
from mlm_tpu.store.extents import Extent


class StoreFiles:
    """`rebuild(file)` writes a missing or damaged file again, from the corpus."""

    def __init__(self, cache: Cache, rebuild: Callable[[str], None], disk_limit_gb: float | None = None) -> None:
        self._home = cache.home

    def read(self, extents: Sequence[Extent], *, keep: bool = True) -> list[memoryview]:
        """The bytes of each extent. `keep=False` is for those that are read once, which no disk cache should hold."""
        return [self._read_one(extent) for extent in extents]

    def _read_one(self, extent: Extent) -> memoryview:
        with (self._home / extent.file).open("rb") as file:
            file.seek(extent.offset)
            data = file.read(extent.size)
        if not extent.matches(data):
            raise UserError(f"{self._home / extent.file} is damaged.\nDelete it, and it is built again.")
        return memoryview(data)
