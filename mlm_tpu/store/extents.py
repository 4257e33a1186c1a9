"""An extent: a range of bytes in a store's file, with the checksum that they must have."""

from typing import NamedTuple

import xxhash


class Extent(NamedTuple):
    file: str  # from the cache's folder, such as "parts/KEY/shard-00000.bin"
    offset: int
    size: int
    checksum: int

    @classmethod
    def of(cls, data: bytes, file: str, offset: int = 0) -> "Extent":
        """The extent of `data`, once it is written there."""
        return cls(file, offset, len(data), xxhash.xxh3_64_intdigest(data))

    def matches(self, data: bytes | memoryview) -> bool:
        return len(data) == self.size and xxhash.xxh3_64_intdigest(data) == self.checksum
