"""Filling in the keys whose defaults depend on others."""

from typing import Any

from mlm_tpu.architectures import ARCHITECTURES
from mlm_tpu.config.effects import idle_keys
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError
from mlm_tpu.models.spec import ModelSpec, head_dim

DEFAULT_EPOCHS = 3
_WARMUP_SHARE = 0.06
_ADAFACTOR_LR = 1e-2  # Its steps are relative to each weight's size, so AdamW's usual rate would barely move it.


def resolve(config: Config, loaded: ModelSpec | None) -> Config:
    """`loaded` is the model of `model.init_from`."""
    given = {key: value for key, value in config.flat(only_given=True).items() if value is not None}
    values: dict[str, Any]
    if loaded:
        values = loaded.settings()
        for key, value in values.items():
            if given.get(key, value) != value:
                raise UserError(
                    f"{key} is {given[key]}, but model.init_from has {value}, and the model comes from there.\n"
                    f"Remove {key}."
                )
    else:
        values = {"model.head_dim": head_dim(config.model)}
    arch = values.get("model.arch", config.model.arch)
    if arch == "t5" and not loaded:
        values["model.decoder_layers"] = config.model.decoder_layers or config.model.layers
    if not loaded and not config.tokenizer.source:
        values["tokenizer.kind"] = config.tokenizer.kind or ARCHITECTURES[arch].tokenizer_kind
        values["tokenizer.lowercase"] = bool(config.tokenizer.lowercase)
    if config.optimizer.name == "auto":
        values["optimizer.name"] = "adafactor" if arch == "t5" else "adamw"
    if values.get("optimizer.name", config.optimizer.name) == "adafactor" and "optimizer.lr" not in given:
        values["optimizer.lr"] = _ADAFACTOR_LR
    if config.train.steps is None and config.train.epochs is None:
        values["train.epochs"] = DEFAULT_EPOCHS

    resolved = config.replace(values)
    for idle in idle_keys(resolved):
        if idle.key in given:
            raise UserError(str(idle))
    return resolved


def with_rate_schedule(config: Config, steps: int, earlier: Config | None) -> Config:
    """The schedule keeps the length that it had when the run first started, so extending a run moves no rate."""
    decay, warmup = config.optimizer.decay_steps, config.optimizer.warmup_steps
    if decay is None:
        decay = earlier.optimizer.decay_steps if earlier else steps
    if warmup is None:
        warmup = earlier.optimizer.warmup_steps if earlier else round(_WARMUP_SHARE * (decay or 0))
    return config.replace({"optimizer.decay_steps": decay, "optimizer.warmup_steps": warmup})
