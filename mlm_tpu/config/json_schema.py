"""The JSON Schema of a config file, from which an editor completes and checks its keys."""

import re
from pathlib import Path
from typing import Any

from mlm_tpu.config.keys import is_per_phase, limit
from mlm_tpu.config.presets import PRESETS
from mlm_tpu.config.schema import KEYS, SECTIONS, Config
from mlm_tpu.config.sources import ALIASES

Schema = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the page inside the package; a checkout keeps it in the manual.
_IN_WHEEL = _PACKAGE / "docs" / "config.md"
_REFERENCE = _IN_WHEEL if _IN_WHEEL.exists() else _PACKAGE.parent / "docs" / "config.md"
_TABLE_ROW = re.compile(r"^\| `([\w.]+)` \|(.*?)(?<!\\)\|(.*)\|$", re.MULTILINE)
_LINK = re.compile(r"\[([^\[\]]+)\]\([^)]+\)")
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^\d[\d,._eE+-]*$"}  # as YAML 1.1 reads 1e-4, and any YAML 10,000


def config_schema() -> Schema:
    """It checks each key on its own, in its usual spelling. Only loading checks keys against one another."""
    generated = _as_typed(Config.model_json_schema())
    definitions = generated["$defs"]
    descriptions = _descriptions()
    for name in ("DataConfig", "Source", "Evaluation"):
        definitions[name]["properties"] = _with_aliases(definitions[name]["properties"])

    keys = {}
    for key in KEYS:
        section, _, name = key.partition(".")
        schema = definitions[SECTIONS[section].__name__]["properties"][name] if name else generated["properties"][key]
        if limit(key):
            schema = schema | {"maximum": limit(key), "maxItems": limit(key)}
        keys[key] = schema
    keys["extends"] = {"anyOf": [{"enum": list(PRESETS)}, {"type": ["string", "null"]}]}
    keys["train.report_to"] = _or_one_item(keys["train.report_to"])
    keys = {key: schema | {"description": descriptions[key]} for key, schema in keys.items()}

    phase = _mapping({key: schema for key, schema in keys.items() if is_per_phase(key)} | {"name": {"type": "string"}})
    phases = {"type": ["array", "null"], "items": phase | {"required": ["name"]}}
    keys["phases"] = phases | {"description": descriptions["phases"]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "mlm-tpu config",
        **_mapping(keys),
        "patternProperties": {r"^phases\.": {}},
        "$defs": {name: definitions[name] for name in ("Source", "Evaluation")},
    }


def _mapping(keys: dict[str, Schema]) -> Schema:
    """A key may stand in its section, or with its dot."""
    sections: dict[str, Schema] = {}
    for key, schema in keys.items():
        section, _, name = key.partition(".")
        if name:
            empty = {"type": ["object", "null"], "additionalProperties": False, "properties": {}}
            sections.setdefault(section, empty)["properties"][name] = schema
    return {"type": "object", "additionalProperties": False, "properties": sections | keys}


def _with_aliases(options: dict[str, Schema]) -> dict[str, Schema]:
    """The other ways to write a reading option."""
    aliases = {"format": ["auto"], "header": ["auto", True, False], "delimiter": ["auto", *ALIASES["delimiter"]]}
    return options | {name: {"anyOf": [options[name], {"enum": values}]} for name, values in aliases.items()}


def _or_one_item(schema: Schema) -> Schema:
    return {"anyOf": [schema, schema["items"], {"enum": ["none", None]}]}


def _as_typed(node: Any) -> Any:
    """Pydantic's schema is of the values once they are read. A file may spell a number as text, and the reverse."""
    if isinstance(node, list):
        return [_as_typed(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {_BOUNDS.get(name, name): _as_typed(value) for name, value in node.items() if name != "title"}
    if schema.get("type") in ("integer", "number"):
        return {"anyOf": [schema, _NUMBER_AS_TEXT]}
    if schema.get("type") == "string" and not schema.keys() & {"enum", "const"}:
        return schema | {"type": ["string", "number"]}
    return schema


def _descriptions() -> dict[str, str]:
    """Each key's meaning and default, from the manual's tables."""
    descriptions = {}
    for key, default, meaning in _TABLE_ROW.findall(_REFERENCE.read_text(encoding="utf-8")):
        text = f"{meaning.strip()} Default: {default.strip()}." if default.strip() else meaning
        descriptions[key] = _LINK.sub(r"\1", text).replace("\\|", "|").strip()
    return descriptions
