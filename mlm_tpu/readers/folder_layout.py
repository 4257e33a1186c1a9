"""Which files of a data set's folder are data, and of which split. Names are paths from that folder.

The rules for splits are the Hub's: https://huggingface.co/docs/hub/datasets-file-names-and-splits
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

import yaml

from mlm_tpu.readers.formats import format_from_extension

_KEYWORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_SHARD_NAME = re.compile(r"(?P<split>\w+)-\d{5}-of-\d{5}.*")
_METADATA = re.compile(
    r"(README|LICEN[CS]E)(\..*)?|_SUCCESS|_(common_)?metadata|Makefile|Dockerfile|nohup\.out"
    r"|(?i:(readme|licen[cs]e|copying|notice|citation|changelog|contributing|datasheet)([-_.]\w+)?\.(md|txt|rst))"
    r"|(?i:readme|licen[cs]e|copying|notice|citation|changelog|authors|thumbs\.db)"
    r"|(?i:((md5|sha\d+|check)sums?|requirements)(\.txt)?)"
    r"|(dataset_infos?|dataset_dict|state|config|croissant|datapackage|dataset-metadata)\.json"
    r"|dummy_data\.zip|cache-[0-9a-f]{16}.*\.arrow"
    r"|.*\.(?i:cff|bib|ya?ml|toml|cfg|ini|lock|md5|sha\d+|crc|fai|gzi|pyc|png|jpe?g|gif|svg)"
)
_TOOL_FOLDERS = {"__pycache__", "__MACOSX"}
# These are data in some corpora, so they give way only to files that surely are.
_NOTES = re.compile(r"(?i)(metadata|manifest|stats|statistics|schema|info)\.(jsonl?|csv|txt)|.*\.(md|rst|log)")
_SCRIPT = re.compile(r"(?i).*\.(py|ipynb|sh|bash|bat|ps1|r|pl|rb|js|sbatch|slurm)")
_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)
# A data set has a few scripts or side files. Where there are more, and they are the majority, they are the corpus.
_FEW = 8

DeclaredSplits = Mapping[str, list[str]]  # the globs that a data set's card gives for each split


def find_non_data(names: list[str]) -> dict[str, list[str]]:
    """The names that are no data, under "metadata" and "scripts"."""
    metadata = {name for name in names if _is_metadata(name)}
    scripts = [name for name in names if name not in metadata and _SCRIPT.fullmatch(name)]
    others = [name for name in names if name not in metadata and not _SCRIPT.fullmatch(name)]
    notes = [name for name in others if _NOTES.fullmatch(_base_name(name))]
    data = [name for name in others if not _NOTES.fullmatch(_base_name(name))]

    has_tables = any(format_from_extension(PurePosixPath(name)) not in (None, "text") for name in data)
    if has_tables and not _is_bulk(notes, data):
        metadata.update(notes)
    elif data and not _is_bulk(notes, data):
        metadata.update(name for name in notes if not name.lower().endswith((".md", ".rst")))

    is_loading_script = len(scripts) == 1 and bool(metadata)
    is_source_code = _is_bulk(scripts, others) if others else not is_loading_script
    return {"metadata": sorted(metadata), "scripts": [] if is_source_code else scripts}


def splits_by_name(name: str) -> set[str]:
    """The splits that a file's name and its folders' names put it in."""
    *folders, file = name.split("/")
    splits = _splits_in(file)
    for folder in folders:
        folder_splits = _splits_in(folder)
        if len(folder_splits) == 1:  # A folder such as train_test_split holds both.
            splits |= folder_splits
    return splits


def divide(names: list[str], split: str, declared: DeclaredSplits) -> dict[str, list[str]]:
    """The names to read for a split, under that split's name, and the others under the splits that they belong to."""
    splits = {name: _splits_of(name, split, declared) for name in names}
    own = [name for name in names if _belongs_to(splits[name], split)]
    unnamed = [name for name in names if not splits[name]]
    named = [name for name in names if splits[name]]
    has_training_files = any("train" in found for found in splits.values())
    is_one_split = not named or not unnamed or _is_bulk(unnamed, named)

    if split == "train" and (not own or _is_bulk(unnamed, named)):
        own += unnamed
    elif not own and not has_training_files and is_one_split and split in _KEYWORDS:
        own = names  # The folder is not a whole data set, but one split.

    groups = {split: sorted(own)}
    for name in sorted(set(names).difference(own)):
        other_split = min(splits[name] - {split}, default="no split")
        groups.setdefault(other_split, []).append(name)
    return groups


def declared_splits(card: str) -> DeclaredSplits:
    """What `configs` says in the YAML above a README. A card that does not have the Hub's form declares nothing."""
    front_matter = _FRONT_MATTER.match(card)
    if not front_matter:
        return {}
    globs: dict[str, list[str]] = {}
    try:
        for config in yaml.safe_load(front_matter[1])["configs"]:
            for entry in _as_list(config.get("data_files", [])):
                if isinstance(entry, dict):
                    globs.setdefault(entry["split"], []).extend(_as_list(entry["path"]))
    except (yaml.YAMLError, ValueError, RecursionError, TypeError, KeyError, AttributeError):
        return {}
    return {str(split): [path for path in paths if isinstance(path, str)] for split, paths in globs.items()}


def _splits_of(name: str, wanted: str, declared: DeclaredSplits) -> set[str]:
    in_card = {split for split, globs in declared.items() if any(_matches(name, pattern) for pattern in globs)}
    shard = _SHARD_NAME.fullmatch(_base_name(name))
    if wanted not in _KEYWORDS:  # a split of the data set's own, such as "unsupervised"
        is_named = (shard and shard["split"] == wanted) or wanted in [*name.split("/"), _base_name(name).split(".")[0]]
        if wanted in in_card or is_named:
            return {wanted}
    if in_card:
        return set().union(*(_splits_in(split) or {split} for split in in_card))
    return splits_by_name(name)


def _belongs_to(splits: set[str], split: str) -> bool:
    """A file such as train_val.txt holds validation records, so it never trains."""
    return splits == {split} if split == "train" else split in splits


def _splits_in(component: str) -> set[str]:
    words = set(_SEPARATORS.split(component.lower()))
    return {split for split, keywords in _KEYWORDS.items() if words & keywords}


def _is_metadata(name: str) -> bool:
    *folders, file = name.split("/")
    return bool(_METADATA.fullmatch(file)) or not _TOOL_FOLDERS.isdisjoint(folders)


def _is_bulk(names: list[str], others: list[str]) -> bool:
    return len(names) > max(len(others), _FEW)


def _matches(name: str, pattern: str) -> bool:
    pattern = pattern.removeprefix("./")
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern.replace("**/", ""))


def _base_name(name: str) -> str:
    return name.rpartition("/")[2]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
