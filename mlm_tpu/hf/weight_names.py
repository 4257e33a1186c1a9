"""One table for each architecture: where each of our weights lies in Hugging Face's layout."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mlm_tpu.models import encoder
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.models.stack import Layout

# Our module: theirs. Several of ours under one of their names are parts of a fused matrix, in this order.
_BERT_BODY = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "layers.{}.attention.query": "encoder.layer.{}.attention.self.query",
    "layers.{}.attention.key": "encoder.layer.{}.attention.self.key",
    "layers.{}.attention.value": "encoder.layer.{}.attention.self.value",
    "layers.{}.attention.output": "encoder.layer.{}.attention.output.dense",
    "layers.{}.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "layers.{}.ffn.up": "encoder.layer.{}.intermediate.dense",
    "layers.{}.ffn.down": "encoder.layer.{}.output.dense",
    "layers.{}.ffn_norm": "encoder.layer.{}.output.LayerNorm",
}
_BERT = {ours: f"bert.{theirs}" for ours, theirs in _BERT_BODY.items()} | {
    "head": "cls.predictions.transform.dense",
    "head_norm": "cls.predictions.transform.LayerNorm",
    "output": "cls.predictions.decoder",
    "output_bias": "cls.predictions.bias",
}
_ROBERTA = {ours: f"roberta.{theirs}" for ours, theirs in _BERT_BODY.items()} | {
    "head": "lm_head.dense",
    "head_norm": "lm_head.layer_norm",
    "output": "lm_head.decoder",
    "output_bias": "lm_head.bias",
}
_MEGATRON_BERT = _BERT | {
    "layers.{}.attention_norm": "bert.encoder.layer.{}.attention.ln",
    "layers.{}.ffn_norm": "bert.encoder.layer.{}.ln",
    "final_norm": "bert.encoder.ln",
}
_ESM = {ours: theirs.replace("roberta.", "esm.") for ours, theirs in _ROBERTA.items()} | {
    "layers.{}.attention_norm": "esm.encoder.layer.{}.attention.LayerNorm",
    "layers.{}.ffn_norm": "esm.encoder.layer.{}.LayerNorm",
    "final_norm": "esm.encoder.emb_layer_norm_after",
}
_MODERNBERT = {
    "tokens": "model.embeddings.tok_embeddings",
    "embedding_norm": "model.embeddings.norm",
    "layers.{}.attention.query": "model.layers.{}.attn.Wqkv",
    "layers.{}.attention.key": "model.layers.{}.attn.Wqkv",
    "layers.{}.attention.value": "model.layers.{}.attn.Wqkv",
    "layers.{}.attention.output": "model.layers.{}.attn.Wo",
    "layers.{}.attention_norm": "model.layers.{}.attn_norm",
    "layers.{}.ffn.gate": "model.layers.{}.mlp.Wi",
    "layers.{}.ffn.up": "model.layers.{}.mlp.Wi",
    "layers.{}.ffn.down": "model.layers.{}.mlp.Wo",
    "layers.{}.ffn_norm": "model.layers.{}.mlp_norm",
    "final_norm": "model.final_norm",
    "head": "head.dense",
    "head_norm": "head.norm",
    "output": "decoder",
    "output_bias": "decoder.bias",
}
_ENCODERS = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "modernbert": _MODERNBERT,
    "megatron-bert": _MEGATRON_BERT,
    "esm": _ESM,
}


def _t5(spec: ModelSpec) -> dict[str, str]:
    table = {"tokens": "shared", "output": "lm_head"}
    projections = {"query": "q", "key": "k", "value": "v", "output": "o"}
    for tower, ffn in (("encoder", 1), ("decoder", 2)):
        layer = {
            **{f"attention.{ours}": f"0.SelfAttention.{theirs}" for ours, theirs in projections.items()},
            **{f"cross_attention.{ours}": f"1.EncDecAttention.{theirs}" for ours, theirs in projections.items()},
            "attention_norm": "0.layer_norm",
            "cross_attention_norm": "1.layer_norm",
            "ffn.gate": f"{ffn}.DenseReluDense.wi_0",
            "ffn.up": f"{ffn}.DenseReluDense.{'wi_1' if spec.gated else 'wi'}",
            "ffn.down": f"{ffn}.DenseReluDense.wo",
            "ffn_norm": f"{ffn}.layer_norm",
        }
        table |= {f"{tower}.layers.{{}}.{ours}": f"{tower}.block.{{}}.layer.{theirs}" for ours, theirs in layer.items()}
        table[f"{tower}.relative.bias"] = f"{tower}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table[f"{tower}.final_norm"] = f"{tower}.final_layer_norm"
    return table


_LEAVES = {"": "", ".kernel": ".weight", ".embedding": ".weight", ".scale": ".weight", ".bias": ".bias"}


class _Link(NamedTuple):
    ours: str
    layer: int | None  # the index into a stacked weight


def to_hf(network: Network, weights: Weights) -> dict[str, np.ndarray]:
    spec = network.spec
    tensors = {
        theirs: np.ascontiguousarray(np.concatenate([_view(network, weights, link) for link in links]))
        for theirs, links in _links(network).items()
    }
    if not spec.tied and spec.arch in ("bert", "roberta", "megatron-bert"):
        # An untied decoder has a bias of its own, and the head's is left unused.
        tensors[f"{_table(spec)['output']}.bias"] = tensors[_table(spec)["output_bias"]]
    if spec.arch == "esm":  # Its contact head is fitted after pretraining, so here it is all zeros.
        tensors["esm.contact_head.regression.weight"] = np.zeros((1, spec.layers * spec.heads), np.float32)
        tensors["esm.contact_head.regression.bias"] = np.zeros(1, np.float32)
        for layer in range(spec.layers):
            name = f"esm.encoder.layer.{layer}.attention.self.rotary_embeddings.inv_freq"
            tensors[name] = np.array(spec.frequencies(layer), np.float32)
    return tensors


def from_hf(network: Network, tensor: Callable[[str, tuple[int, ...]], np.ndarray]) -> Weights:
    """`tensor(name, shape)` reads one of their weights."""
    weights = {name: np.zeros(shape.shape, np.float32) for name, shape in network.shapes.items()}
    for theirs, links in _links(network).items():
        views = [_view(network, weights, link) for link in links]
        fused = tensor(theirs, (len(views) * len(views[0]), *views[0].shape[1:]))
        for view, part in zip(views, np.split(fused, len(views)), strict=True):
            view[...] = part
    return weights


def _view(network: Network, weights: Weights, link: _Link) -> np.ndarray:
    """One layer's weight as they store it: without padded rows, and with a matrix's outputs first."""
    array = np.asarray(weights[link.ours])[: network.unpadded(link.ours)[0]]
    array = array if link.layer is None else array[link.layer]
    return array.T if link.ours.endswith(".kernel") else array


def _table(spec: ModelSpec) -> Mapping[str, str]:
    return _t5(spec) if spec.arch == "t5" else _ENCODERS[spec.arch]


def _links(network: Network) -> dict[str, list[_Link]]:
    links: dict[str, list[_Link]] = {}
    for module, their_module in _table(network.spec).items():
        for number, (place, layer) in enumerate(_places(module, network.spec)):
            for leaf, their_leaf in _LEAVES.items():
                if (ours := module.format(place) + leaf) in network.shapes:
                    links.setdefault(their_module.format(number) + their_leaf, []).append(_Link(ours, layer))
    return links


def _places(module: str, spec: ModelSpec) -> Iterator[tuple[str, int | None]]:
    if "{}" not in module:
        return iter([("", None)])
    return (Layout(spec.decoder_layers) if module.startswith("decoder") else encoder.layout(spec)).places()
