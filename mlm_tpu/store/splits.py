"""Dividing a store into training and validation records, by hashes alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.store.token_store import Ints, Records, TokenStore

MAX_HELD_OUT = 10_000  # from each source


@dataclass(frozen=True)
class Splits:
    train: Records
    validation: Records | None
    withheld: int  # on neither side: copies of held-out records, and what a held-out group has beyond the limit
    duplicates: int  # among the others, whether or not they were removed


def split_store(store: TokenStore, share: float, *, deduplicate: bool = False) -> Splits:
    """Each source gives its groups with the smallest hashes. Every copy of their records leaves training."""
    hashes, groups, is_held = store.hashes, store.groups(), np.zeros(len(store.hashes), bool)
    evaluated: list[Ints] = []
    texts = _distinct(hashes)
    for start, end in zip([0, *store.source_ends], store.source_ends, strict=False):
        distinct = texts if groups is hashes and end - start == len(hashes) else _distinct(groups[start:end])
        if count := share and min(max(round(share * len(distinct)), 1), MAX_HELD_OUT, len(distinct) - 1):
            held = start + np.flatnonzero(groups[start:end] <= distinct[int(count) - 1])
            evaluated.append(held[np.unique(hashes[held], return_index=True)[1][:MAX_HELD_OUT]])
            is_held |= _among(groups, groups[held])
    if evaluated and groups is not hashes:
        is_held |= _among(hashes, hashes[is_held])

    train = np.flatnonzero(~is_held)
    duplicates = len(train) - (len(texts) - len(_distinct(hashes[is_held])))
    if deduplicate:
        train = train[np.sort(np.unique(hashes[train], return_index=True)[1])]
    validation = Records(store, np.sort(np.concatenate(evaluated))) if evaluated else None
    return Splits(Records(store, train), validation, int(is_held.sum()) - len(validation or ()), duplicates)


def _distinct(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    ordered = np.sort(values)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]


def _among(values: NDArray[np.uint64], few: NDArray[np.uint64]) -> NDArray[np.bool_]:
    found = values <= few.max()  # These are mostly the smallest hashes, which spares sorting the rest.
    found[found] = np.isin(values[found], few)
    return found
