"""A corpus of many files, and a cache, in the storage emulator. Writes what happened to a JSON file."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import gcsfs

from mlm_tpu import UserError, storage
from mlm_tpu.cache import Cache
from mlm_tpu.commands import cache as cache_command
from mlm_tpu.config.sources import Source
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.fingerprints import fingerprint
from mlm_tpu.readers.outputs import Outputs
from mlm_tpu.readers.snapshots import Snapshot, require_all_unchanged, take_snapshots
from mlm_tpu.readers.sources import list_source

FILES = 32
CACHE = "gs://bucket/cache[1]"
report = {"requests": {}}


@contextmanager
def counting(step):
    request = gcsfs.core.GCSFileSystem._request
    report["requests"][step] = 0

    async def counted(*arguments, **options):
        report["requests"][step] += 1
        return await request(*arguments, **options)

    gcsfs.core.GCSFileSystem._request = counted
    yield
    gcsfs.core.GCSFileSystem._request = request


def error_of(function, *arguments):
    try:
        function(*arguments)
    except UserError as error:
        return str(error)


def read_corpus():
    for number in range(FILES):
        storage.write_text(storage.locate(f"gs://bucket/data/x{number:02}.txt"), f"record {number}\n")
    for step, name in [("folder", ""), ("glob", "x*.txt"), ("range", f"x[00..{FILES - 1}].txt")]:
        with counting(step):
            files = list_source(Source(path=f"gs://bucket/data/{name}"), "data.train", Outputs()).files
        report[step] = [file.name for file in files]
    report["past_range"] = error_of(list_source, Source(path=f"gs://bucket/data/x[30..{FILES}].txt"), "k", Outputs())

    with counting("snapshots"):
        snapshots = take_snapshots(files)
        require_all_unchanged(snapshots.values())
    report["versions"] = [snapshots[files[7]].version, Snapshot(files[7]).version]
    report["fingerprints"] = [fingerprint([Corpus("data.train", files)], Cache.at(CACHE))]
    corpus = Corpus("data.train", files)
    with counting("fingerprint"):
        report["fingerprints"].append(fingerprint([corpus], Cache.at(CACHE)))

    storage.write_text(files[7], "another record\n")
    report["changed"] = error_of(require_all_unchanged, snapshots.values())
    report["fingerprints"].append(fingerprint([Corpus("data.train", files)], Cache.at(CACHE)))
    storage.remove(files[3])
    report["removed"] = error_of(require_all_unchanged, snapshots.values())


def manage_cache():
    home = storage.locate(CACHE)
    parts = [f"parts/{number:032x}" for number in range(20)]
    manifest = {"format": 2, "parts": parts[1:], "sources": [{"name": "data"}], "counts": {"read": 9}, "tokens": 99}
    storage.write_json(home / "stores" / ("a" * 32) / "store.json", manifest)
    for name in [*(f"{part}/part.json" for part in parts), "parts/notes.txt"]:
        storage.write_text(home / name, "{}")
    with counting("list"):
        report["listing"] = cache_command.list_cache(CACHE)
    report["too_recent"] = error_of(cache_command.remove_from_cache, CACHE, ["unfinished-parts"])
    cache_command._QUIET_MINUTES = -1
    cache_command.remove_from_cache(CACHE, ["aaaa", "metadata"])
    report["left"] = [name.removeprefix(f"{home.path}/") for name in home.fs.find(home.path)]


if __name__ == "__main__":
    read_corpus()
    manage_cache()
    Path(sys.argv[1]).write_text(json.dumps(report))
