"""Forward passes in float32 over texts of any length, one per row, in a bounded set of shapes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.inference.device_rows import put_rows
from mlm_tpu.inference.generation import Generator
from mlm_tpu.inference.queries import Query, QueryBatcher
from mlm_tpu.models.compute import Compute
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.objective import Batch
from mlm_tpu.models.spec import ModelSpec

_BATCHES_AHEAD = 2  # The devices run these while the host uses one batch's results and makes the next.


class Runner:
    """Each method yields a result for each query, in order. Queries that come longest first take the least padding.

    The weights are an argument, so a program is compiled once for a whole run, and they keep their sharding.
    On a pod, every host passes the same queries and gets every result.
    """

    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        compute = Compute()
        if placement.mesh.shape["fsdp"] * placement.mesh.shape["tensor"] > 1:
            compute = replace(compute, shard_activations=placement.shard_activations)
        network = Network(spec, compute)
        tokens_per_shard = 2048 if placement.platform == "cpu" else 8192
        jit = partial(jax.jit, out_shardings=placement.replicated)

        self.spec = spec
        self.batch_tokens = tokens_per_shard * placement.row_shards
        self._placement = placement
        self._batcher = QueryBatcher(spec.max_length, placement.row_shards, tokens_per_shard)
        self._token_states = jit(partial(_token_states, network), static_argnames="layer")
        self._mean_states = jit(partial(_mean_states, network), static_argnames="layer")
        self._log_probabilities = jit(partial(_log_probabilities, network))
        self._label_log_probabilities = jit(partial(_label_log_probabilities, network))
        self._head_logits = jit(partial(_head_logits, network))

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.spec, self._placement)

    def token_states(
        self, weights: Weights, queries: Iterable[Query], layer: int | None = None
    ) -> Iterator[np.ndarray]:
        """[padded length, width]: the hidden states of the last layer, or `hidden_states[layer]`."""
        return self._run(partial(self._token_states, weights, layer=layer), queries)

    def mean_states(self, weights: Weights, queries: Iterable[Query], layer: int | None = None) -> Iterator[np.ndarray]:
        """[width]: the mean of `token_states` over the positions `pooled`."""
        return self._run(partial(self._mean_states, weights, layer=layer), queries)

    def log_probabilities(self, weights: Weights, queries: Iterable[Query]) -> Iterator[np.ndarray]:
        """[vocab_size], at `masked_position` or after `decoder_ids`."""
        return self._run(partial(self._log_probabilities, weights), queries)

    def label_log_probabilities(self, weights: Weights, queries: Iterable[Query]) -> Iterator[np.ndarray]:
        """A scalar: that of the token `label`. The rest of the vocabulary stays on the devices."""
        return self._run(partial(self._label_log_probabilities, weights), queries)

    def head_logits(self, weights: Weights, queries: Iterable[Query]) -> Iterator[np.ndarray]:
        """[padded length, labels] from a tagging head, and [1, labels] from a classification or regression head."""
        return self._run(partial(self._head_logits, weights), queries)

    def _run(self, program: Callable[[Batch], jax.Array], queries: Iterable[Query]) -> Iterator[np.ndarray]:
        running: deque[tuple[jax.Array, int]] = deque()

        def oldest_results() -> np.ndarray:
            results, count = running.popleft()
            return np.asarray(results)[:count]

        for arrays, count in self._batcher.batches(queries):
            batch = put_rows(arrays, self._placement)
            with jax.default_matmul_precision("highest"):  # A TPU would round to bfloat16.
                running.append((program(batch), count))
            if len(running) > _BATCHES_AHEAD:
                yield from oldest_results()
        while running:
            yield from oldest_results()


def _token_states(network: Network, weights: Weights, batch: Batch, layer: int | None) -> jax.Array:
    """[rows, length, width]."""
    return network.model(weights).backbone.encode(batch, Dropout(), layer)


def _mean_states(network: Network, weights: Weights, batch: Batch, layer: int | None) -> jax.Array:
    """[rows, width]."""
    return _token_states(network, weights, batch, layer).mean(axis=1, where=batch["is_pooled"][..., None])


def _log_probabilities(network: Network, weights: Weights, batch: Batch) -> jax.Array:
    """[rows, vocab_size]."""
    states, projection = network.model(weights)(batch, Dropout())
    if network.spec.traits.has_decoder:
        last_position = batch["decoder_segment_ids"].sum(axis=1) - 1
        states = jnp.take_along_axis(states, last_position[:, None, None], axis=1)
    return jax.nn.log_softmax(projection(states[:, 0]))[:, : network.spec.vocab_size]


def _label_log_probabilities(network: Network, weights: Weights, batch: Batch) -> jax.Array:
    """[rows]."""
    return jnp.take_along_axis(_log_probabilities(network, weights, batch), batch["labels"], axis=1)[:, 0]


def _head_logits(network: Network, weights: Weights, batch: Batch) -> jax.Array:
    """[rows, targets, labels]. The targets of tagging are all positions, and otherwise the first alone."""
    head = network.spec.head
    assert not isinstance(head, str), "the model has a task's head"
    columns = slice(None) if head.task == "tagging" else slice(1)
    targets = {
        "target_positions": batch["positions"][:, columns],
        "target_segment_ids": batch["segment_ids"][:, columns],
    }
    return network.model(weights)({**batch, **targets}, Dropout())
