"""What is asked of a model, and how such queries are padded into batches of a bounded set of shapes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MIN_LENGTH = 8
_FINE_LENGTHS_FROM = 256  # Longer rows take so long to run that more programs pay for their compiling.
_MIN_DECODER_LENGTH = 32


class Query(NamedTuple):
    """One row's input, and what is asked about it."""

    ids: Sequence[int]  # with special tokens
    token_type_ids: Sequence[int] = ()  # Without them, every token has type 0.
    pooled: range = range(0)  # the positions whose hidden states are averaged
    masked_position: int = 0  # where an encoder predicts
    decoder_ids: Sequence[int] = ()  # A decoder predicts the token after these.
    label: int = 0  # the token whose log-probability is wanted


class QueryBatch(NamedTuple):
    arrays: dict[str, np.ndarray]
    queries: int  # The rows after these are padding.


def padded_length(length: int) -> int:
    """The next of 8, 12, 16, 24, ..., 192, 256, 320, 384, ...: two lengths for each doubling, and from 256 four."""
    if length <= _MIN_LENGTH:
        return _MIN_LENGTH
    step = next_power_of_two(length) // (4 if length <= _FINE_LENGTHS_FROM else 8)
    return -(-length // step) * step


@dataclass(frozen=True)
class QueryBatcher:
    """A batch has the padded length of its longest query. It is full, or has one row for each shard."""

    max_length: int  # 0 is no limit
    row_shards: int
    tokens_per_shard: int

    def batches(self, queries: Iterable[Query]) -> Iterator[QueryBatch]:
        waiting: list[Query] = []
        length = 0
        for query in queries:
            own_length = self._length(query)
            if waiting and len(waiting) >= self._full_rows(max(length, own_length)):
                yield from self._batches_of(waiting, length)
                waiting = []
                length = 0
            waiting.append(query)
            length = max(length, own_length)
        if waiting:
            yield from self._batches_of(waiting, length)

    def _batches_of(self, queries: list[Query], length: int) -> Iterator[QueryBatch]:
        """One full batch, or the smallest ones if the queries would fill at most a quarter of it."""
        full_rows = self._full_rows(length)
        rows = full_rows if 4 * len(queries) > full_rows else self.row_shards
        for start in range(0, len(queries), rows):
            some = queries[start : start + rows]
            yield QueryBatch(make_arrays(some, rows, length), len(some))

    def _length(self, query: Query) -> int:
        length = padded_length(len(query.ids))
        return min(length, self.max_length) if self.max_length else length

    def _full_rows(self, length: int) -> int:
        return max(self.tokens_per_shard // length, 1) * self.row_shards


def make_arrays(queries: list[Query], rows: int, length: int) -> dict[str, np.ndarray]:
    """The arrays that backbones and heads take in training, and `is_pooled`."""
    longest_decoder_input = max(len(query.decoder_ids) for query in queries)
    decoder_length = next_power_of_two(max(longest_decoder_input, _MIN_DECODER_LENGTH))
    arrays: dict[str, np.ndarray] = {
        "input_ids": np.zeros((rows, length), np.int32),
        "token_type_ids": np.zeros((rows, length), np.int32),
        "segment_ids": np.zeros((rows, length), np.int32),
        "positions": np.tile(np.arange(length, dtype=np.int32), (rows, 1)),
        "target_positions": np.zeros((rows, 1), np.int32),
        "labels": np.zeros((rows, 1), np.int32),
        "decoder_input_ids": np.zeros((rows, decoder_length), np.int32),
        "decoder_segment_ids": np.zeros((rows, decoder_length), np.int32),
        "is_pooled": np.zeros((rows, length), bool),
    }
    for row, query in enumerate(queries):
        arrays["input_ids"][row, : len(query.ids)] = query.ids
        arrays["token_type_ids"][row, : len(query.token_type_ids)] = query.token_type_ids
        arrays["segment_ids"][row, : len(query.ids)] = 1
        arrays["target_positions"][row] = query.masked_position
        arrays["labels"][row] = query.label
        arrays["decoder_input_ids"][row, : len(query.decoder_ids)] = query.decoder_ids
        arrays["decoder_segment_ids"][row, : len(query.decoder_ids)] = 1
        arrays["is_pooled"][row, query.pooled.start : query.pooled.stop] = True
    return arrays


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
