"""Looking up what config keys mean, from the marks on their fields."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import yaml

from mlm_tpu.config.marks import Limit, Mark, NoEffect, OnResume
from mlm_tpu.config.schema import KEYS, SECTIONS, Config, nest
from mlm_tpu.redaction import redact


class IneffectiveKey(NamedTuple):
    key: str
    cause: str  # the key whose value leaves it without effect
    cause_value: object

    def __str__(self) -> str:
        return (
            f"{self.key} would have no effect, because {self.cause} is {self.cause_value}.\n"
            f"Remove it, or change {self.cause}."
        )


def has_mark(key: str, mark: Mark) -> bool:
    return key in KEYS and mark in _marks(key)


def is_per_phase(key: str) -> bool:
    return has_mark(key, Mark.PER_PHASE) and not has_mark(key, Mark.WHOLE_RUN)


def on_resume(key: str) -> OnResume:
    return next(mark for mark in _marks(key) if isinstance(mark, OnResume))


def limit(key: str) -> int | None:
    return next((mark.most for mark in _marks(key) if isinstance(mark, Limit)), None)


def ineffective_keys(config: Config) -> Iterator[IneffectiveKey]:
    """The keys that have no effect, given the values of the others."""
    values = config.flat()
    for key in KEYS:
        for mark in _marks(key):
            if isinstance(mark, NoEffect) and mark.when(config):
                yield IneffectiveKey(key, mark.cause, values[mark.cause])


def stored_values(config: Config) -> dict[str, Any]:
    """What a run stores of its config: every dotted key that has an effect, defaults included."""
    ineffective = {item.key for item in ineffective_keys(config)}
    return {
        key: _without_credentials(value) if has_mark(key, Mark.HOLDS_URLS) else value
        for key, value in config.flat().items()
        if key not in ineffective and not has_mark(key, Mark.NOT_STORED)
    }


def as_yaml(config: Config) -> str:
    """The text of a file that loads as the same config."""
    return yaml.safe_dump(nest(stored_values(config)), sort_keys=False, allow_unicode=True)


def map_hooks(key: str, value: Any, function: Callable[[str, str], str]) -> Any:
    """The key's value, with `function(key, reference)` in place of each hook that it names.

    A source in `data.train` and an entry of `evaluations` have keys of the `data` section, and so may name a hook.
    """
    if key == "model.block_args":  # Its names are the user's, and no keys.
        return value
    if isinstance(value, list):
        return [map_hooks(key, item, function) for item in value]
    if isinstance(value, dict) and key == "phases":
        return {name: map_hooks(name, item, function) for name, item in value.items()}
    if isinstance(value, dict):
        section = key.partition(".")[0]
        return {name: map_hooks(f"{section}.{name}", item, function) for name, item in value.items()}
    if value and has_mark(key.replace("evaluations.", "data."), Mark.HOOK):
        return function(key, value)
    return value


def _without_credentials(value: Any) -> Any:
    if isinstance(value, list):
        return [redact(item) for item in value]
    return value and redact(value)


def _marks(key: str) -> list[Any]:
    """The key's own marks, and then its section's."""
    section, _, name = key.partition(".")
    own = SECTIONS[section].model_fields[name].metadata if name else []
    return [*own, *Config.model_fields[section].metadata]
