"""Converting weights between our layout and Transformers', by the tables of `weight_names.py`."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlm_tpu.errors import UserError
from mlm_tpu.hf.weight_names import GENERATOR_FOLDER, module_names
from mlm_tpu.models.network import VOCAB_WEIGHTS, Network, Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.models.stack import LayerLocation, decoder_layout, encoder_layout, parse_layer_weight

# Flax's names for a module's weights: PyTorch's. The first is for a table entry that names a weight itself.
_WEIGHT_SUFFIXES = {"": "", ".kernel": ".weight", ".embedding": ".weight", ".scale": ".weight", ".bias": ".bias"}


ReadTensor = Callable[[str, tuple[int, ...]], np.ndarray]  # from their name and the shape that we expect


class _Part(NamedTuple):
    """One layer's weight. It is one of their tensors, or a part of a fused one."""

    name: str
    repeat: int | None  # the index into a stacked weight
    is_own: bool = False  # a weight of the user's own block that Transformers has no name for


def to_hf(network: Network, weights: Weights) -> dict[str, np.ndarray]:
    tensors = {}
    for tensor_name, parts in _parts_by_tensor(network).items():
        fused = np.concatenate([_view(network, weights, part) for part in parts])
        tensors[tensor_name] = np.ascontiguousarray(fused)
    return tensors | _extra_tensors(network.spec, tensors)


def from_hf(network: Network, read_tensor: ReadTensor, leave_out: Collection[str] = ()) -> Weights:
    """All the weights but those in `leave_out`. Only the vocabulary's padding rows stay zero."""
    shapes = {name: shape.shape for name, shape in network.shapes.items() if name not in leave_out}
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for tensor_name, parts in _parts_to_read(network, leave_out).items():
        views = [_view(network, weights, part) for part in parts]
        fused = read_tensor(tensor_name, _fused_shape(views))
        for view, values in zip(views, np.split(fused, len(views)), strict=True):
            view[...] = values
    return weights


def require_importable(network: Network, read_tensor: ReadTensor, leave_out: Collection[str] = ()) -> None:
    """Refuse what `from_hf` would, with one tensor in memory at a time."""
    placeholders = {name: np.broadcast_to(0, shape.shape) for name, shape in network.shapes.items()}
    for tensor_name, parts in _parts_to_read(network, leave_out).items():
        read_tensor(tensor_name, _fused_shape([_view(network, placeholders, part) for part in parts]))


def missing_weights(network: Network, has_tensor: Callable[[str], bool]) -> set[str]:
    """Our names of the weights for which a model has no tensor."""
    return {part.name for name, parts in _parts_by_tensor(network).items() if not has_tensor(name) for part in parts}


def require_exportable(network: Network) -> None:
    """Refuse, before any training, a model that has a weight which no table names."""
    _parts_by_tensor(network)


def _extra_tensors(spec: ModelSpec, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What Transformers' classes load, and our models do not have."""
    extra = {}
    if spec.task == "masked_lm" and not spec.tied and spec.arch in ("bert", "roberta", "megatron-bert"):
        # An untied decoder has a bias of its own, and the head's is left unused.
        names = module_names(spec)
        extra[f"{names['output']}.bias"] = tensors[names["output_bias"]]
    if spec.generator_model:  # It has a copy of the embeddings that it shares.
        shared = [name for name in tensors if name.startswith("electra.embeddings.")]
        extra |= {f"{GENERATOR_FOLDER}/{name}": tensors[name] for name in shared}
    if spec.arch == "esm":  # Its contact head is fitted after pretraining, so here it is all zeros.
        extra["esm.contact_head.regression.weight"] = np.zeros((1, spec.layers * spec.heads), np.float32)
        extra["esm.contact_head.regression.bias"] = np.zeros(1, np.float32)
        for layer in range(spec.layers):
            name = f"esm.encoder.layer.{layer}.attention.self.rotary_embeddings.inv_freq"
            extra[name] = np.array(spec.rope_frequencies(layer), np.float32)
    return extra


def _fused_shape(views: list[np.ndarray]) -> tuple[int, ...]:
    rows, *other_axes = views[0].shape
    return (len(views) * rows, *other_axes)


def _view(network: Network, weights: Weights, part: _Part) -> np.ndarray:
    """A view of the weight as they store it: without padding rows, and with a matrix's outputs first."""
    array = np.asarray(weights[part.name])
    if part.name in VOCAB_WEIGHTS:
        array = array[: network.spec.vocab_size]
    if part.repeat is not None:
        array = array[part.repeat, ...]
    if part.is_own:
        return np.atleast_1d(array)
    return array.T if part.name.endswith(".kernel") else array


def _parts_to_read(network: Network, leave_out: Collection[str]) -> dict[str, list[_Part]]:
    return {name: parts for name, parts in _parts_by_tensor(network).items() if parts[0].name not in leave_out}


def _parts_by_tensor(network: Network) -> dict[str, list[_Part]]:
    """Refuses a weight that the table does not name: it would be imported as zeros, and left out of an export."""
    if network.spec.block:
        return _parts_with_own_block(network)
    parts: dict[str, list[_Part]] = {}
    for our_module, their_module in module_names(network.spec).items():
        for layer, location in enumerate(_locations(our_module, network.spec)):
            for our_suffix, their_suffix in _WEIGHT_SUFFIXES.items():
                name = our_module.format(location.name) + our_suffix
                if name in network.shapes:
                    parts.setdefault(their_module.format(layer) + their_suffix, []).append(_Part(name, location.repeat))

    named = {part.name for fused in parts.values() for part in fused}
    unnamed = sorted(network.shapes.keys() - named)
    if unnamed:
        raise UserError(
            f"Transformers' {network.spec.model_type} has no place for these weights: {', '.join(unnamed)}.\n"
            "Add them to the architecture's table in mlm_tpu/hf/weight_names.py."
        )
    return parts


def _parts_with_own_block(network: Network) -> dict[str, list[_Part]]:
    """A weight with the name and the shape of one of ours is stored like it. Any other is `block.LAYER.NAME`."""
    usual = Network(replace(network.spec, block=None))
    shared = {name for name, shape in network.shapes.items() if usual.shapes.get(name) == shape}
    parts = {
        tensor_name: fused
        for tensor_name, fused in _parts_by_tensor(usual).items()
        if all(part.name in shared for part in fused)
    }

    own_names = sorted(network.shapes.keys() - {part.name for fused in parts.values() for part in fused})
    for layer, location in enumerate(encoder_layout(network.spec).locations()):
        for name in own_names:
            weight = parse_layer_weight(name)
            if weight and weight.location == location.name:
                parts[f"block.{layer}.{weight.name_in_block}"] = [_Part(name, location.repeat, is_own=True)]
    return parts


def _locations(module: str, spec: ModelSpec) -> list[LayerLocation]:
    if "{}" not in module:
        return [LayerLocation("", None)]
    layout = decoder_layout(spec) if module.startswith("decoder.") else encoder_layout(spec)
    return list(layout.locations())
