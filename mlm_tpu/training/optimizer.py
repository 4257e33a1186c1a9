"""Optax's optimizers, applied to one layer's weight at a time.

LAMB, Adafactor and Muon take norms of whole weights. Over a stacked array those would mix the layers.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax

from mlm_tpu.config.schema import OptimizerConfig
from mlm_tpu.models.network import Weights
from mlm_tpu.models.stack import is_stacked
from mlm_tpu.training.lr_schedules import learning_rate

Moments = dict[str, Any]  # by the name of their weight
_ADAM_RMS = 0.2  # Muon's updates are scaled to the usual size of Adam's, so that one rate serves both.


class Optimizer:
    def __init__(self, settings: OptimizerConfig) -> None:
        self.settings, self.rate = settings, learning_rate(settings)

    def init(self, weights: Weights) -> Moments:
        return {name: _per_layer(name, self._rule(name, weight).init)(weight) for name, weight in weights.items()}

    def update(
        self, weights: Weights, moments: Moments, gradients: Weights, rate: jax.typing.ArrayLike
    ) -> tuple[Weights, Moments]:
        if self.settings.clip_norm:
            gradients, _ = optax.clip_by_global_norm(self.settings.clip_norm).update(gradients, optax.EmptyState())
        new_weights, new_moments = {}, {}
        for name, weight in weights.items():
            rule = _per_layer(name, self._rule(name, weight).update)
            direction, new_moments[name] = rule(gradients[name], moments[name], weight)
            new_weights[name] = weight - rate * direction
        return new_weights, new_moments

    def _rule(self, name: str, weight: jax.Array) -> optax.GradientTransformation:
        """From a gradient to a direction, which the rate then scales."""
        settings = self.settings
        # Flax's own names for what a weight is, so no module's name can bring a norm or a bias into the decay.
        kind = name.rpartition(".")[2]
        decays = kind in ("kernel", "embedding")
        decay = optax.add_decayed_weights(settings.weight_decay) if decays else optax.identity()
        adam = optax.scale_by_adam(settings.b1, settings.b2, settings.eps)
        if settings.name == "adafactor":
            return optax.chain(
                optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0), optax.scale_by_param_block_rms(), decay
            )
        if settings.name == "lamb" and decays:
            return optax.chain(adam, decay, optax.scale_by_trust_ratio())
        if settings.name == "muon" and kind == "kernel":
            orthogonal = optax.contrib.scale_by_muon(weight_dimension_numbers=optax.contrib.MuonDimensionNumbers())
            return optax.chain(orthogonal, optax.scale(_ADAM_RMS * max(weight.shape[-2:]) ** 0.5), decay)
        return optax.chain(adam, decay)


def _per_layer(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.vmap(function) if is_stacked(name) else function
