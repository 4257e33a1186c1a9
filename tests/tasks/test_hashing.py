from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlm_tpu.tasks.hashing import choose, hashed, permute, priorities
from mlm_tpu.tasks.ragged import Ragged


def test_the_hash_is_splitmix64():
    # The published generator's first output for the seeds 0 and 1234567.
    assert hashed(np.array([0, 1234567])).tolist() == [0xE220A8397B1DCDAF, 6457827717110365317]


@given(st.integers(1, 3000), st.integers(0, 2**32))
def test_permute_is_a_permutation(size, seed):
    places = permute(np.arange(size), np.full(size, size), np.repeat(hashed(seed), size))
    assert sorted(places) == list(range(size))


def test_permute_sends_an_index_anywhere():
    places = permute(np.zeros(7000, int), np.full(7000, 7), hashed(np.arange(7000)))
    assert abs(np.bincount(places) - 1000).max() < 150


def test_every_subset_is_as_likely():
    records = Ragged(np.full(20_000, 6))
    chosen = choose(records, np.full(20_000, 3), hashed(np.arange(20_000)))
    counts = Counter(map(tuple, records.offsets[chosen].reshape(-1, 3)))
    assert len(counts) == 20
    assert max(abs(count - 1000) for count in counts.values()) < 130  # four standard deviations


@given(sequences=st.lists(st.tuples(st.integers(0, 40), st.floats(0, 1)), max_size=12), allowed_share=st.floats(0, 1))
def test_the_chosen_elements_are_the_allowed_ones_that_come_first_by_priority(sequences, allowed_share):
    layout = Ragged(np.array([length for length, _ in sequences], int))
    counts = np.array([round(length * share) for length, share in sequences], int)
    keys = hashed(np.arange(len(sequences)))
    allowed = np.random.default_rng(0).random(layout.size) < allowed_share
    priority = priorities(layout, keys)

    expected = []
    for start, end, count in zip(layout.starts, layout.ends, counts, strict=True):
        candidates = [index for index in range(start, end) if allowed[index]]
        expected += sorted(sorted(candidates, key=lambda index: priority[index])[:count])
    assert choose(layout, counts, keys, allowed).tolist() == expected
