"""YAML files and `key=value` overrides as dotted keys, each with the place where it was set.

Scalars stay text, and the schema converts them. YAML's own typing would make `1e-4` a string and `007` a number.
"""

import difflib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mlm_tpu.config.schema import KEYS, SECTIONS
from mlm_tpu.errors import UserError

_NULL_TAG = "tag:yaml.org,2002:null"
_MAX_DEPTH = 2  # a list of paths, in a source, in a list


class Setting(NamedTuple):
    value: Any
    place: str  # such as "my.yaml, line 3"


Settings = dict[str, Setting]  # by dotted key


def parse_file(path: Path) -> Settings:
    root = _read_yaml(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} is not a config.\nA config holds lines such as `data: {{train: corpus.txt}}`.")

    settings: Settings = {}
    for name, node in root.value:
        for key, value, line in _entries(str(name.value), node, name.start_mark.line + 1):
            place = f"{path}, line {line}"
            if key != "extends":
                _require_known(key, place)
            if key in settings:
                raise UserError(f"{place}: {key} is already set at {settings[key].place}.\nKeep one of the two.")
            settings[key] = Setting(value, place)
    return settings


def parse_override(override: str) -> Settings:
    name, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not name:
        raise UserError(f"{override!r} is not an override.\nWrite it as key=value, for example train.steps=100.")
    place = f"In {override}"
    settings = {key: Setting(value, place) for key, value, _ in _entries(name, _override_node(text), line=1)}
    for key in settings:
        _require_known(key, place)
    return settings


def _read_yaml(path: Path) -> yaml.Node | None:
    try:
        return yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{path}, line {line}: this is not valid YAML ({error.problem}).\n"
            "Indent with spaces, and quote a value that starts with a sign such as * or {."
        ) from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not text in UTF-8.\nSave the config as UTF-8.") from None


def _override_node(text: str) -> yaml.Node:
    """An override's value is plain text, unless it is null, a list, a mapping or in quotes."""
    if text in ("", "null", "~"):
        return yaml.ScalarNode(_NULL_TAG, text)
    plain_text = yaml.ScalarNode("text", text)
    if text.startswith(("[", "{", '"', "'")):
        with suppress(yaml.YAMLError):  # Text after all, such as the glob [ab]*.txt.
            return yaml.compose(text, yaml.SafeLoader) or plain_text
    return plain_text


def _entries(name: str, node: yaml.Node, line: int) -> Iterator[tuple[str, Any, int]]:
    """The dotted key, the value and the line of each setting under a top-level name."""
    if name in SECTIONS and isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield f"{name}.{key.value}", _to_python(value), key.start_mark.line + 1
        return
    is_empty_section = name in SECTIONS and node.tag == _NULL_TAG
    if not is_empty_section:
        yield name, _to_python(node), line


def _to_python(node: yaml.Node, depth: int = 0) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL_TAG else node.value
    if depth > _MAX_DEPTH:  # Also ends an alias that holds itself. The schema refuses it.
        return {}
    if isinstance(node, yaml.SequenceNode):
        # In a list, `null` stays text: it can only be the name of a file or a column.
        return [item.value if isinstance(item, yaml.ScalarNode) else _to_python(item, depth + 1) for item in node.value]
    return {str(key.value): _to_python(value, depth + 1) for key, value in node.value}


def _require_known(key: str, place: str) -> None:
    if key in KEYS:
        return
    if key in SECTIONS:
        example = next(known for known in KEYS if known.startswith(f"{key}."))
        raise UserError(f"{place}: {key} is a section, not a key.\nSet a key inside it, such as {example}.")
    name = key.rpartition(".")[2]
    in_other_sections = [known for known in KEYS if known.rpartition(".")[2] == name]
    candidates = in_other_sections or [*KEYS, *SECTIONS, "extends"]
    [nearest] = difflib.get_close_matches(key, candidates, n=1, cutoff=0)
    raise UserError(f"{place}: unknown key {key}.\nThe nearest known one is {nearest}.")
