"""Globs and ranges, on a disk or in a bucket. A name that exists is never read as a pattern."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from mlm_tpu.errors import UserError
from mlm_tpu.storage import locate

BUCKET_PREFIX = "gs://"
_RANGE = re.compile(r"\[(?P<first>\d{1,18})\.\.(?P<last>\d{1,18})\]")


def absolute(pattern: str) -> str:
    """The pattern from the root. A final slash, which asks for folders only, stays."""
    return str(locate(pattern)) + ("/" if pattern.endswith("/") else "")


def escape_existing(pattern: str) -> str:
    """An absolute pattern, with each component escaped that is the very name of a file or a folder."""
    components = pattern.split("/")
    for index, component in enumerate(components):
        if not glob.has_magic(component) or component in ("*", "**"):
            continue
        as_name = glob.escape(component)
        if matches("/".join([*components[:index], as_name])):
            components[index] = as_name
    return "/".join(components)


def expand_ranges(pattern: str) -> Iterator[str]:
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
        for ending in expand_ranges(after):
            yield f"{before}{number:0{digits}}{ending}"


def unescape(pattern: str) -> str:
    return re.sub(r"\[([*?[])\]", r"\1", pattern)


def is_glob(pattern: str) -> bool:
    """Whether a pattern has a wildcard that is not escaped."""
    return glob.escape(unescape(pattern)) != pattern


def literal_prefix(pattern: str) -> str:
    """The path that a pattern names before its first component with a wildcard."""
    components = pattern.rstrip("/").split("/")
    count = next((index for index, component in enumerate(components) if is_glob(component)), len(components))
    return unescape("/".join(components[:count]))


def matches(pattern: str) -> list[str]:
    """The files and folders that a glob names."""
    if not is_glob(pattern):
        location = locate(unescape(pattern))
        exists = os.path.lexists(location) if isinstance(location, Path) else location.exists()
        return [str(location)] if exists else []
    if pattern.startswith(BUCKET_PREFIX):
        return list(_bucket_matches(pattern))
    return [os.path.abspath(match) for match in glob.glob(pattern, recursive=True)]


def files_by_match(pattern: str) -> dict[str, list[str]]:
    """The files at each match of a glob. In a bucket, a match that is a file costs no request of its own."""
    if pattern.startswith(BUCKET_PREFIX) and is_glob(pattern):
        return {match: [match] if is_file else files_at(match) for match, is_file in _bucket_matches(pattern).items()}
    return {match: files_at(match) for match in matches(pattern)}


def bucket_files_in_ranges(pattern: str) -> set[str]:
    """From one listing, the escaped paths of a bucket's files that a range of file names may stand for."""
    folder, _, name = pattern.rpartition("/")
    if not pattern.startswith(BUCKET_PREFIX) or is_glob(folder) or not _RANGE.search(name):
        return set()
    candidates = _bucket_matches(f"{folder}/{name[: name.index('[')].partition('*')[0]}*")
    return {glob.escape(match) for match, is_file in candidates.items() if is_file}


def _bucket_matches(pattern: str) -> dict[str, bool]:
    """Whether each match is a file."""
    location = locate(pattern)
    entries = location.fs.glob(location.path, detail=True)  # type: ignore[union-attr]
    return {BUCKET_PREFIX + name: entry["type"] == "file" and not name.endswith("/") for name, entry in entries.items()}


def files_at(path: str) -> list[str]:
    """A file itself, or the files in a folder and its subfolders, without hidden ones."""
    location = locate(path)
    if not isinstance(location, Path):
        names = [BUCKET_PREFIX + name for name in location.fs.find(location.path)]
        return [name for name in names if "/." not in name.removeprefix(path) and not name.endswith("/")]
    if not location.is_dir():
        return [str(location)]
    contents = glob.glob(f"{glob.escape(str(location))}/**", recursive=True)
    return [content for content in contents if not os.path.isdir(content)]


def require_regular_files(paths: list[str]) -> None:
    for path in paths:
        if not path.startswith(BUCKET_PREFIX) and not os.path.isfile(path):
            raise UserError(
                f"{path} is a pipe or a broken link, but a corpus is read more than once.\nUse a regular file."
            )
