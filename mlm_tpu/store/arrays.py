"""Named NumPy arrays as bytes: the encoding of every binary file of a token store.

    8 bytes   the size of the header, little-endian
    header    JSON: the name, the dtype and the length of each array
    arrays    one after the other, each padded to a multiple of 8 bytes

No library's version enters these bytes, so a part of a store that is built again has the checksum that it had.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Hashes = NDArray[np.uint64]
NamedArrays = Mapping[str, NDArray[Any]]  # each of one dimension

_ALIGNMENT = 8


def pack_arrays(arrays: NamedArrays) -> bytes:
    entries = [[name, array.dtype.str, len(array)] for name, array in arrays.items()]
    header = json.dumps(entries).encode()
    sections = [len(header).to_bytes(_ALIGNMENT, "little"), header, *(array.tobytes() for array in arrays.values())]
    return b"".join(section.ljust(_aligned(len(section)), b"\0") for section in sections)


def unpack_arrays(data: bytes | memoryview) -> NamedArrays:
    """The arrays are views of `data`."""
    header_size = int.from_bytes(data[:_ALIGNMENT], "little")
    entries = json.loads(str(data[_ALIGNMENT : _ALIGNMENT + header_size], "ascii"))
    offset = _ALIGNMENT + _aligned(header_size)
    arrays = {}
    for name, dtype, length in entries:
        arrays[name] = np.frombuffer(data, dtype, length, offset)
        offset += _aligned(arrays[name].nbytes)
    return arrays


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
