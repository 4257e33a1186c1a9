"""A model's forward passes over rows of any length, on a bounded set of shapes."""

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
from mlm_tpu.training.step import Batch

_SHORTEST = 32


class Row(NamedTuple):
    ids: Sequence[int]
    start: int  # the position to predict, or the first to average
    stop: int = 0  # after the last to average
    decoded: Sequence[int] = ()  # T5's decoder inputs


class Runner:
    """Lengths are powers of two, and a batch is full or has one row for each device."""

    def __init__(self, network: Network, weights: Weights) -> None:
        self._spec, mesh = network.spec, Mesh(np.array(jax.local_devices()), "rows")
        self._rows, self._devices = NamedSharding(mesh, PartitionSpec("rows")), mesh.size
        self._slots = 2048 if jax.default_backend() == "cpu" else 8192  # on each device
        self._weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))
        self._means, self._predictions = (jax.jit(partial(f, network)) for f in (_mean_states, _log_probabilities))

    def mean_states(self, rows: Iterable[Row]) -> Iterator[np.ndarray]:
        """[width] for each row. Rows of like length should come together."""
        return self._run(self._means, rows)

    def log_probabilities(self, rows: Iterable[Row]) -> Iterator[np.ndarray]:
        """[vocab_size] for each row."""
        return self._run(self._predictions, rows)

    def _run(self, function: Callable[[Weights, Batch], jax.Array], rows: Iterable[Row]) -> Iterator[np.ndarray]:
        for (length, decoded), alike in groupby(rows, lambda row: (self._padded(row.ids), self._padded(row.decoded))):
            full = max(self._slots // length, 1) * self._devices
            while some := list(islice(alike, full)):
                size = full if 4 * len(some) > full else self._devices
                for part in (some[start : start + size] for start in range(0, len(some), size)):
                    batch = jax.device_put(self._batch(part, size, length, decoded), self._rows)
                    with jax.default_matmul_precision("highest"):  # A TPU would round to bfloat16.
                        results = np.asarray(function(self._weights, batch))
                    yield from results[: len(part)]

    def _padded(self, ids: Sequence[int]) -> int:
        length = max(1 << (len(ids) - 1).bit_length(), _SHORTEST)
        return min(length, self._spec.max_length or length)

    def _batch(self, rows: list[Row], size: int, length: int, decoded: int) -> dict[str, np.ndarray]:
        widths = {"input_ids": length, "segment_ids": length, "target_positions": 1, "stops": 1}
        widths |= {"decoder_input_ids": decoded, "decoder_segment_ids": decoded}
        batch = {name: np.zeros((size, width), np.int32) for name, width in widths.items()}
        for index, row in enumerate(rows):
            for prefix, ids in (("", row.ids), ("decoder_", row.decoded)):
                batch[f"{prefix}input_ids"][index, : len(ids)] = ids
                batch[f"{prefix}segment_ids"][index, : len(ids)] = 1
            batch["target_positions"][index], batch["stops"][index] = row.start, row.stop
        return batch | {"positions": np.tile(np.arange(length, dtype=np.int32), (size, 1))}


def _mean_states(network: Network, weights: Weights, batch: Batch) -> jax.Array:
    states = network.model(weights).encode(batch, Dropout())
    counted = (batch["positions"] >= batch["target_positions"]) & (batch["positions"] < batch["stops"])
    return states.mean(axis=1, where=counted[..., None])


def _log_probabilities(network: Network, weights: Weights, batch: Batch) -> jax.Array:
    states, project = network.model(weights)(batch, Dropout())
    if network.spec.arch == "t5":
        states = jnp.take_along_axis(states, batch["target_positions"][:, :, None], axis=1)
    return jax.nn.log_softmax(project(states[:, 0]))[:, : network.spec.vocab_size]
