import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlm_tpu.inference.queries import Query, QueryBatcher, padded_length


def test_padding_and_the_number_of_lengths_are_within_their_stated_bounds():
    padded = {length: padded_length(length) for length in range(8, 4097)}
    assert all(length <= row < (1.5 if length <= 256 else 1.25) * length for length, row in padded.items())
    assert len({row for row in padded.values() if row <= 512}) == 15
    assert (padded[12], padded[288]) == (12, 320)


@given(st.lists(st.integers(1, 100), max_size=80), st.sampled_from([1, 3, 8]), st.booleans())
def test_every_query_gets_one_row_in_order_in_a_batch_that_is_full_or_the_smallest(lengths, shards, is_sorted):
    lengths = sorted(lengths, reverse=True) if is_sorted else lengths
    queries = [Query([number] * length) for number, length in enumerate(lengths, 1)]
    found = []
    for arrays, count in QueryBatcher(100, shards, tokens_per_shard=128).batches(queries):
        rows, length = arrays["input_ids"].shape
        assert rows in (shards, 128 // length * shards)
        assert length == 100 or length == padded_length(length) < 100
        assert not arrays["segment_ids"][count:].any()
        found += [np.trim_zeros(row).tolist() for row in arrays["input_ids"][:count]]
    assert found == [query.ids for query in queries]
