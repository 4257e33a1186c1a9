"""The stages that settle the model: what `model.init_from` decides of the config, and the model's spec."""

from dataclasses import replace

from mlm_tpu.config.resolving import resolve
from mlm_tpu.config.schema import Config, ModelConfig
from mlm_tpu.errors import UserError
from mlm_tpu.hf.pretrained import open_pretrained
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.tasks.special_tokens import require_special_token
from mlm_tpu.tokenization.tokenizer import Tokenizer


def read_loaded_spec(init_from: str | None, earlier: Manifest | None) -> ModelSpec | None:
    """The spec of `model.init_from`. A resumed run has it already, and needs that model no longer."""
    if not init_from:
        return None
    if earlier and earlier.config.model.init_from == init_from:
        return earlier.spec
    return open_pretrained(init_from).spec


def resolve_config(config: Config, loaded: ModelSpec | None) -> Config:
    resolved = resolve(config, loaded.config_values() if loaded else None)
    if loaded and 0 < loaded.max_length < config.batch.max_length:
        raise UserError(
            f"batch.max_length is {config.batch.max_length}, but model.init_from has positions for "
            f"{loaded.max_length} tokens.\nSet batch.max_length to {loaded.max_length} or less."
        )
    return resolved


def new_model_spec(settings: ModelConfig, loaded: ModelSpec | None, tokenizer: Tokenizer, max_length: int) -> ModelSpec:
    """The model of a run that is yet to begin."""
    pad_id = require_special_token(tokenizer, "pad_token", needed_by="the model")
    mask_id = tokenizer.special_token_id("mask_token")
    if not loaded:
        return ModelSpec.from_config(settings, tokenizer.size, pad_id, max_length, mask_id)
    if settings.resize_vocab:
        token_dropout_id = None if loaded.token_dropout_id is None else mask_id
        return replace(loaded, vocab_size=tokenizer.size, pad_id=pad_id, token_dropout_id=token_dropout_id)

    if loaded.vocab_size < tokenizer.size:
        raise UserError(
            f"model.init_from has {loaded.vocab_size:,} embedding rows, but the tokenizer has {tokenizer.size:,} "
            "tokens.\nUse the model's own tokenizer, or set model.resize_vocab=true to add "
            f"{tokenizer.size - loaded.vocab_size:,} rows."
        )
    if loaded.pad_id != pad_id:
        raise UserError(
            f"model.init_from pads with id {loaded.pad_id}, but the tokenizer with {pad_id}.\n"
            "Use the model's own tokenizer, or set model.resize_vocab=true to match the tokens by name."
        )
    return loaded
