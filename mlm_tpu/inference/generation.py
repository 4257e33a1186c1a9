"""Generation with an encoder-decoder, for inputs of any length, in a bounded set of shapes."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mlm_tpu.console import ProgressBar
from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.inference.beam_search import beam_search
from mlm_tpu.inference.device_rows import put_rows
from mlm_tpu.inference.queries import Query, make_arrays, next_power_of_two
from mlm_tpu.models.cached_decoder import CachedDecoder
from mlm_tpu.models.compute import Compute
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.objective import Batch
from mlm_tpu.models.spec import ModelSpec

_LENGTH_MULTIPLE = 64
_MAX_ROWS_PER_DEVICE = 64
_BYTES_PER_DEVICE = 2**30  # for a batch's caches and activations, unless one row alone needs more


class Generator:
    """Greedy decoding and beam search, with the tokens that Transformers' `generate` gives by default.

    A call compiles at most one program for each padded length (64, 128, 192, 256, 384, 512, 768, ...). A later call
    with the same settings and about as many inputs reuses them, whatever its weights.
    On a pod every host passes the same inputs, and gets all the results.
    """

    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        self._spec = spec
        self._placement = placement
        # On a CPU, scan would copy each layer's weights and cache for every token.
        compute = Compute(shard_activations=placement.shard_activations, scan=placement.platform != "cpu")
        self._search = jax.jit(
            partial(_search, Network(spec, compute), placement.mesh),
            static_argnames=("eos_id", "max_new_tokens", "beams"),
            out_shardings=placement.replicated,
        )

    def generate(
        self,
        weights: Weights,
        inputs: Sequence[Sequence[int]],
        *,
        eos_id: int,
        max_new_tokens: int,
        num_beams: int,
        bar: ProgressBar | None = None,
    ) -> list[list[int]]:
        """The new tokens of each input, with the final EOS if there is one. `bar` advances by one for each input."""
        outputs: list[list[int]] = [[] for _ in inputs]
        for indices, shape in self._plan_batches(inputs, max_new_tokens, num_beams):
            batch = self._make_batch([inputs[index] for index in indices], shape)
            with jax.default_matmul_precision("highest"):  # A TPU would round to bfloat16.
                results = self._search(weights, batch, eos_id=eos_id, max_new_tokens=max_new_tokens, beams=num_beams)
            tokens, lengths = jax.device_get(results)
            for row, index in enumerate(indices):
                outputs[index] = tokens[row, : lengths[row]].tolist()
            if bar:
                bar.done += len(indices)
        return outputs

    def _plan_batches(
        self, inputs: Sequence[Sequence[int]], max_new_tokens: int, beams: int
    ) -> Iterator[tuple[list[int], tuple[int, int]]]:
        """Each batch's inputs by their indices, and its rows and length. Only the last has padding rows."""
        longest_first = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
        inputs_per_device = -(-len(inputs) // self._placement.row_shards)
        most_rows = min(next_power_of_two(inputs_per_device), _MAX_ROWS_PER_DEVICE)
        start = 0
        while start < len(inputs):
            length = _padded_length(len(inputs[longest_first[start]]))
            fitting_rows = _BYTES_PER_DEVICE // _bytes_per_row(self._spec, length, max_new_tokens, beams)
            rows = max(min(fitting_rows, most_rows), 1) * self._placement.row_shards
            yield longest_first[start : start + rows], (rows, length)
            start += rows

    def _make_batch(self, inputs: list[Sequence[int]], shape: tuple[int, int]) -> Batch:
        arrays = make_arrays([Query(ids) for ids in inputs], *shape)
        return put_rows({name: arrays[name] for name in ("input_ids", "segment_ids")}, self._placement)


def _search(
    network: Network, mesh: Mesh, weights: Weights, batch: Batch, *, eos_id: int, max_new_tokens: int, beams: int
) -> tuple[jax.Array, jax.Array]:
    # To look up in a table that FSDP divides, XLA would make the embeddings of all rows on every device.
    table = jax.lax.with_sharding_constraint(weights["tokens.embedding"], NamedSharding(mesh, PartitionSpec("tensor")))
    decoder = CachedDecoder(network.model(weights | {"tokens.embedding": table}), batch)
    is_padding = batch["segment_ids"][:, 0] == 0
    start_id = network.spec.pad_id
    return beam_search(
        decoder, is_padding, start_id=start_id, eos_id=eos_id, max_new_tokens=max_new_tokens, beams=beams
    )


def _padded_length(length: int) -> int:
    """A power of two, or halfway between two."""
    multiple = max(next_power_of_two(length) // 4, _LENGTH_MULTIPLE)
    return max(-(-length // multiple), 1) * multiple


def _bytes_per_row(spec: ModelSpec, length: int, max_new_tokens: int, beams: int) -> int:
    """An estimate from above, in float32. The largest activations are counted three times, for their temporaries."""
    cached_keys = beams * max_new_tokens
    caches = 2 * spec.decoder_layers * spec.heads * spec.head_dim * (length + cached_keys)
    encoder_layer = length * (spec.heads * length + spec.ffn + spec.width)
    decoder_step = beams * (spec.heads * (length + cached_keys) + spec.vocab_rows)
    return 4 * (caches + 3 * (encoder_layer + decoder_step))
