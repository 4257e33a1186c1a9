"""The JSON files of a part. Each has a checksum, and one that is damaged counts as missing."""

import json
from collections import Counter
from typing import Any

from mlm_tpu import storage
from mlm_tpu.cache import digest
from mlm_tpu.storage import Location
from mlm_tpu.store.extents import Extent
from mlm_tpu.store.parts import Part, Shard

PART_FILE = "part.json"


def write_description(home: Location, name: str, part: Part) -> None:
    """Describe a part, or one shard as if it were the whole part, in the file `name` of its folder."""
    content = {"shards": part.shards, "counts": part.counts, "notes": part.notes}
    text = json.dumps(content | {"checksum": digest(content)}, sort_keys=True)
    storage.write_text(home / part.folder / name, text)


def read_description(home: Location, folder: str, name: str, existing: set[str]) -> Part | None:
    """What `write_description` wrote, if it is sound, and it and its shards are among the `existing` file names."""
    if name not in existing:
        return None
    content = _read_checked(home / folder / name)
    if content is None:
        return None
    shards = [Shard(Extent(*summary), records, tokens) for summary, records, tokens in content["shards"]]
    if not existing.issuperset(shard.summary.file.removeprefix(f"{folder}/") for shard in shards):
        return None
    return Part(folder, shards, Counter(content["counts"]), content["notes"])


def list_files(home: Location, folder: str) -> set[str]:
    return {file.name for file in storage.children(home / folder)}


def _read_checked(file: Location) -> dict[str, Any] | None:
    try:
        content = json.loads(file.read_bytes())
    except ValueError:
        return None
    if not isinstance(content, dict):
        return None
    checksum = content.pop("checksum", None)
    return content if checksum == digest(content) else None
