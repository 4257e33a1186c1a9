"""A block: a run of consecutive records. It is the unit that is checksummed, fetched and shuffled."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.store.arrays import pack_arrays, unpack_arrays

# These decide which records share a window, so changing one is a new format. A longer record is a block of its own.
MAX_BLOCK_RECORDS = 2048
MAX_BLOCK_BYTES = 1 << 20  # of token ids

TEXT = "text"  # the field that pretraining reads: a record's token ids, without special tokens
_LENGTHS_SUFFIX = ".lengths"


class Field(NamedTuple):
    """One named field of a block's records, such as their text or their labels."""

    values: NDArray[Any]  # [sum(lengths)]
    lengths: NDArray[Any]  # [records]


def encode_block(fields: Mapping[str, Field]) -> bytes:
    arrays = {}
    for name, field in fields.items():
        arrays[name] = field.values
        arrays[name + _LENGTHS_SUFFIX] = field.lengths.astype(np.min_scalar_type(field.lengths.max()))
    return pack_arrays(arrays)


def decode_block(data: bytes | memoryview) -> dict[str, Field]:
    """The fields are views of `data`."""
    arrays = unpack_arrays(data)
    names = [name for name in arrays if not name.endswith(_LENGTHS_SUFFIX)]
    return {name: Field(arrays[name], arrays[name + _LENGTHS_SUFFIX]) for name in names}
