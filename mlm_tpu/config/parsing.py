"""YAML files and `key=value` overrides as dotted keys, each with the place where it was set."""

import difflib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mlm_tpu.config.keys import has_mark, is_per_phase
from mlm_tpu.config.marks import Mark
from mlm_tpu.config.schema import KEYS, SECTIONS
from mlm_tpu.config.yaml_nodes import MAX_CHARACTERS, NULL_TAG, YamlRefusal, compose, quote_key, to_python
from mlm_tpu.errors import UserError

VARIABLES_REMEDY = 'Write it as a mapping, "{NAME: value, OTHER: value}", with a space after each colon.'
_MAX_PHASES = 64
_PHASE_NAME = r"[\w-]{1,100}"
_PHASE_PREFIX = re.compile(rf"phases\.({_PHASE_NAME})\.")
_PHASE_FORM = "{name: NAME, train: {steps: 1000}, ...}"


class Setting(NamedTuple):
    value: Any
    place: str  # such as "my.yaml, line 3". It quotes no value, since that may be a secret.


Settings = dict[str, Setting]  # by dotted key. A phase's keys are phases.NAME.KEY, and `phases` has only the names.


def phase_of(key: str) -> str | None:
    match = _PHASE_PREFIX.match(key)
    return match[1] if match else None


def key_within_phase(key: str) -> str:
    match = _PHASE_PREFIX.match(key)
    return key[match.end() :] if match else key


def parse_file(path: Path) -> Settings:
    text = _read_text(path)
    try:
        return _file_settings(path, compose(text))
    except YamlRefusal as refusal:
        raise UserError(f"{path}, line {refusal.line}: {refusal}") from None
    except yaml.MarkedYAMLError as error:
        raise UserError(_explain_syntax(path, text, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(
            f"{path}, line {line}: it has the control character U+{error.character:04X}.\nRemove it."
        ) from None


def parse_override(override: str) -> Settings:
    typed_name, equals, text = override.partition("=")
    name = typed_name.strip()
    if not equals or not name:
        raise UserError(
            f"'{quote_key(override)}' is not an override.\nWrite it as key=value, for example train.steps=100."
        )
    place = f"In the override {quote_key(name)}"
    is_spaced_out = typed_name != typed_name.rstrip()  # as in `key = value`
    keeps_spaces = has_mark(key_within_phase(name), Mark.VERBATIM) and not is_spaced_out
    try:
        node = _verbatim_node(text) if keeps_spaces else _override_node(text.strip())
        settings: Settings = {}
        for key, value, _ in _entries(name, node, line=1):
            _add(settings, key, Setting(value, place))
    except YamlRefusal as refusal:
        raise UserError(f"{place}: {refusal}") from None
    return settings


def mapping_settings(root: yaml.MappingNode, place_of: Callable[[int], str], also_known: str | None) -> Settings:
    """`place_of` names a line."""
    settings: Settings = {}
    for name, node in root.value:
        for key, value, line in _entries(name.value, node, name.start_mark.line + 1):
            _add(settings, key, Setting(value, place_of(line)), also_known)
    return settings


def _read_text(path: Path) -> str:
    with path.open("rb") as stream:
        data = stream.read(MAX_CHARACTERS + 1)
    if len(data) > MAX_CHARACTERS:
        raise UserError(
            f"{path} is larger than a config may be, {MAX_CHARACTERS:,} bytes.\n"
            "If it is data, name it as data.train=FILE after a config or a preset."
        )
    try:
        return data.decode(json.detect_encoding(data))  # YAML allows the same encodings.
    except UnicodeError:
        raise UserError(f"{path} is not text in UTF-8.\nSave the config as UTF-8.") from None


def _file_settings(path: Path, root: yaml.Node | None) -> Settings:
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} is not a config.\nA config holds lines such as `data: {{train: corpus.txt}}`.")
    return mapping_settings(root, lambda line: f"{path}, line {line}", also_known="extends")


def _explain_syntax(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    place = f"{path}, line {mark.line + 1 if mark else 1}"
    rest = text[mark.index :] if mark else ""
    if rest.startswith("```"):
        return f"{place}: it has a Markdown fence (```).\nRemove the fences, and keep the YAML between them."
    if rest.startswith("\t"):
        return f"{place}: it has a tab, which YAML does not allow here.\nUse spaces."
    problem = re.sub(r" '[^']{8,}'", "", str(error.problem))  # A long quotation is of a value.
    return (
        f"{place}: this is not valid YAML ({problem}).\n"
        "Check the indentation and the brackets, and quote a value that starts with a sign such as * or {."
    )


def _override_node(text: str) -> yaml.Node:
    """An override's value is plain text, unless it is null, a list, a mapping or in quotes."""
    if text in ("", "null", "~"):
        return yaml.ScalarNode(NULL_TAG, text)
    plain_text = yaml.ScalarNode("text", text)
    if text.startswith(("[", "{", '"', "'")):
        with suppress(yaml.YAMLError):  # Text after all, such as the glob [ab]*.txt.
            return compose(text) or plain_text
    return plain_text


def _verbatim_node(text: str) -> yaml.Node:
    """For a key whose value is any text: as it was typed, unless it is null or in quotes."""
    if text in ("", "null", "~") or text.lstrip().startswith(('"', "'")):
        return _override_node(text.strip())
    return yaml.ScalarNode("text", text)


def _entries(name: str, node: yaml.Node, line: int) -> Iterator[tuple[str, Any, int]]:
    """The dotted key, the value and the line of each setting under a top-level name."""
    if name == "phases":
        yield from _phase_entries(node, line)
        return
    is_section = key_within_phase(name) in SECTIONS
    if is_section and isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield f"{name}.{key.value}", to_python(value), key.start_mark.line + 1
        return
    is_empty_section = is_section and node.tag == NULL_TAG
    if not is_empty_section:
        yield name, to_python(node), line


def _phase_entries(node: yaml.Node, line: int) -> Iterator[tuple[str, Any, int]]:
    if not isinstance(node, yaml.SequenceNode) and node.tag != NULL_TAG:
        raise YamlRefusal(f"phases is not a list.\nWrite it as [{_PHASE_FORM}].", line)
    phases = [] if node.tag == NULL_TAG else node.value
    if len(phases) > _MAX_PHASES:
        raise YamlRefusal(f"phases has {len(phases):,} items, and the limit is {_MAX_PHASES}.\nGive fewer.", line)

    names: list[str] = []
    for phase in phases:
        name = _phase_name(phase)
        if name in names:
            raise YamlRefusal(f"two phases have the name {name}.\nGive each its own.", phase.start_mark.line + 1)
        names.append(name)
        for key, value in phase.value:
            if key.value != "name":
                yield from _entries(f"phases.{name}.{key.value}", value, key.start_mark.line + 1)
    yield "phases", names, line


def _phase_name(phase: yaml.Node) -> str:
    line = phase.start_mark.line + 1
    pairs = phase.value if isinstance(phase, yaml.MappingNode) else []
    names = [to_python(value) for key, value in pairs if key.value == "name"]
    if len(names) != 1:
        raise YamlRefusal(f"a phase needs one name.\nWrite it as {_PHASE_FORM}.", line)
    if not isinstance(names[0], str) or not re.fullmatch(_PHASE_NAME, names[0]):
        raise YamlRefusal("a phase's name may have up to 100 letters, digits, - and _.\nChoose another.", line)
    return names[0]


def _add(settings: Settings, key: str, setting: Setting, also_known: str | None = None) -> None:
    place = setting.place
    own_key = key_within_phase(key)
    if key.startswith("phases["):
        raise UserError(f"{place}: a phase goes by its name.\nWrite it as phases.NAME.train.steps.")
    is_known = own_key in KEYS or key == also_known or (own_key == "extends" and phase_of(key))
    if not is_known:
        raise UserError(f"{place}: {_explain_unknown(own_key)}")
    if phase_of(key) and not is_per_phase(own_key):
        raise UserError(
            f"{place}: {own_key} holds for the whole run, so a phase cannot set it.\nSet it outside phases."
        )
    if key in settings:
        where = "" if settings[key].place == place else f" at {settings[key].place}"
        raise UserError(f"{place}: {key} is already set{where}.\nKeep one of the two.")
    # At once: where a shell has split the mapping at a space, the next override would be the secret.
    if has_mark(key, Mark.SECRET) and not isinstance(setting.value, dict):
        raise UserError(f"{place}: {key} is not a mapping.\n{VARIABLES_REMEDY}")
    settings[key] = setting


def _explain_unknown(key: str) -> str:
    if key in SECTIONS:
        example = next(known for known in KEYS if known.startswith(f"{key}."))
        return f"{key} is a section, not a key.\nSet a key inside it, such as {example}."
    key = quote_key(key)
    parent, _, name = key.rpartition(".")
    if has_mark(parent, Mark.SECRET):
        return f"the variables of {parent} are not keys of their own.\n{VARIABLES_REMEDY}"
    if parent == "model.block_args":
        return f"the arguments of {parent} are not keys of their own.\n{VARIABLES_REMEDY}"
    name = name.replace("learning_rate", "lr")
    in_other_sections = [known for known in KEYS if known.rpartition(".")[2] == name]
    candidates = in_other_sections or [*KEYS, *SECTIONS, "extends"]
    [nearest] = difflib.get_close_matches(key, candidates, n=1, cutoff=0)
    return f"unknown key {key}.\nThe nearest known one is {nearest}."
