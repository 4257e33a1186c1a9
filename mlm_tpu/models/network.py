"""A model as a function of a flat dict of weights, which is what optimizers, checkpoints and exports work on."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
from flax import nnx

from mlm_tpu.models import prng
from mlm_tpu.models.compute import Compute
from mlm_tpu.models.encoder import Encoder
from mlm_tpu.models.encoder_decoder import EncoderDecoder
from mlm_tpu.models.heads.objectives import objective_for
from mlm_tpu.models.layers import LayerFactory
from mlm_tpu.models.objective import Model, Objective
from mlm_tpu.models.spec import ModelSpec

# By their attributes' path in the backbone or the head, such as "layers.group.0.attention.query.kernel". Checkpoints
# store these names, and weight decay and sharding follow them.
Weights = dict[str, Any]
# Their first axis has padding rows.
VOCAB_WEIGHTS = (
    "tokens.embedding",
    "output.embedding",
    "output_bias",
    "generator.output.embedding",
    "generator.output_bias",
)


class Network:
    """An architecture's backbone under an objective's head. The default is the head that `spec.head` names."""

    def __init__(self, spec: ModelSpec, compute: Compute | None = None, objective: Objective | None = None) -> None:
        self.spec = spec
        self.compute = compute or Compute()
        self._objective = objective or (objective_for(spec) if spec.task else None)
        is_plain = not (compute or objective or spec.block)
        trace: Callable[..., Any] = _trace_with_cache if is_plain else _trace
        self._graphdef, state = trace(spec, self.compute, self._objective)
        self._paths = _paths_by_name(state)
        self.shapes: dict[str, jax.ShapeDtypeStruct] = self._flatten(state)
        self.backbone_names = frozenset(name for name, path in self._paths.items() if path[0] == "backbone")

    @property
    def objective(self) -> Objective:
        assert self._objective, "a bare backbone has no objective"
        return self._objective

    def count_parameters(self) -> int:
        """As Transformers counts them, without the padding of the vocabulary or ELECTRA's generator."""
        return sum(math.prod(self.unpadded_shape(name)) for name in self.shapes if not name.startswith("generator."))

    def unpadded_shape(self, name: str) -> tuple[int, ...]:
        shape = self.shapes[name].shape
        return (self.spec.vocab_size, *shape[1:]) if name in VOCAB_WEIGHTS else shape

    def initial_weights(self, key: jax.Array) -> Weights:
        return self._flatten(nnx.state(_build(self.spec, self.compute, self._objective, key)))

    def model(self, weights: Weights) -> Model:
        by_path = {path: weights[name] for name, path in self._paths.items()}
        return nnx.merge(self._graphdef, nnx.traversals.unflatten_mapping(by_path))

    def _flatten(self, state: nnx.State) -> Weights:
        variables = dict(nnx.to_flat_state(state))
        return {name: variables[path].get_value() for name, path in self._paths.items()}


def _build(spec: ModelSpec, compute: Compute, objective: Objective | None, key: jax.Array) -> Model:
    factory = LayerFactory(spec, compute, nnx.Rngs(key))
    backbone = EncoderDecoder(factory) if spec.traits.has_decoder else Encoder(factory)
    return Model(backbone, objective.make_head(factory) if objective else None)


def _trace(spec: ModelSpec, compute: Compute, objective: Objective | None) -> tuple[nnx.GraphDef, nnx.State]:
    """The model's structure, and its weights' shapes."""
    return nnx.split(nnx.eval_shape(lambda: _build(spec, compute, objective, prng.key(0))))


# A run asks for its model's shapes several times. A block is not cached: an equal one may not be allowed to run.
_trace_with_cache = lru_cache(maxsize=32)(_trace)


def _paths_by_name(state: nnx.State) -> dict[str, tuple[Any, ...]]:
    paths: dict[str, tuple[Any, ...]] = {}
    for path, _ in nnx.to_flat_state(state):
        name = ".".join(map(str, path[1:]))  # without "backbone" or "head"
        if name in paths:
            raise ValueError(f"The backbone and the head both have a weight named {name}.")
        paths[name] = path
    return paths
