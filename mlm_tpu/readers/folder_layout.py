"""Which files of a data set's folder are data, and of which split. Names are paths from that folder.

The rules for splits are the Hub's: https://huggingface.co/docs/hub/datasets-file-names-and-splits
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from itertools import accumulate
from pathlib import PurePosixPath
from typing import Any

import yaml

from mlm_tpu.readers.formats import format_from_extension

NO_SPLIT = "no split"
_OTHER_SUBSET = "another subset"
_KEYWORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_SPLIT_SUFFIX = re.compile(r"(set|data|split)$")  # as in testset.txt, which the Hub would train on
_SHARD_NAME = re.compile(r"(?P<split>\w+)-\d{5}-of-\d{5}.*")
_METADATA = re.compile(
    r"(README|LICEN[CS]E)(\..*)?|_SUCCESS|_(common_)?metadata|Makefile|Dockerfile|nohup\.out|slurm-[\d_]+\.(out|err)"
    r"|(?i:(readme|licen[cs]e|copying|notice|citation|changelog|contributing|datasheet)([-_.]\w+)?\.(md|txt|rst))"
    r"|(?i:readme|licen[cs]e|copying|notice|citation|changelog|authors|thumbs\.db)"
    r"|(?i:((md5|sha\d+|check)sums?|requirements)(\.txt)?)"
    r"|(dataset_infos?|dataset_dict|state|config|croissant|datapackage|dataset-metadata)\.json"
    r"|dummy_data\.zip|cache-[0-9a-f]{16}.*\.arrow"
    r"|.*\.(?i:cff|bib|ya?ml|toml|cfg|ini|lock|md5|sha\d+|crc|fai|gzi|pyc|png|jpe?g|gif|svg)"
)
_TOOL_FOLDERS = {"__pycache__", "__MACOSX"}
# These are data in some corpora, so they give way only to files that surely are.
_LOG_OR_STATISTICS = re.compile(r"(?i)(metadata|manifest|stats|statistics|schema|info)\.(jsonl?|csv|txt)|.*\.log")
_MARKDOWN = re.compile(r"(?i).*\.(md|rst)")
_SCRIPT = re.compile(r"(?i).*\.(py|ipynb|sh|bash|bat|ps1|r|pl|rb|js|sbatch|slurm)")
_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)
# A data set has a few scripts. Where there are more, and they are the majority, they are the corpus.
_FEW_FILES = 8
_SIDE_FILES_SHARE = 0.25  # of the data's bytes. Files that have more are not side files.

DeclaredSplits = Mapping[str, list[str]]  # the globs that a data set's card gives for each split
FileSize = Callable[[str], int]


def find_non_data(names: list[str], size: FileSize) -> dict[str, list[str]]:
    """The names that are no data, under "metadata" and "scripts"."""
    metadata = [name for name in names if _is_metadata(name)]
    remaining = _without(names, metadata)
    scripts = _find_scripts(remaining)
    remaining = _without(remaining, scripts)

    is_loading_script = len(scripts) == 1 and bool(metadata)
    is_source_code = _is_bulk(scripts, remaining) if remaining else not is_loading_script
    return {"metadata": sorted(metadata + _find_notes(remaining, size)), "scripts": [] if is_source_code else scripts}


def are_side_files(names: list[str], data: list[str], size: FileSize) -> bool:
    """Whether they are small beside the data. It asks for no more sizes than it needs, since each may be a request."""
    needed_bytes = sum(map(size, names)) / _SIDE_FILES_SHARE
    return any(data_bytes >= needed_bytes for data_bytes in accumulate(map(size, data)))


def _find_scripts(names: list[str]) -> list[str]:
    """Beside corpus.en and corpus.de, corpus.pl is Polish."""
    stems = Counter(name.rpartition(".")[0] for name in names)
    translations = [name for name in names if name.endswith(".pl") and stems[name.removesuffix(".pl")] > 1]
    return [name for name in _without(names, translations) if _SCRIPT.fullmatch(name)]


def _find_notes(names: list[str], size: FileSize) -> list[str]:
    """Logs, statistics and Markdown about the data. Where they are most of the folder, they are the data."""
    logs = [name for name in names if _LOG_OR_STATISTICS.fullmatch(_base_name(name))]
    documents = [name for name in names if _MARKDOWN.fullmatch(name)]
    data = _without(names, logs + documents)
    if not data or _is_bulk(logs + documents, data):
        return []
    has_tables = any(format_from_extension(PurePosixPath(name)) not in (None, "text") for name in data)
    documents_are_notes = has_tables and (len(documents) == 1 or are_side_files(documents, data, size))
    return logs + documents if documents_are_notes else logs


def splits_by_name(name: str) -> set[str]:
    """The splits that a file's name and its folders' names put it in."""
    *folders, file = name.split("/")
    splits = _splits_in(file)
    for folder in folders:
        folder_splits = _splits_in(folder)
        if len(folder_splits) == 1:  # A folder such as train_test_split holds both.
            splits |= folder_splits
    return splits


def divide(names: list[str], split: str, declared: DeclaredSplits, size: FileSize) -> dict[str, list[str]]:
    """The names to read for a split, under that split's name, and the others under the splits that they belong to."""
    splits = {name: _splits_of(name, split, declared) for name in names}
    chosen = [name for name in names if _belongs_to(splits[name], split)]
    without_split = [name for name in names if not splits[name]]
    with_split = _without(names, without_split)

    if split == "train":
        has_other_splits = len(chosen) < len(with_split)
        if not chosen or _is_bulk(without_split, with_split):
            chosen += without_split
        elif not has_other_splits and not declared and not are_side_files(without_split, chosen, size):
            chosen += without_split  # Nothing divides the folder. One book is called "Basic Training".
    elif not chosen and split in _KEYWORDS:
        has_training_files = any("train" in found for found in splits.values())
        is_one_split = not with_split or not without_split or _is_bulk(without_split, with_split)
        if is_one_split and not has_training_files:
            chosen = names

    groups = {split: sorted(chosen)}
    for name in sorted(_without(names, chosen)):
        other_split = min(splits[name] - {split}, default=NO_SPLIT)
        groups.setdefault(other_split, []).append(name)
    return groups


def declared_splits(card: str, subset: str | None) -> DeclaredSplits:
    """What `configs` says in the YAML above a README. A card that does not have the Hub's form declares nothing.

    If `subset` is one of its configs, the files of each other one count as a split of their own.
    """
    front_matter = _FRONT_MATTER.match(card)
    if not front_matter:
        return {}
    globs: dict[str, list[str]] = {}
    try:
        configs = yaml.safe_load(front_matter[1])["configs"]
        has_subset = subset is not None and any(config.get("config_name") == subset for config in configs)
        for config in configs:
            is_wanted = not has_subset or config.get("config_name") == subset
            for entry in _as_list(config.get("data_files", [])):
                if isinstance(entry, dict):
                    globs.setdefault(entry["split"] if is_wanted else _OTHER_SUBSET, []).extend(_as_list(entry["path"]))
                elif not is_wanted:
                    globs.setdefault(_OTHER_SUBSET, []).append(entry)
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
    if len(in_card) > 1:
        in_card.discard(_OTHER_SUBSET)  # Subsets may share a file.
    if in_card:
        return set().union(*(_splits_in(split) or {split} for split in in_card))
    return splits_by_name(name)


def _belongs_to(splits: set[str], split: str) -> bool:
    """A file such as train_val.txt holds validation records, so it never trains."""
    return splits == {split} if split == "train" else split in splits


def _splits_in(component: str) -> set[str]:
    words = {_SPLIT_SUFFIX.sub("", word) for word in _SEPARATORS.split(component.lower())}
    return {split for split, keywords in _KEYWORDS.items() if words & keywords}


def _is_metadata(name: str) -> bool:
    *folders, file = name.split("/")
    return bool(_METADATA.fullmatch(file)) or not _TOOL_FOLDERS.isdisjoint(folders)


def _is_bulk(names: list[str], others: list[str]) -> bool:
    return len(names) > max(len(others), _FEW_FILES)


def _without(names: list[str], others: list[str]) -> list[str]:
    unwanted = set(others)
    return [name for name in names if name not in unwanted]


def _matches(name: str, pattern: str) -> bool:
    pattern = pattern.removeprefix("./")
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern.replace("**/", ""))


def _base_name(name: str) -> str:
    return name.rpartition("/")[2]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
