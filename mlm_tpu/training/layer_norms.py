"""`train.log_layer_norms`: the L2 norm of each layer's gradient and of its weights."""

from collections import defaultdict

import jax
import jax.numpy as jnp

from mlm_tpu.models.network import Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.models.stack import decoder_layout, encoder_layout, parse_layer_weight


def layer_norms(spec: ModelSpec, weights: Weights, gradients: Weights) -> dict[str, jax.Array]:
    """As `grad_norm/layers.3` and `weight_norm/layers.3`. A frozen layer has no gradient."""
    grad_norms = {f"grad_norm/{layer}": norm for layer, norm in _norms(spec, gradients).items()}
    return grad_norms | {f"weight_norm/{layer}": norm for layer, norm in _norms(spec, weights).items()}


def _norms(spec: ModelSpec, arrays: Weights) -> dict[str, jax.Array]:
    """A weight outside the stacks counts for its module, such as `tokens`."""
    squares: dict[str, list[jax.Array]] = defaultdict(list)
    for name, array in arrays.items():
        in_stack = parse_layer_weight(name)
        if not in_stack:
            module = name.rpartition(".")[0] or name
            squares[module].append(jnp.square(array).sum())
            continue
        stack, location_name, _ = in_stack
        layout = decoder_layout(spec) if stack.startswith("decoder.") else encoder_layout(spec)
        for layer, location in enumerate(layout.locations()):
            if location.name == location_name:
                own = array if location.repeat is None else array[location.repeat]
                squares[f"{stack}.{layer}"].append(jnp.square(own).sum())
    return {layer: jnp.sqrt(sum(parts)) for layer, parts in squares.items()}
