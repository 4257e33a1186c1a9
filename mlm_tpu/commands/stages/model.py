"""The stages that settle the model: what `model.init_from` decides of the config, and the model's spec."""

from dataclasses import replace

import numpy as np

from mlm_tpu.commands.stages.context import require_positions
from mlm_tpu.commands.stages.model_source import open_model_tokenizer
from mlm_tpu.config.resolving import resolve
from mlm_tpu.config.schema import Config, ModelConfig
from mlm_tpu.errors import UserError
from mlm_tpu.hf.configs import without_token_ids
from mlm_tpu.hf.own_vocabulary import require_own_vocabulary
from mlm_tpu.hf.weight_names import GENERATOR_FOLDER
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.readers.model_code import ModelCode
from mlm_tpu.tasks.special_tokens import require_special_token
from mlm_tpu.tokenization.tokenizer import Tokenizer


def resolve_config(config: Config, init_from: ModelSpec | None) -> Config:
    has_default_length = "max_length" not in config.batch.model_fields_set
    if init_from and init_from.max_length and has_default_length and config.objective.is_fine_tuning:
        config = config.replace({"batch.max_length": min(config.batch.max_length, init_from.max_length)})
    if init_from and init_from.generator_model and config.objective.name == "auto":
        config = config.replace({"objective.name": "replaced_token_detection"})
    resolved = resolve(config, init_from.config_values() if init_from else None)
    if init_from and not resolved.objective.is_fine_tuning:
        _require_generator_for_its_task(resolved, init_from)
    if init_from:
        require_positions(resolved, init_from)
    return resolved


def new_model_spec(
    settings: ModelConfig, init_from: ModelSpec | None, tokenizer: Tokenizer, max_length: int
) -> ModelSpec:
    """The model of a run that is yet to begin, under its pretraining head."""
    spec = _spec_for_tokenizer(settings, init_from, tokenizer, max_length)
    if not spec.generator:
        return spec
    is_special = np.ones(spec.vocab_size, bool)  # A loaded model may have rows beyond the tokenizer's.
    is_special[: tokenizer.size] = ~tokenizer.is_text_token
    return replace(spec, generator=replace(spec.generator, special_ids=tuple(np.flatnonzero(is_special).tolist())))


def configured_block(config: Config) -> ModelCode | None:
    settings = config.model
    return ModelCode.from_config("model.block", settings.block, settings.block_args) if settings.block else None


def with_block(spec: ModelSpec, config: Config) -> ModelSpec:
    """With the block that the config names. Without one, a model keeps the block that it has."""
    return replace(spec, block=configured_block(config) or spec.block)


def missing_generator_error(subject: str) -> UserError:
    return UserError(
        f"{subject} has no generator that fits it, and pretraining ELECTRA needs one.\n"
        f"Use a run of replaced_token_detection, or its export with the folder {GENERATOR_FOLDER}/. "
        "To fine-tune this model, set objective.name to such a task."
    )


def _require_generator_for_its_task(config: Config, init_from: ModelSpec) -> None:
    task = config.objective.name
    source = config.model.init_from
    if task == "replaced_token_detection" and not init_from.generator_model:
        raise missing_generator_error(f"model.init_from: {source}")
    if task != "replaced_token_detection" and init_from.generator_model:
        raise UserError(
            f"model.init_from: {source} is ELECTRA's discriminator, which has no head for {task}.\n"
            f"Remove objective.name, or start from the generator, which an export has in {GENERATOR_FOLDER}/."
        )


def _spec_for_tokenizer(
    settings: ModelConfig, init_from: ModelSpec | None, tokenizer: Tokenizer, max_length: int
) -> ModelSpec:
    pad_id = require_special_token(tokenizer, "pad_token", needed_by="the model")
    mask_id = tokenizer.special_token_id("mask_token")
    if not init_from:
        return ModelSpec.from_config(settings, tokenizer.size, pad_id, max_length, mask_id)
    if settings.resize_vocab:
        token_dropout_id = None if init_from.token_dropout_id is None else mask_id
        return replace(
            init_from,
            head="pretraining",
            vocab_size=tokenizer.size,
            pad_id=pad_id,
            token_dropout_id=token_dropout_id,
            hf_config=without_token_ids(init_from.hf_config),
        )

    if init_from.vocab_size < tokenizer.size:
        raise UserError(
            f"model.init_from has {init_from.vocab_size:,} embedding rows, but the tokenizer has {tokenizer.size:,} "
            "tokens.\nUse the model's own tokenizer, or set model.resize_vocab=true to add "
            f"{tokenizer.size - init_from.vocab_size:,} rows."
        )
    if init_from.pad_id != pad_id:
        raise UserError(
            f"model.init_from pads with id {init_from.pad_id}, but the tokenizer with {pad_id}.\n"
            "Use the model's own tokenizer, or set model.resize_vocab=true to match the tokens by name."
        )
    assert settings.init_from
    require_own_vocabulary(settings.init_from, init_from, tokenizer, open_model_tokenizer)
    return replace(init_from, head="pretraining")
