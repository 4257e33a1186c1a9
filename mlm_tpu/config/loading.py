"""Loading a config from its layers: what it extends, the file itself, then the overrides. A later layer wins."""

import os
from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from mlm_tpu.config.keys import has_mark, ineffective_keys, map_hooks
from mlm_tpu.config.marks import Mark
from mlm_tpu.config.parsing import Setting, Settings, parse_file, parse_override
from mlm_tpu.config.presets import PRESETS
from mlm_tpu.config.schema import SECTIONS, Config
from mlm_tpu.config.validation import validate
from mlm_tpu.config.values import Size
from mlm_tpu.config.yaml_nodes import quote_key
from mlm_tpu.errors import UserError

MAX_EXTENDED_FILES = 32


def load_config(config: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Read a YAML file or a preset, and apply overrides such as `"train.steps=200"`."""
    path = _find_config(os.fspath(config), Path())
    default_layer = {"output_dir": Setting(f"runs/{path.stem}", str(path))}
    override_layer = _override_layer([overrides] if isinstance(overrides, str) else overrides, path.parent)
    layers = [default_layer, *_file_layers(path, extended_by=()), override_layer]
    settings = _merge(layers)
    last_layer = {key: index for index, layer in enumerate(layers) for key in layer}

    def is_set_before(key: str, other: str) -> bool:
        """Whether `key` comes from an earlier layer than `other`, whose author could not know of it."""
        return last_layer.get(key, -1) < last_layer.get(other, -1)

    if _is_set(settings, "model.init_from"):
        for key in list(settings):
            if has_mark(key, Mark.FROM_LOADED_MODEL) and is_set_before(key, "model.init_from"):
                del settings[key]

    if is_set_before("batch.max_length", "batch.buckets"):
        settings |= _max_length_from_buckets(settings["batch.buckets"])

    for ineffective in ineffective_keys(validate(settings)):
        setting = settings.pop(ineffective.key, None)
        if setting is None or setting.value in (None, "auto"):
            continue
        if not is_set_before(ineffective.key, ineffective.cause):
            raise UserError(f"{setting.place}: {ineffective}")
    return validate(settings)


def _find_config(name: str, folder: Path, besides: Path | None = None) -> Path:
    path = folder / os.path.expanduser(name)
    if os.path.exists(path) and not path.is_dir() and path != besides:
        return path
    if name in PRESETS:
        return PRESETS[name]
    if os.path.isfile(path / "config.yaml"):
        raise UserError(f"{path} is a folder.\nName its config: {path / 'config.yaml'}")
    key, equals, _ = name.partition("=")
    if equals and key.partition(".")[0] in SECTIONS:
        raise UserError(
            f"The override {quote_key(key)} stands where the config belongs.\nPut a file or a preset first."
        )
    raise UserError(f"{path} is neither a config file nor a preset.\nCheck the path, or use: {', '.join(PRESETS)}.")


def _override_layer(overrides: Iterable[str], config_folder: Path) -> Settings:
    layer = _merge(map(parse_override, overrides))
    return _with_hook_paths(layer, [Path(), config_folder])


def _file_layers(path: Path, extended_by: tuple[Path, ...]) -> list[Settings]:
    """The layers of the files that this one extends, and then its own."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself, through `extends`.\nRemove `extends` from one file of the cycle.")
    if len(extended_by) > MAX_EXTENDED_FILES:
        raise UserError(f"{extended_by[0]} extends more than {MAX_EXTENDED_FILES} files in a row.\nMerge some of them.")
    layer = _with_hook_paths(parse_file(path), [path.parent, Path()])
    extends = layer.pop("extends", None)
    if extends is None or extends.value is None:
        return [layer]
    if not isinstance(extends.value, str):
        raise UserError(f"{extends.place}: extends takes one name.\nGive one preset or one file.")
    parent = _find_config(extends.value, path.parent, besides=path)
    return [*_file_layers(parent, (*extended_by, path.resolve())), layer]


def _with_hook_paths(layer: Settings, folders: list[Path]) -> Settings:
    def locate(key: str, reference: str) -> str:
        return _absolute_hook(reference, folders)

    return {key: Setting(map_hooks(key, value, locate), place) for key, (value, place) in layer.items()}


def _absolute_hook(reference: str, folders: list[Path]) -> str:
    """A hook whose file is in one of these folders gets its absolute path, so that it is found from anywhere."""
    module, colon, function = reference.rpartition(":")
    if not colon:
        return reference
    names_a_file = module.endswith(".py")
    relative_path = os.path.expanduser(module) if names_a_file else module.replace(".", "/") + ".py"
    for folder in folders:
        file = folder / relative_path
        if os.path.isfile(file):  # Unlike pathlib's, it takes any text.
            is_in_a_package = not names_a_file and (file.parent / "__init__.py").exists()
            return reference if is_in_a_package else f"{file.resolve()}:{function}"
    return reference


def _merge(layers: Iterable[Settings]) -> Settings:
    """Later layers win. Of train.steps and train.epochs, the one that is set last unsets the other."""
    merged: Settings = {}
    for layer in layers:
        if _is_set(layer, "train.steps") and _is_set(layer, "train.epochs"):
            raise UserError(f"{layer['train.epochs'].place}: train.steps and train.epochs are both set.\nKeep one.")
        merged |= layer
        for key, other in (("train.steps", "train.epochs"), ("train.epochs", "train.steps")):
            if _is_set(layer, key):
                # Null rather than absent, so that it also hides a value in an earlier layer.
                merged[other] = Setting(None, layer[key].place)
    return merged


def _is_set(settings: Settings, key: str) -> bool:
    return key in settings and settings[key].value is not None


def _max_length_from_buckets(buckets: Setting) -> Settings:
    try:
        lengths = TypeAdapter(list[Size]).validate_python(buckets.value)
    except ValidationError:  # `auto`, or a mistake that the schema explains
        return {}
    return {"batch.max_length": Setting(max(lengths), buckets.place)} if lengths else {}
