"""A model as functions of a flat dict of weights, which is what optimizers, checkpoints and exports work on."""

import math
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from mlm_tpu.models import prng
from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.encoder import Encoder
from mlm_tpu.models.encoder_decoder import T5
from mlm_tpu.models.layers import Compute, Parts
from mlm_tpu.models.spec import ModelSpec

# By name, such as "layers.group.0.attention.query.kernel". Checkpoints store these names.
Weights = dict[str, Any]
BY_VOCABULARY = ("tokens.embedding", "output.embedding", "output_bias")


class Network:
    def __init__(self, spec: ModelSpec, compute: Compute | None = None) -> None:
        self.spec, self.compute = spec, compute or Compute()
        self._structure, state = nnx.split(nnx.eval_shape(lambda: self._build(prng.key(0))))
        self._paths = {".".join(map(str, path)): path for path, _ in nnx.to_flat_state(state)}
        self.shapes: dict[str, jax.ShapeDtypeStruct] = self._flatten(state)

    @property
    def parameters(self) -> int:
        """As Transformers counts them, without the padding of the vocabulary."""
        return sum(math.prod(self.unpadded(name)) for name in self.shapes)

    def unpadded(self, name: str) -> tuple[int, ...]:
        shape = self.shapes[name].shape
        return (self.spec.vocab_size, *shape[1:]) if name in BY_VOCABULARY else shape

    def initial_weights(self, key: jax.Array) -> Weights:
        return self._flatten(nnx.state(self._build(key)))

    def model(self, weights: Weights) -> Encoder | T5:
        nested = nnx.traversals.unflatten_mapping({path: weights[name] for name, path in self._paths.items()})
        return nnx.merge(self._structure, nested)

    def logits(self, weights: Weights, batch: Mapping[str, jax.Array]) -> jax.Array:
        """[rows, targets, vocab_rows], without dropout."""
        states, project = self.model(weights)(batch, Dropout())
        return project(states)

    def _build(self, key: jax.Array) -> Encoder | T5:
        parts = Parts(self.spec, self.compute, nnx.Rngs(key))
        return T5(parts) if self.spec.arch == "t5" else Encoder(parts)

    def _flatten(self, state: nnx.State) -> Weights:
        values = dict(nnx.to_flat_state(state))
        return {name: values[path].get_value() for name, path in self._paths.items()}
