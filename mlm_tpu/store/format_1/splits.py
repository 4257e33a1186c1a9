"""The holdout and deduplication: splitting a token store into training and validation records.

Only hashes decide, so the split depends on neither the seed, the tokenizer nor the order of the files. Records are
held out in groups: the copies of one text, or with `data.holdout_by` the records of one file or one column value.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.store.arrays import Hashes, Ints
from mlm_tpu.store.format_1.arrow_store import ArrowStore, RecordSubset

MAX_HELD_OUT = 10_000  # from each source


@dataclass(frozen=True)
class Splits:
    """The training and validation records of a store, and counts of what was left out."""

    train: RecordSubset
    validation: RecordSubset | None
    # Records in neither split: copies of held-out records, and what held-out groups have beyond MAX_HELD_OUT.
    withheld: int
    # Training records that repeat an earlier one, whether or not deduplication removed them.
    duplicates: int


def split_store(store: ArrowStore, share: float, *, deduplicate: bool = False) -> Splits:
    """Hold out `share` of each source's groups, and remove every copy of their records from training."""
    distinct_hashes = _distinct(store.hashes)
    validation_indices, is_held_out = _choose_holdout(store, share, distinct_hashes)

    train_indices = np.flatnonzero(~is_held_out)
    # A text is held out with all its copies or with none, so this subtraction spares a second sort of the corpus.
    distinct_train_texts = len(distinct_hashes) - len(_distinct(store.hashes[is_held_out]))
    duplicates = len(train_indices) - distinct_train_texts
    if deduplicate:
        first_copies = _first_copies(store.hashes[train_indices])
        train_indices = train_indices[np.sort(first_copies)]

    return Splits(
        train=RecordSubset(train_indices),
        validation=RecordSubset(validation_indices) if len(validation_indices) else None,
        withheld=int(is_held_out.sum()) - len(validation_indices),
        duplicates=duplicates,
    )


def _choose_holdout(store: ArrowStore, share: float, distinct_hashes: Hashes) -> tuple[Ints, NDArray[np.bool_]]:
    """Hold out the groups with the smallest hashes from each source.

    Returns the sorted indices of the records to evaluate, [evaluated], and whether each leaves training, [records].
    """
    hashes = store.hashes
    groups = store.groups()
    groups_are_texts = groups is hashes
    is_held_out = np.zeros(len(hashes), bool)
    evaluated: list[Ints] = []

    source_starts = [0, *store.source_ends[:-1]]
    for start, end in zip(source_starts, store.source_ends, strict=True):
        source_groups = groups[start:end]
        is_whole_store = end - start == len(hashes)
        # The usual case reuses the sort that the caller has paid for.
        distinct_groups = distinct_hashes if groups_are_texts and is_whole_store else _distinct(source_groups)
        size = _holdout_size(len(distinct_groups), share)
        if size == 0:
            continue
        largest_held_group = distinct_groups[size - 1]
        held_indices = start + np.flatnonzero(source_groups <= largest_held_group)
        first_copies = _first_copies(hashes[held_indices])
        evaluated.append(held_indices[first_copies[:MAX_HELD_OUT]])
        is_held_out |= _is_in(groups, groups[held_indices])  # Other sources may have the same groups.

    if not evaluated:
        return np.empty(0, np.int64), is_held_out
    if not groups_are_texts:  # Other groups may have copies of the same texts.
        is_held_out |= _is_in(hashes, hashes[is_held_out])
    return np.sort(np.concatenate(evaluated)), is_held_out


def _holdout_size(groups: int, share: float) -> int:
    """The number of a source's groups to hold out. At least one always stays in training."""
    if share == 0:
        return 0
    wanted = max(round(share * groups), 1)
    return min(wanted, MAX_HELD_OUT, groups - 1)


def _distinct(hashes: Hashes) -> Hashes:
    """[n] -> [distinct]: the distinct hashes, in ascending order."""
    ordered = np.sort(hashes)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]


def _first_copies(hashes: Hashes) -> Ints:
    """[n] -> [distinct]: the index at which each distinct hash first occurs, in ascending order of hash."""
    _, indices = np.unique(hashes, return_index=True)
    return indices


def _is_in(hashes: Hashes, held_out: Hashes) -> NDArray[np.bool_]:
    """[n], [held] -> [n]: `np.isin`, but faster where `held_out` are small hashes, since larger ones are not sorted."""
    is_candidate = hashes <= held_out.max()
    found = np.zeros(len(hashes), bool)
    found[is_candidate] = np.isin(hashes[is_candidate], held_out)
    return found
