"""From what a user names as data to a list of files."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fsspec import AbstractFileSystem

from mlm_tpu.config.sources import Source
from mlm_tpu.errors import UserError
from mlm_tpu.readers import hf_datasets
from mlm_tpu.storage import Location, locate

DEMO = "demo://python-reference"
_RANGE = re.compile(r"\[(\d+)\.\.(\d+)\]")
_NOT_DATA = re.compile(r"(README|LICEN[CS]E)(\..*)?|_SUCCESS")  # in a folder


def find_files(source: Source, key: str) -> list[Location]:
    """The files of each path in turn, sorted by name within it. `key` is the config key, for errors."""
    files: list[Location] = []
    for path in source.paths:
        if path == DEMO:
            files.append(demo_file())
            continue
        if (listed := hf_datasets.files_of(path, source, key)) is not None:
            files += listed
            continue
        if source.split or source.revision:
            raise UserError(f"{key}: {path} is not a Hugging Face data set.\nRemove its split and revision.")
        for pattern in [path] if locate(path).exists() else _expand_ranges(path):
            found = _matches(pattern)
            if not found:
                raise UserError(
                    f"{key}: no file is found at {pattern}.\n"
                    f"Check the path. A relative one starts from the current folder, {Path.cwd()}."
                )
            files += found
    return list(dict.fromkeys(files))


def demo_file() -> Path:
    """The module that holds the language reference in every CPython."""
    from pydoc_data import topics

    return Path(topics.__file__)


def _expand_ranges(pattern: str) -> Iterator[str]:
    match = _RANGE.search(pattern)
    if not match or int(match[1]) > int(match[2]):
        yield pattern
        return
    for number in range(int(match[1]), int(match[2]) + 1):
        for rest in _expand_ranges(pattern[match.end() :]):
            yield f"{pattern[: match.start()]}{number:0{len(match[1])}}{rest}"


def _is_data(path: str) -> bool:
    return not _NOT_DATA.fullmatch(os.path.basename(path))


def _matches(pattern: str) -> list[Location]:
    place = locate(pattern)
    return _local_matches(pattern) if isinstance(place, Path) else _remote_matches(place.fs, place.path)


def _remote_matches(buckets: AbstractFileSystem, pattern: str) -> list[Location]:
    names = []
    for top in [pattern] if buckets.exists(pattern) else buckets.glob(pattern):
        inside = (name for name in buckets.find(top) if "/." not in name.removeprefix(top) and not name.endswith("/"))
        names += [name for name in inside if name == top or _is_data(name)]
    return [locate(f"gs://{name}") for name in sorted(set(names))]


def _local_matches(pattern: str) -> list[Location]:
    named = [pattern] if locate(pattern).exists() else glob.glob(os.path.expanduser(pattern), recursive=True)
    paths: list[str] = []
    for name in (str(locate(name)) for name in named):
        paths += (
            filter(_is_data, glob.glob(f"{glob.escape(name)}/**", recursive=True)) if os.path.isdir(name) else [name]
        )
    files: list[Location] = [Path(path) for path in sorted(paths) if not os.path.isdir(path)]
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is a pipe or a broken link, and a corpus is read more than once.\nUse a file.")
    return files
