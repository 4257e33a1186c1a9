"""Which keys have no effect, given the others."""

from collections.abc import Iterator
from typing import NamedTuple

import yaml

from mlm_tpu.config.schema import Config, nest

# With model.init_from these come from the loaded model, and may be given only to repeat what it says.
MODEL_SHAPE = tuple(
    f"model.{key}"
    for key in (
        *("arch", "layers", "decoder_layers", "width", "heads", "head_dim", "ffn"),
        *("feed_forward_proj", "tie_word_embeddings", "local_attention", "global_attn_every_n_layers"),
    )
)


class Idle(NamedTuple):
    key: str
    cause: str  # the key whose value leaves it idle
    reason: str

    def __str__(self) -> str:
        return f"{self.key} would have no effect, because {self.reason}.\nRemove it, or change {self.cause}."


def idle_keys(config: Config) -> Iterator[Idle]:
    values = config.flat()

    def because_of(cause: str, section: str, *keys: str) -> Iterator[Idle]:
        return (Idle(f"{section}.{key}", cause, f"{cause} is {values[cause]}") for key in keys)

    for cause in ("tokenizer.source", "model.init_from"):
        if values[cause]:
            yield from because_of(cause, "tokenizer", "kind", "vocab_size")
            if not str(config.tokenizer.source).endswith(".txt"):  # A vocab.txt does not say whether it is cased.
                yield from because_of(cause, "tokenizer", "lowercase")
    if not config.tokenizer.source and not config.model.init_from:
        yield from because_of("tokenizer.source", "tokenizer", "add_missing")
    if not config.model.init_from:
        yield from because_of("model.init_from", "model", "resize_vocab")
    if config.launch.image:
        yield from because_of("launch.image", "launch", "packages")
    if config.data.validation:
        yield from because_of("data.validation", "data", "holdout", "holdout_by")
    if config.batch.packing == "concat":
        yield from because_of("batch.packing", "data", "overlong")
        if config.batch.buckets not in ("auto", (config.batch.max_length,)):
            yield from because_of("batch.packing", "batch", "buckets")
    if config.optimizer.schedule != "polynomial":
        yield from because_of("optimizer.schedule", "optimizer", "power")
    if config.optimizer.schedule in ("constant", "rsqrt"):
        yield from because_of("optimizer.schedule", "optimizer", "end_lr")
    if config.optimizer.name == "adafactor":
        yield from because_of("optimizer.name", "optimizer", "b1", "b2", "eps")

    if config.model.init_from and "arch" not in config.model.model_fields_set:
        return  # The rest is checked again once the model has been read.
    if config.model.arch == "t5":
        yield from because_of("model.arch", "objective", "mask_replace_prob", "random_replace_prob", "whole_word")
    else:
        yield from because_of("model.arch", "objective", "mean_noise_span_length")
        yield from because_of("model.arch", "model", "decoder_layers", "feed_forward_proj")
        yield from because_of("model.arch", "tokenizer", "extra_ids")
    if config.model.arch != "modernbert":
        yield from because_of("model.arch", "model", "local_attention", "global_attn_every_n_layers")


def effective_values(config: Config) -> dict[str, object]:
    """Every dotted key that has an effect, defaults included. `cluster` is one start's, and `env` may hold secrets."""
    left_out = {item.key for item in idle_keys(config)} | {"launch.env"}
    return {
        key: value for key, value in config.flat().items() if key not in left_out and not key.startswith("cluster.")
    }


def as_yaml(config: Config) -> str:
    """A file that loads as the same config."""
    return yaml.safe_dump(nest(effective_values(config)), sort_keys=False, allow_unicode=True)
