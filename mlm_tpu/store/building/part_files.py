"""The JSON files of a part. Each has a checksum, and one that is damaged counts as missing."""

from collections import Counter

from mlm_tpu import storage
from mlm_tpu.cache import read_checked_json, write_checked_json
from mlm_tpu.storage import Location
from mlm_tpu.store.extents import Extent
from mlm_tpu.store.parts import Part, Shard

PART_FILE = "part.json"


def write_part_json(home: Location, name: str, part: Part) -> None:
    """Describe a part, or one shard as if it were the whole part, in the file `name` of its folder."""
    content = {"shards": part.shards, "counts": part.counts, "notes": part.notes}
    write_checked_json(home / part.folder / name, content)


def read_part_json(home: Location, folder: str, name: str, existing: set[str]) -> Part | None:
    """What `write_part_json` wrote, if it is sound, and it and its shards are among the `existing` file names."""
    if name not in existing:
        return None
    content = read_checked_json(home / folder / name)
    if content is None:
        return None
    shards = [Shard(Extent(*summary), records, tokens) for summary, records, tokens in content["shards"]]
    if not existing.issuperset(shard.summary.file.removeprefix(f"{folder}/") for shard in shards):
        return None
    return Part(folder, shards, Counter(content["counts"]), content["notes"])


def list_files(home: Location, folder: str) -> set[str]:
    return {file.name for file in storage.children(home / folder)}
