"""A model's spec to and from Hugging Face's config.json."""

from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from mlm_tpu.architectures import ARCHITECTURES, Arch
from mlm_tpu.config.schema import ModelConfig
from mlm_tpu.errors import UserError
from mlm_tpu.hf.head_configs import CLASS_SUFFIXES, HEAD_KEYS, head_keys
from mlm_tpu.hf.own_block_config import with_own_block
from mlm_tpu.models.spec import Activation, GeneratorSpec, HeadSpec, ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer

HfConfig = dict[str, Any]


class ModelType(NamedTuple):
    arch: Arch
    class_prefix: str  # as in BertForMaskedLM


MODEL_TYPES = {
    "bert": ModelType("bert", "Bert"),
    "electra": ModelType("bert", "Electra"),
    "roberta": ModelType("roberta", "Roberta"),
    "xlm-roberta": ModelType("roberta", "XLMRoberta"),
    "modernbert": ModelType("modernbert", "ModernBert"),
    "megatron-bert": ModelType("megatron-bert", "MegatronBert"),
    "esm": ModelType("esm", "Esm"),
    "t5": ModelType("t5", "T5"),
    "mt5": ModelType("t5", "MT5"),
}


class _ConfigTable(NamedTuple):
    spec_fields: dict[str, str]  # their key: our spec's field
    fixed: HfConfig  # their options that we have in one form only
    dropout: tuple[str, ...]  # their keys for model.dropout
    attention_dropout: tuple[str, ...]


_ENCODER_SIZES = {
    "num_hidden_layers": "layers",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "intermediate_size": "ffn",
}
_BERT = _ConfigTable(
    spec_fields={
        **_ENCODER_SIZES,
        "hidden_act": "activation",
        "layer_norm_eps": "norm_eps",
        "type_vocab_size": "token_types",
    },
    fixed={"position_embedding_type": "absolute", "is_decoder": False},
    dropout=("hidden_dropout_prob",),
    attention_dropout=("attention_probs_dropout_prob",),
)
_TABLES: dict[Arch, _ConfigTable] = {
    "bert": _BERT,
    "roberta": _BERT,
    "megatron-bert": _BERT,
    "esm": _BERT._replace(
        spec_fields={**_ENCODER_SIZES, "layer_norm_eps": "norm_eps"},
        fixed={"position_embedding_type": "rotary", "emb_layer_norm_before": False, "is_folding_model": False},
    ),
    "modernbert": _ConfigTable(
        spec_fields={
            **_ENCODER_SIZES,
            "hidden_activation": "activation",
            "norm_eps": "norm_eps",
            "local_attention": "local_attention",
        },
        fixed={
            "attention_bias": False,
            "mlp_bias": False,
            "norm_bias": False,
            "classifier_bias": False,
            "decoder_bias": True,
        },
        dropout=("embedding_dropout", "mlp_dropout"),
        attention_dropout=("attention_dropout",),
    ),
    "t5": _ConfigTable(
        spec_fields={
            "num_layers": "layers",
            "num_decoder_layers": "decoder_layers",
            "d_model": "width",
            "num_heads": "heads",
            "d_kv": "head_dim",
            "d_ff": "ffn",
            "dense_act_fn": "activation",
            "is_gated_act": "gated",
            "layer_norm_epsilon": "norm_eps",
            "relative_attention_num_buckets": "relative_buckets",
            "relative_attention_max_distance": "relative_max_distance",
        },
        fixed={},
        dropout=("dropout_rate",),
        attention_dropout=(),
    ),
}

_UNKEPT = {
    # They describe the files, or name code that an export lacks.
    "auto_map",
    "dtype",
    "quantization_config",
    "tokenizer_class",
    "torch_dtype",
    "transformers_version",
    # Transformers 5's spellings, which would overrule those that both versions read.
    "layer_types",
    "rope_parameters",
    "scale_decoder_outputs",
}


def to_hf_config(spec: ModelSpec, tokenizer: Tokenizer, settings: ModelConfig) -> HfConfig:
    """The content of config.json, in the spelling that both Transformers 4 and 5 read."""
    assert spec.task, "a bare backbone is never exported"
    table = _TABLES[spec.arch]
    ours = {
        "architectures": [MODEL_TYPES[spec.model_type].class_prefix + CLASS_SUFFIXES[spec.task]],
        "model_type": spec.model_type,
        "vocab_size": spec.vocab_size,
        "pad_token_id": spec.pad_id,
        # For T5, both versions also take from this whether to scale the decoder's output.
        "tie_word_embeddings": spec.tied,
        **{key: getattr(spec, field) for key, field in table.spec_fields.items()},
        **table.fixed,
        **dict.fromkeys(table.dropout, settings.dropout),
        **dict.fromkeys(table.attention_dropout, settings.attention_dropout_rate),
        **(_t5_keys(spec, tokenizer) if spec.arch == "t5" else _encoder_keys(spec, tokenizer)),
    }
    # No weight depends on these ids, so a loaded model's stay.
    theirs = {key: spec.hf_config[key] for key in ("bos_token_id", "eos_token_id") if key in spec.hf_config}
    loaded = {key: value for key, value in spec.hf_config.items() if key not in HEAD_KEYS}
    if isinstance(spec.head, HeadSpec):
        loaded.pop("task_specific_params", None)  # With them, a pipeline would put another task's prefix first.
        ours |= head_keys(spec.head) | _classifier_keys(spec, settings)
    config_json = loaded | ours | (theirs if spec.arch != "t5" else {})
    return with_own_block(config_json, spec.block) if spec.block else config_json


def kept_fields(config_json: HfConfig) -> HfConfig:
    """The fields of a config.json that can still be true of its model once that is trained and exported."""
    return {key: value for key, value in config_json.items() if key not in _UNKEPT and not key.startswith("_")}


def without_token_ids(config: HfConfig) -> HfConfig:
    """The fields that hold for another vocabulary too."""
    return {key: value for key, value in config.items() if not key.endswith(("_token_id", "vocab_list"))}


def with_defaults(config_json: HfConfig) -> HfConfig:
    """As Transformers completes it."""
    from transformers import CONFIG_MAPPING

    return CONFIG_MAPPING[config_json["model_type"]].from_dict(deepcopy(config_json)).to_dict()


def from_hf_config(config: HfConfig, *, tied: bool) -> ModelSpec:
    """`config` is as Transformers 5 completes it."""
    arch = MODEL_TYPES[config["model_type"]].arch
    table = _TABLES[arch]
    for key, supported in table.fixed.items():
        _require(config.get(key) in (supported, None), f"{key}={config.get(key)}")
    fields = {field: config[key] for key, field in table.spec_fields.items()}
    _require(fields.get("activation", "gelu") in get_args(Activation), f"the activation {fields.get('activation')}")

    pad_id = config["pad_token_id"] or 0
    if arch != "t5":
        first_position = pad_id + 1 if ARCHITECTURES[arch].positions_follow_pad_id else 0
        fields["head_dim"] = fields["width"] // fields["heads"]
        fields["max_length"] = config["max_position_embeddings"] - first_position
    if config["model_type"] == "electra":
        fields["embedding_size"] = config["embedding_size"]
    if arch == "esm":
        fields |= _esm_fields(config)
    if arch == "modernbert":
        fields |= _modernbert_fields(config)
    return ModelSpec(
        arch=arch, model_type=config["model_type"], vocab_size=config["vocab_size"], pad_id=pad_id, tied=tied, **fields
    )


def is_discriminator_config(config: HfConfig) -> bool:
    return config.get("architectures") == ["ElectraForPreTraining"]


def with_generator(discriminator: ModelSpec, generator_config: HfConfig) -> ModelSpec:
    """Under ELECTRA's pretraining head. If the generator differs in more than its widths, it is a bare backbone."""
    if generator_config["model_type"] == "electra":
        generator = from_hf_config(generator_config, tied=generator_config.get("tie_word_embeddings", True))
        sizes = GeneratorSpec(generator.width, generator.heads, generator.ffn)
        spec = replace(discriminator, head="pretraining", generator=sizes, tied=generator.tied)
        if spec.generator_model == generator:
            return spec
    return replace(discriminator, head="none")


def _t5_keys(spec: ModelSpec, tokenizer: Tokenizer) -> HfConfig:
    gated_name = f"gated-{spec.activation.replace('gelu_new', 'gelu')}"
    return {
        "feed_forward_proj": gated_name if spec.gated else spec.activation,
        "decoder_start_token_id": spec.pad_id,
        "eos_token_id": tokenizer.special_token_id("eos_token"),
        "is_encoder_decoder": True,
    }


def _encoder_keys(spec: ModelSpec, tokenizer: Tokenizer) -> HfConfig:
    cls_id = tokenizer.special_token_id("cls_token")
    sep_id = tokenizer.special_token_id("sep_token")
    keys: HfConfig = {
        "max_position_embeddings": spec.first_position + spec.max_length,
        "bos_token_id": cls_id,
        "eos_token_id": sep_id,
    }
    if spec.model_type == "electra":
        keys["embedding_size"] = spec.embedding_width
    if spec.arch == "esm":
        keys |= {
            "mask_token_id": tokenizer.special_token_id("mask_token"),
            "token_dropout": spec.token_dropout_id is not None,
            "rope_theta": spec.global_rope_theta,
        }
    if spec.arch == "modernbert":
        keys |= {
            "cls_token_id": cls_id,
            "sep_token_id": sep_id,
            "classifier_activation": spec.activation,
            "global_attn_every_n_layers": spec.global_every,
            "global_rope_theta": spec.global_rope_theta,
            "local_rope_theta": spec.local_rope_theta,
        }
    return keys


def _classifier_keys(spec: ModelSpec, settings: ModelConfig) -> HfConfig:
    keys: HfConfig = {}
    if spec.arch in ("bert", "roberta", "modernbert"):
        keys["classifier_dropout"] = settings.dropout
    if spec.arch == "modernbert":
        keys["classifier_pooling"] = spec.pooling
    return keys


def _esm_fields(config: HfConfig) -> dict[str, Any]:
    default_theta = ARCHITECTURES["esm"].rope_theta
    theta = config.get("rope_theta") or config.get("rope_parameters", {}).get("rope_theta", default_theta)
    return {
        "token_dropout_id": config["mask_token_id"] if config["token_dropout"] else None,
        "global_rope_theta": theta,
    }


def _modernbert_fields(config: HfConfig) -> dict[str, Any]:
    is_global = [layer_type == "full_attention" for layer_type in config["layer_types"]]
    second_global_layer = [*is_global, True].index(True, 1)
    global_every = config.get("global_attn_every_n_layers") or second_global_layer
    _require(is_global == [layer % global_every == 0 for layer in range(len(is_global))], "irregular layer_types")
    _require(config["classifier_activation"] == config["hidden_activation"], "two different activations")

    global_rope = config["rope_parameters"]["full_attention"]
    local_rope = config["rope_parameters"]["sliding_attention"]
    _require(global_rope["rope_type"] == local_rope["rope_type"] == "default", "scaled rotary positions")
    return {
        "gated": True,
        "pooling": config["classifier_pooling"],
        "global_every": global_every,
        "global_rope_theta": global_rope["rope_theta"],
        "local_rope_theta": local_rope["rope_theta"],
    }


def _require(is_supported: bool, feature: str) -> None:
    if not is_supported:
        raise UserError(f"The model has {feature}, which is not supported.\nUse another model.")
