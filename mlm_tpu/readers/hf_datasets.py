"""The files of a Hugging Face data set, on the Hub or saved to disk.

`datasets` only says which files make up a split. Our own readers stream them, so that cells stay strings.
"""

from upath import UPath

from mlm_tpu import storage
from mlm_tpu.config.sources import Source
from mlm_tpu.errors import UserError, first_line
from mlm_tpu.storage import Location

HUB = "hf://"


def files_of(path: str, source: Source, key: str) -> list[Location] | None:
    """None if `path` is not a data set. Without a split of its own, a source takes the one that `key` is for."""
    split = source.split or key.partition(".")[2] or "train"
    if path.startswith(HUB):
        return _on_hub(path.removeprefix(HUB).removeprefix("datasets/"), source, split, key)
    folder = storage.locate(path)
    if not folder.is_dir():
        return None
    if (folder / "dataset_dict.json").exists():
        _require_split(split, storage.read_json(folder / "dataset_dict.json")["splits"], path, key)
        folder = folder / split
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        return [folder / entry["filename"] for entry in storage.read_json(folder / "state.json")["_data_files"]]
    return None


def _on_hub(name: str, source: Source, split: str, key: str) -> list[Location]:
    import datasets

    try:
        subsets = datasets.get_dataset_config_names(name, source.revision)
        # Where there is no choice of subsets, a name only labels the source.
        subset = None if subsets == ["default"] else source.name
        by_split = datasets.load_dataset_builder(name, subset, revision=source.revision).config.data_files or {}
    except Exception as error:  # It has a kind for each way to fail.
        raise UserError(
            f"{key}: the data set {name} does not load ({first_line(error)})\n"
            "Check its name and the connection. Choose a subset as {path: hf://owner/name, name: subset}."
        ) from None
    _require_split(split, list(map(str, by_split)), name, key)
    return [UPath(file) if file.startswith(HUB) else storage.locate(file) for file in by_split[split]]


def _require_split(split: str, splits: list[str], name: str, key: str) -> None:
    if split not in splits:
        raise UserError(f"{key}: {name} has no split {split!r}.\nWrite {{path: ..., split: ...}} with one of {splits}.")
