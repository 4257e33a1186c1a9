"""Randomness as a hash of counters, so that any host can draw any record's numbers, in any release of NumPy.

Stored runs resume on these exact values. A change here needs a new `batching.schedule.VERSION`.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.store.token_store import Ints
from mlm_tpu.tasks.ragged import Ragged

Keys = NDArray[np.uint64]


class Use(IntEnum):
    """Keeps the numbers drawn for one purpose apart from those for another."""

    RECORD_ORDER = 1
    ROW_ORDER = 2
    BATCH_ORDER = 3
    CORRUPTION = 4
    CROP = 5
    TARGETS = 6
    REPLACEMENT = 7
    SPAN_LENGTHS = 8
    SPAN_PLACES = 9


def hashed(*parts: int | NDArray[Any]) -> Keys:
    """64 bits for each combination of the parts, which broadcast. The mixer is SplitMix64's."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = (state ^ np.asarray(part).astype(np.uint64, copy=False)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def below(keys: Keys, limits: int | Ints) -> Ints:
    return (keys % np.asarray(limits).astype(np.uint64)).astype(np.int64)


def shuffled(count: int, *parts: int) -> Ints:
    """A permutation of range(count)."""
    return np.argsort(hashed(*parts, np.arange(count)), kind="stable")


def permute(indices: Ints, sizes: Ints, keys: Keys) -> Ints:
    """Where each index lands in a permutation of range(size), without building the permutation.

    A Feistel network shuffles the smallest square that holds the range; what lands outside it goes round again.
    """
    result = indices.copy()
    waiting = np.arange(len(indices))
    while len(waiting):
        side, key = np.ceil(np.sqrt(sizes[waiting])).astype(np.int64), keys[waiting]
        left, right = np.divmod(result[waiting], side)
        for turn in range(6):
            left, right = right, (left + below(hashed(key + (right * 8 + turn).astype(np.uint64)), side)) % side
        result[waiting] = left * side + right
        waiting = waiting[result[waiting] >= sizes[waiting]]
    return result


def priorities(records: Ragged, keys: Keys) -> Keys:
    """[size]: values that sort by record and at random within it. No two are equal, and bit 32 is left clear."""
    # Each step maps 32 bits one to one, so positions that differ cannot tie.
    bits = records.offsets.astype(np.uint32) + records.spread(keys.astype(np.uint32))
    bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    bits += records.spread((keys >> np.uint64(32)).astype(np.uint32))
    bits = (bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    bits ^= bits >> np.uint32(16)
    return records.spread(np.arange(len(keys), dtype=np.uint64) << np.uint64(33)) | bits


def choose(records: Ragged, counts: Ints, keys: Keys, allowed: NDArray[np.bool_] | None = None) -> Ints:
    """Sorted indices of `counts` elements from each record, or of all that are `allowed` where those are fewer."""
    order = priorities(records, keys)
    if allowed is not None:
        order[~allowed] |= np.uint64(1 << 32)
    ranked = np.append(np.sort(order), ~np.uint64(0))
    chosen = order < records.spread(ranked[records.starts + counts])
    return np.flatnonzero(chosen if allowed is None else chosen & allowed)
