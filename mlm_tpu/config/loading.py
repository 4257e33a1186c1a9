"""Loading a config from its layers: what it extends, the file itself, then the overrides. A later layer wins."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mlm_tpu.config.keys import map_hooks
from mlm_tpu.config.layers import merge
from mlm_tpu.config.parsing import Setting, Settings, key_within_phase, parse_file, parse_override
from mlm_tpu.config.phases import config_with_phases, separate_phases
from mlm_tpu.config.presets import PRESETS
from mlm_tpu.config.python_values import parse_dict
from mlm_tpu.config.schema import SECTIONS, Config
from mlm_tpu.config.yaml_nodes import quote_key
from mlm_tpu.errors import UserError

MAX_EXTENDED_FILES = 32

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
Overrides = Iterable[str] | Mapping[str, Any]


def load_config(config: ConfigSource, overrides: Overrides = ()) -> Config:
    """Read a YAML file, a preset, a dict or a loaded config, and apply overrides.

    Those are a dict such as `{"train.steps": 200}`, or strings such as `"train.steps=200"`.
    """
    if isinstance(config, Config):
        config = config.flat(only_given=True)
    if isinstance(config, Mapping):
        own_layer = parse_dict(config, "In the config", also_known="extends")
        name = Path(str(config.get("extends") or "default")).stem
        folder = Path()
        own_layers = _with_extended_layers(own_layer, folder, path=None, extended_by=())
    elif isinstance(config, str | os.PathLike):
        path = _find_config(os.fspath(config), Path())
        name = path.stem
        folder = path.parent
        own_layers = _file_layers(path, extended_by=())
    else:
        raise UserError(f"The config is a {type(config).__name__}.\nGive a path, a preset's name or a dict.")

    default_layer = {"output_dir": Setting(f"runs/{name}", "the default")}
    layers, phases = separate_phases([default_layer, *own_layers, _override_layer(overrides, folder)])
    return config_with_phases(layers, phases)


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


def _override_layer(overrides: Overrides, config_folder: Path) -> Settings:
    if isinstance(overrides, Mapping):
        layer = merge([parse_dict(overrides, "In the overrides")])
    else:
        layer = merge(map(parse_override, [overrides] if isinstance(overrides, str) else overrides))
    return _with_hook_paths(layer, [Path(), config_folder])


def _file_layers(path: Path, extended_by: tuple[Path, ...]) -> list[Settings]:
    """The layers of the files that this one extends, and then its own."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself, through `extends`.\nRemove `extends` from one file of the cycle.")
    if len(extended_by) > MAX_EXTENDED_FILES:
        raise UserError(f"{extended_by[0]} extends more than {MAX_EXTENDED_FILES} files in a row.\nMerge some of them.")
    return _with_extended_layers(parse_file(path), path.parent, path, (*extended_by, path.resolve()))


def _with_extended_layers(
    own_layer: Settings, folder: Path, path: Path | None, extended_by: tuple[Path, ...]
) -> list[Settings]:
    """`path` is the file of the layer, if it has one."""
    layer = _with_hook_paths(own_layer, [folder, Path()])
    extends = layer.pop("extends", None)
    if extends is None or extends.value is None:
        return [layer]
    if not isinstance(extends.value, str):
        raise UserError(f"{extends.place}: extends takes one name.\nGive one preset or one file.")
    parent = _find_config(extends.value, folder, besides=path)
    return [*_file_layers(parent, extended_by), layer]


def _with_hook_paths(layer: Settings, folders: list[Path]) -> Settings:
    def locate(key: str, reference: str) -> str:
        return _absolute_hook(reference, folders)

    return {
        key: Setting(map_hooks(key_within_phase(key), value, locate), place) for key, (value, place) in layer.items()
    }


def _absolute_hook(reference: str, folders: list[Path]) -> str:
    """A hook whose file is in one of these folders gets its absolute path, so that it is found from anywhere."""
    module, colon, function = reference.rpartition(":")
    if not colon or module == "__main__":
        return reference
    names_a_file = module.endswith(".py")
    relative_path = os.path.expanduser(module) if names_a_file else module.replace(".", "/") + ".py"
    for folder in folders:
        file = folder / relative_path
        if os.path.isfile(file):  # Unlike pathlib's, it takes any text.
            is_in_a_package = not names_a_file and (file.parent / "__init__.py").exists()
            return reference if is_in_a_package else f"{file.resolve()}:{function}"
    return reference
