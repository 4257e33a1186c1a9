"""A config from its layers: what it extends, the file itself, then the overrides. A later layer wins."""

import difflib
import os
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mlm_tpu.config.effects import MODEL_SHAPE, idle_keys
from mlm_tpu.config.parsing import Setting, parse_file, parse_override
from mlm_tpu.config.presets import PRESETS
from mlm_tpu.config.schema import Config, nest
from mlm_tpu.config.sources import Source
from mlm_tpu.errors import UserError

Layer = dict[str, Setting]
_RIVALS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}


def load_config(config: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Read a YAML file or a preset, and apply overrides such as `"train.steps=200"`."""
    path = _find(os.fspath(config), Path())
    typed: Layer = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        _merge(typed, parse_override(override))
    typed = _with_hook_files(typed, [Path(), path.parent])
    layers = [{"output_dir": Setting(f"runs/{path.stem}", str(path))}, *_file_layers(path, ()), typed]

    settings: Layer = {}
    for layer in layers:
        _merge(settings, layer)
    depth = {key: index for index, layer in enumerate(layers) for key in layer}

    def inherited(key: str, cause: str) -> bool:
        """Whether `key` was set before `cause` was, by someone who could not know of it."""
        return depth.get(key, -1) < depth.get(cause, -1)

    if settings.get("model.init_from", Setting(None, "")).value:
        overruled = (*MODEL_SHAPE, "tokenizer.source")
        settings = {k: v for k, v in settings.items() if not (k in overruled and inherited(k, "model.init_from"))}
    if inherited("batch.max_length", "batch.buckets"):
        _take_longest_bucket(settings)
    for idle in list(idle_keys(_validate(settings))):
        setting = settings.pop(idle.key, None)
        if setting and setting.value not in (None, "auto") and not inherited(idle.key, idle.cause):
            raise UserError(f"{setting.place}: {idle}")
    return _validate(settings)


def _find(name: str, folder: Path, besides: Path | None = None) -> Path:
    path = folder / os.path.expanduser(name)
    if path.exists() and not path.is_dir() and path != besides:
        return path
    if name in PRESETS:
        return PRESETS[name]
    raise UserError(f"{path} is neither a config file nor a preset.\nCheck the path, or use: {', '.join(PRESETS)}.")


def _file_layers(path: Path, extended_by: tuple[Path, ...]) -> list[Layer]:
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself, through `extends`.\nRemove `extends` from one file of the circle.")
    layer = _with_hook_files(parse_file(path), [path.parent, Path()])
    parent = layer.pop("extends", None)
    if parent is None or parent.value is None:
        return [layer]
    if not isinstance(parent.value, str):
        raise UserError(f"{parent.place}: extends takes one name.\nGive one preset or one file.")
    return [*_file_layers(_find(parent.value, path.parent, path), (*extended_by, path.resolve())), layer]


def _with_hook_files(layer: Layer, folders: list[Path]) -> Layer:
    """A hook that lies in one of these folders gets its whole path, so that it is found from anywhere."""

    def located(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [located(key, item) for item in value]
        if isinstance(value, dict):
            return {name: located(name, item) for name, item in value.items()}
        if key.rpartition(".")[2] not in ("transform", "collate") or not value or ":" not in value:
            return value
        home, _, function = value.rpartition(":")
        name = os.path.expanduser(home) if home.endswith(".py") else home.replace(".", "/") + ".py"
        file = next((folder / name for folder in folders if (folder / name).is_file()), None)
        is_in_a_package = file and not home.endswith(".py") and (file.parent / "__init__.py").exists()
        return f"{file.resolve()}:{function}" if file and not is_in_a_package else value

    return {key: Setting(located(key, value), place) for key, (value, place) in layer.items()}


def _merge(settings: Layer, layer: Layer) -> None:
    lengths = [key for key in _RIVALS if key in layer and layer[key].value is not None]
    if len(lengths) > 1:
        raise UserError(f"{layer['train.epochs'].place}: train.steps and train.epochs are both set.\nKeep one.")
    settings |= layer
    for key in lengths:
        # Null rather than absent, so that it also hides a value in an earlier layer.
        settings[_RIVALS[key]] = Setting(None, layer[key].place)


def _take_longest_bucket(settings: Layer) -> None:
    buckets, place = settings["batch.buckets"]
    if isinstance(buckets, list) and buckets and all(str(length).isdecimal() for length in buckets):
        settings["batch.max_length"] = Setting(max(map(int, buckets)), place)


def _validate(settings: Layer) -> Config:
    if settings.get("data.train", Setting(None, "")).value is None:
        raise UserError("data.train is not set.\nName your text files, for example data.train=corpus.txt.")
    try:
        return Config.model_validate(nest({key: setting.value for key, setting in settings.items()}))
    except ValidationError as error:
        problems = error.errors()
    raise UserError(_explain(problems, settings))


def _explain(problems: list[Any], settings: Layer) -> str:
    if ours := next((problem for problem in problems if problem["type"] == "value_error"), None):
        return str(ours["ctx"]["error"])
    key = ".".join(map(str, problems[0]["loc"][:2]))
    problems = [problem for problem in problems if ".".join(map(str, problem["loc"][:2])) == key]
    (value, place), name = settings[key], key
    in_source = [
        (part, p)
        for p in problems
        for a, part in pairwise(map(str, p["loc"]))
        if a.endswith("Source") or "Source]" in a
    ]
    if in_source := [(part, p) for part, p in in_source if part.isidentifier() and part not in ("str", "Source")]:
        part, problem = max(in_source, key=lambda item: item[1]["type"] == "extra_forbidden")
        if problem["type"] == "extra_forbidden":
            nearest = difflib.get_close_matches(part, Source.model_fields, n=1, cutoff=0)[0]
            return f"{place}: unknown key {part} in a source of {key}.\nThe nearest known one is {nearest}."
        if problem["type"] == "missing":
            return f"{place}: a source of {key} has no path.\nWrite it as {{path: corpus.txt, ...}}."
        problems, value, name = [p for other, p in in_source if other == part], problem["input"], f"{part} in {key}"
    # A key with several forms gives one problem for each.
    wanted = dict.fromkeys(
        problem["msg"].removeprefix("Input should be ").split(", unable")[0].replace("valid tuple", "list")
        for problem in problems
    )
    if key.endswith(("transform", "collate")):
        wanted = dict.fromkeys(['"file.py:function"', '"module:function"'])
    shown = "empty" if value is None else "a mapping" if isinstance(value, dict) else repr(value)
    return f"{place}: {name} cannot be {shown}.\nExpected: {', or '.join(wanted)}."
