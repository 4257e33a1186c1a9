"""The names of classes, which `datasets` keeps in a file's schema while its columns hold their numbers."""

import json
from typing import Any

import pyarrow as pa

_LIST_TYPES = ("Sequence", "List", "LargeList")


def class_names(schema: pa.Schema, path: tuple[str, ...]) -> dict[str, str] | None:
    """Each number's name, if the field at `path` is a ClassLabel or a list of them. -1 means that there is no label."""
    try:
        feature = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        for key in path:
            feature = _item_feature(feature)[key]
        feature = _item_feature(feature)
        if feature["_type"] != "ClassLabel":
            return None
        return {"": "", "-1": ""} | {str(number): str(name) for number, name in enumerate(feature["names"])}
    except (LookupError, TypeError, ValueError):  # Another program wrote the file, or changed its columns.
        return None


def _item_feature(feature: Any) -> Any:
    """The feature of a list's items. Any other feature is returned as it is."""
    if isinstance(feature, list):
        return feature[0]
    if isinstance(feature, dict) and feature.get("_type") in _LIST_TYPES:
        return feature["feature"]
    return feature
