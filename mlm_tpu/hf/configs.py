"""A model's spec to and from Hugging Face's config.json."""

from typing import Any

from mlm_tpu.config.schema import Arch, ModelConfig
from mlm_tpu.errors import UserError
from mlm_tpu.models.layers import ACTIVATIONS
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer

# Their model type: our architecture, and their class.
MODEL_TYPES: dict[str, tuple[Arch, str]] = {
    "bert": ("bert", "BertForMaskedLM"),
    "roberta": ("roberta", "RobertaForMaskedLM"),
    "xlm-roberta": ("roberta", "XLMRobertaForMaskedLM"),
    "modernbert": ("modernbert", "ModernBertForMaskedLM"),
    "megatron-bert": ("megatron-bert", "MegatronBertForMaskedLM"),
    "esm": ("esm", "EsmForMaskedLM"),
    "t5": ("t5", "T5ForConditionalGeneration"),
    "mt5": ("t5", "MT5ForConditionalGeneration"),
}

# Our field: their key.
_ENCODER = {"layers": "num_hidden_layers", "width": "hidden_size", "heads": "num_attention_heads"}
_ENCODER |= {"ffn": "intermediate_size"}
_BERT = _ENCODER | {"activation": "hidden_act", "norm_eps": "layer_norm_eps", "token_types": "type_vocab_size"}
_FIELDS: dict[Arch, dict[str, str]] = {
    "bert": _BERT,
    "roberta": _BERT,
    "megatron-bert": _BERT,
    "esm": _ENCODER | {"norm_eps": "layer_norm_eps"},
    "modernbert": _ENCODER
    | {"activation": "hidden_activation", "norm_eps": "norm_eps", "local_attention": "local_attention"},
    "t5": {
        "layers": "num_layers",
        "decoder_layers": "num_decoder_layers",
        "width": "d_model",
        "heads": "num_heads",
        "head_dim": "d_kv",
        "ffn": "d_ff",
        "activation": "dense_act_fn",
        "gated": "is_gated_act",
        "norm_eps": "layer_norm_epsilon",
        "relative_buckets": "relative_attention_num_buckets",
        "relative_max_distance": "relative_attention_max_distance",
    },
}
# Their options that we have in one form only.
_CLASSIC = {"position_embedding_type": "absolute", "is_decoder": False}
_FIXED: dict[Arch, dict[str, Any]] = {
    "bert": _CLASSIC,
    "roberta": _CLASSIC,
    "megatron-bert": _CLASSIC,
    "esm": {"position_embedding_type": "rotary", "emb_layer_norm_before": False, "is_folding_model": False},
    "modernbert": dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False)
    | {"decoder_bias": True},
    "t5": {},
}
_CLASSIC_DROPOUT = {"hidden_dropout_prob": "dropout", "attention_probs_dropout_prob": "attention_rate"}
_DROPOUT: dict[Arch, dict[str, str]] = {
    "bert": _CLASSIC_DROPOUT,
    "roberta": _CLASSIC_DROPOUT,
    "megatron-bert": _CLASSIC_DROPOUT,
    "esm": _CLASSIC_DROPOUT,
    "modernbert": {"attention_dropout": "attention_rate", "embedding_dropout": "dropout", "mlp_dropout": "dropout"},
    "t5": {"dropout_rate": "dropout"},
}


def to_hf_config(spec: ModelSpec, tokenizer: Tokenizer, settings: ModelConfig) -> dict[str, Any]:
    """In the spelling that both Transformers 4 and 5 read."""
    config: dict[str, Any] = {
        "architectures": [MODEL_TYPES[spec.model_type][1]],
        "model_type": spec.model_type,
        "vocab_size": spec.vocab_size,
        "pad_token_id": spec.pad_id,
        # For T5, both versions also take from this whether to scale the decoder's output.
        "tie_word_embeddings": spec.tied,
        **{theirs: getattr(spec, ours) for ours, theirs in _FIELDS[spec.arch].items()},
        **_FIXED[spec.arch],
        **{theirs: getattr(settings, ours) for theirs, ours in _DROPOUT[spec.arch].items()},
    }
    if spec.arch == "t5":
        projection = f"gated-{spec.activation.replace('gelu_new', 'gelu')}" if spec.gated else spec.activation
        config |= {"feed_forward_proj": projection, "decoder_start_token_id": spec.pad_id}
        return config | {"eos_token_id": tokenizer.special_token_id("eos_token"), "is_encoder_decoder": True}
    first, last = tokenizer.special_token_id("cls_token"), tokenizer.special_token_id("sep_token")
    config |= {"max_position_embeddings": spec.first_position + spec.max_length}
    config |= {"bos_token_id": first, "eos_token_id": last}
    if spec.arch == "esm":
        config |= {
            "mask_token_id": tokenizer.special_token_id("mask_token"),
            "token_dropout": spec.dropped_id is not None,
        }
        config |= {"rope_theta": spec.global_rope_theta}
    if spec.arch == "modernbert":
        config |= {"cls_token_id": first, "sep_token_id": last, "classifier_activation": spec.activation}
        config |= {"global_attn_every_n_layers": spec.global_every}
        config |= {"global_rope_theta": spec.global_rope_theta, "local_rope_theta": spec.local_rope_theta}
    return config


def from_hf_config(config: dict[str, Any], *, tied: bool) -> ModelSpec:
    """`config` is as Transformers 5 completes it."""
    arch = MODEL_TYPES[config["model_type"]][0]
    fields = {ours: config[theirs] for ours, theirs in _FIELDS[arch].items()}
    for key, supported in _FIXED[arch].items():
        _require(config.get(key) in (supported, None), f"{key}={config.get(key)}")
    _require(fields.get("activation", "gelu") in ACTIVATIONS, f"the activation {fields.get('activation')}")
    pad_id = config["pad_token_id"] or 0
    if arch != "t5":
        fields["head_dim"] = fields["width"] // fields["heads"]
        fields["max_length"] = config["max_position_embeddings"] - (pad_id + 1 if arch in ("roberta", "esm") else 0)
    if arch == "esm":
        fields["dropped_id"] = config["mask_token_id"] if config["token_dropout"] else None
        fields["global_rope_theta"] = config.get("rope_theta") or config.get("rope_parameters", {}).get(
            "rope_theta", 1e4
        )
    if arch == "modernbert":
        is_global = [kind == "full_attention" for kind in config["layer_types"]]
        every = config.get("global_attn_every_n_layers") or [*is_global, True].index(True, 1)
        _require(is_global == [number % every == 0 for number in range(len(is_global))], "irregular layer_types")
        _require(config["classifier_activation"] == fields["activation"], "two different activations")
        fields |= {"gated": True, "global_every": every}
        for ours, theirs in (("global_rope_theta", "full_attention"), ("local_rope_theta", "sliding_attention")):
            _require(config["rope_parameters"][theirs]["rope_type"] == "default", "scaled rotary positions")
            fields[ours] = config["rope_parameters"][theirs]["rope_theta"]
    return ModelSpec(arch, config["model_type"], config["vocab_size"], pad_id, tied=tied, **fields)


def _require(supported: bool, feature: str) -> None:
    if not supported:
        raise UserError(f"The model has {feature}, which is not supported.\nUse another model.")
