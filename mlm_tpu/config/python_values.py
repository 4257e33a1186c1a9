"""A config or overrides that are given as a dict. They become YAML nodes, so a file's rules and limits hold."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

import yaml

from mlm_tpu.config.definitions import describe_definition
from mlm_tpu.config.parsing import Settings, mapping_settings
from mlm_tpu.config.yaml_nodes import MAX_DEPTH, MAX_VALUES, YamlRefusal, compose, quote_key
from mlm_tpu.errors import UserError

_RECORDS_REMEDY = "Give train() records that are in memory as its argument data={'train': ...}."


def parse_dict(values: Mapping[str, Any], place: str, also_known: str | None = None) -> Settings:
    """Its keys may be nested, dotted or both. `place` is what errors call it."""
    try:
        plain = _as_plain(values, key="", depth=0)
        root = compose(yaml.safe_dump(plain, sort_keys=False))
        assert isinstance(root, yaml.MappingNode)
        return mapping_settings(root, lambda line: place, also_known)
    except YamlRefusal as refusal:
        raise UserError(f"{place}: {refusal}") from None


def _as_plain(value: Any, key: str, depth: int) -> Any:
    """With only the types of YAML. A path, a NumPy number and a function are what people pass besides."""
    if depth > MAX_DEPTH:
        raise _refusal(key, f"is nested more than {MAX_DEPTH} deep.\nNo key takes such a value.")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | int | float | os.PathLike):
        return _as_scalar(value)
    if isinstance(value, Mapping):
        prefix = f"{key}." if key else ""
        return {str(name): _as_plain(item, f"{prefix}{name}", depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        if len(value) > MAX_VALUES:
            raise _refusal(key, f"has {len(value):,} items, and the limit is {MAX_VALUES:,}.\n{_RECORDS_REMEDY}")
        return [_as_plain(item, key, depth + 1) for item in value]
    if inspect.isclass(value) or inspect.isfunction(value):
        return _reference(value, key)
    if hasattr(value, "tolist") and not hasattr(value, "iloc"):
        return _as_plain(value.tolist(), key, depth + 1)
    remedy = _RECORDS_REMEDY if key.startswith("data.") else "Give a number, a string, a list or a dict."
    raise _refusal(key, f"cannot be a {type(value).__name__}.\n{remedy}")


def _as_scalar(value: str | float | os.PathLike[str]) -> str | float:
    """YAML writes no subclass of these, such as NumPy's float64."""
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    return "".join(os.fspath(value))


def _reference(definition: Any, key: str) -> str:
    """A run stores its config as text, so a function or a class must be found again by its name."""
    found: Any = getattr(sys.modules.get(definition.__module__), definition.__name__, None)
    if found is not definition:
        raise _refusal(
            key,
            f"is {definition.__qualname__}, which cannot be found again by its name.\n"
            "Define it with def or class, at the top level of a file or a notebook.",
        )
    if _differs_from_its_file(definition):
        raise _refusal(
            key,
            f"is {definition.__name__}, which differs from what its file defines, and a run takes the file's.\n"
            "If you have edited the file, import it again. Give a block its settings in model.block_args.",
        )
    return f"{definition.__module__}:{definition.__name__}"


def _differs_from_its_file(definition: Any) -> bool:
    """As it does once a sweep has set one of its attributes. The file runs again, into a module of its own."""
    name = definition.__module__
    spec = sys.modules[name].__spec__
    if name == "__main__" or not spec or not spec.loader or not spec.has_location:
        return False
    if str(spec.origin).startswith((sys.prefix, sys.base_prefix)):  # A library is imported, and never run again.
        return False
    fresh = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fresh)
    return describe_definition(definition, name) != describe_definition(getattr(fresh, definition.__name__, None), name)


def _refusal(key: str, message: str) -> YamlRefusal:
    return YamlRefusal(f"{quote_key(key)} {message}", line=1)
