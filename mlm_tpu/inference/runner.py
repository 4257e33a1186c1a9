"""Forward passes over texts of any length, one per row, in a bounded set of shapes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.objective import Batch

_MIN_LENGTH = 32


class Query(NamedTuple):
    """One row's input, and what is asked about it."""

    ids: Sequence[int]  # with special tokens
    pooled: range = range(0)  # the positions whose hidden states are averaged
    masked_position: int = 0  # where an encoder predicts
    decoder_ids: Sequence[int] = ()  # A decoder predicts the token after these.


class Runner:
    """Lengths are powers of two, and a batch is full or has one row for each device."""

    def __init__(self, network: Network, weights: Weights) -> None:
        mesh = Mesh(np.array(jax.local_devices()), "rows")
        self._max_length = network.spec.max_length
        self._devices = mesh.size
        self._by_row = NamedSharding(mesh, PartitionSpec("rows"))
        self._tokens_per_device = 2048 if jax.default_backend() == "cpu" else 8192
        self._weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))
        self._mean_states = jax.jit(partial(_mean_states, network))
        self._log_probabilities = jax.jit(partial(_log_probabilities, network))

    def mean_states(self, queries: Iterable[Query]) -> Iterator[np.ndarray]:
        """[width] for each query. Those of like length should come together."""
        return self._run(self._mean_states, queries)

    def log_probabilities(self, queries: Iterable[Query]) -> Iterator[np.ndarray]:
        """[vocab_size] for each query."""
        return self._run(self._log_probabilities, queries)

    def _run(self, function: Callable[[Weights, Batch], jax.Array], queries: Iterable[Query]) -> Iterator[np.ndarray]:
        for (length, decoder_length), same_shape in groupby(queries, self._padded_lengths):
            for some, rows in self._group_into_batches(same_shape, length):
                batch = jax.device_put(_make_batch(some, rows, length, decoder_length), self._by_row)
                with jax.default_matmul_precision("highest"):  # A TPU would round to bfloat16.
                    results = np.asarray(function(self._weights, batch))
                yield from results[: len(some)]

    def _group_into_batches(self, queries: Iterator[Query], length: int) -> Iterator[tuple[list[Query], int]]:
        """Each batch's queries, and its rows. The few that are left at the end go in the smallest batches."""
        full_rows = max(self._tokens_per_device // length, 1) * self._devices
        while some := list(islice(queries, full_rows)):
            rows = full_rows if 4 * len(some) > full_rows else self._devices
            for start in range(0, len(some), rows):
                yield some[start : start + rows], rows

    def _padded_lengths(self, query: Query) -> tuple[int, int]:
        return self._padded_length(len(query.ids)), self._padded_length(len(query.decoder_ids))

    def _padded_length(self, length: int) -> int:
        power_of_two = max(1 << (length - 1).bit_length(), _MIN_LENGTH)
        return min(power_of_two, self._max_length) if self._max_length else power_of_two


def _make_batch(queries: list[Query], rows: int, length: int, decoder_length: int) -> dict[str, np.ndarray]:
    """The arrays that backbones and heads take in training, and `is_pooled`."""
    batch: dict[str, np.ndarray] = {
        "input_ids": np.zeros((rows, length), np.int32),
        "segment_ids": np.zeros((rows, length), np.int32),
        "positions": np.tile(np.arange(length, dtype=np.int32), (rows, 1)),
        "target_positions": np.zeros((rows, 1), np.int32),
        "decoder_input_ids": np.zeros((rows, decoder_length), np.int32),
        "decoder_segment_ids": np.zeros((rows, decoder_length), np.int32),
        "is_pooled": np.zeros((rows, length), bool),
    }
    for row, query in enumerate(queries):
        batch["input_ids"][row, : len(query.ids)] = query.ids
        batch["segment_ids"][row, : len(query.ids)] = 1
        batch["target_positions"][row] = query.masked_position
        batch["decoder_input_ids"][row, : len(query.decoder_ids)] = query.decoder_ids
        batch["decoder_segment_ids"][row, : len(query.decoder_ids)] = 1
        batch["is_pooled"][row, query.pooled.start : query.pooled.stop] = True
    return batch


def _mean_states(network: Network, weights: Weights, batch: Batch) -> jax.Array:
    """[rows, width]."""
    hidden = network.model(weights).backbone.encode(batch, Dropout())
    return hidden.mean(axis=1, where=batch["is_pooled"][..., None])


def _log_probabilities(network: Network, weights: Weights, batch: Batch) -> jax.Array:
    """[rows, vocab_size]."""
    states, projection = network.model(weights)(batch, Dropout())
    if network.spec.traits.has_decoder:
        last_position = batch["decoder_segment_ids"].sum(axis=1) - 1
        states = jnp.take_along_axis(states, last_position[:, None, None], axis=1)
    return jax.nn.log_softmax(projection(states[:, 0]))[:, : network.spec.vocab_size]
