"""Finding the files that a source names: paths, folders, globs, ranges and data sets."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fsspec import AbstractFileSystem

from mlm_tpu.config.sources import Source
from mlm_tpu.errors import UserError
from mlm_tpu.readers.demo import demo_file
from mlm_tpu.readers.hf_datasets import find_dataset_files
from mlm_tpu.storage import Location, locate

DEMO = "demo://python-reference"
_RANGE = re.compile(r"\[(?P<first>\d+)\.\.(?P<last>\d+)\]")
_IGNORED_IN_FOLDERS = re.compile(r"(README|LICEN[CS]E)(\..*)?|_SUCCESS")


def find_files(source: Source, key: str) -> list[Location]:
    """The files of each path in turn, sorted by name within it, and each once. `key` is the source's config key."""
    files: list[Location] = []
    for path in source.paths:
        files += _files_of_path(path, source, key)
    return list(dict.fromkeys(files))


def _files_of_path(path: str, source: Source, key: str) -> list[Location]:
    if path == DEMO:
        return [demo_file()]
    dataset_files = find_dataset_files(path, source, key)
    if dataset_files is not None:
        return dataset_files
    if source.split or source.revision:
        raise UserError(f"{key}: {path} is not a Hugging Face data set.\nRemove its split and revision.")

    # A name that exists is meant literally, even if it looks like a range.
    patterns = [path] if locate(path).exists() else _expand_ranges(path)
    files: list[Location] = []
    for pattern in patterns:
        matches = _matching_files(pattern)
        if not matches:
            raise UserError(
                f"{key}: no file is found at {pattern}.\n"
                f"Check the path. A relative one starts from the current folder, {Path.cwd()}."
            )
        files += matches
    return files


def _expand_ranges(pattern: str) -> Iterator[str]:
    """The patterns that ranges stand for: "x[08..10]" gives "x08", "x09" and "x10"."""
    match = _RANGE.search(pattern)
    if match is None:
        yield pattern
        return
    numbers = range(int(match["first"]), int(match["last"]) + 1)
    if not numbers:
        yield pattern
        return
    digits = len(match["first"])
    before = pattern[: match.start()]
    after = pattern[match.end() :]
    for number in numbers:
        for ending in _expand_ranges(after):
            yield f"{before}{number:0{digits}}{ending}"


def _matching_files(pattern: str) -> list[Location]:
    """The files that a path or a glob names, with those in the folders that it names."""
    location = locate(pattern)
    if isinstance(location, Path):
        return _local_files(pattern)
    return _bucket_files(location.fs, location.path)


def _local_files(pattern: str) -> list[Location]:
    is_literal = locate(pattern).exists()
    matches = [pattern] if is_literal else glob.glob(os.path.expanduser(pattern), recursive=True)
    paths: list[str] = []
    for match in matches:
        absolute = str(locate(match))
        if os.path.isdir(absolute):
            contents = glob.glob(f"{glob.escape(absolute)}/**", recursive=True)
            paths += [path for path in contents if not _is_ignored_in_folders(path)]
        else:
            paths.append(absolute)

    files: list[Location] = [Path(path) for path in sorted(paths) if not os.path.isdir(path)]
    for file in files:
        if not file.is_file():
            raise UserError(
                f"{file} is a pipe or a broken link, but a corpus is read more than once.\nUse a regular file."
            )
    return files


def _bucket_files(filesystem: AbstractFileSystem, pattern: str) -> list[Location]:
    matches = [pattern] if filesystem.exists(pattern) else filesystem.glob(pattern)
    names = set()
    for match in matches:
        for name in filesystem.find(match):
            is_hidden = "/." in name.removeprefix(match)
            is_folder_marker = name.endswith("/")
            is_ignored = name != match and _is_ignored_in_folders(name)
            if not (is_hidden or is_folder_marker or is_ignored):
                names.add(name)
    return [locate(f"gs://{name}") for name in sorted(names)]


def _is_ignored_in_folders(path: str) -> bool:
    return _IGNORED_IN_FOLDERS.fullmatch(os.path.basename(path)) is not None
