"""Finding the files of a Hugging Face data set, on the Hub or saved to disk.

`datasets` only says which files make up a split. Our own readers stream them, so that cells stay strings.
"""

from upath import UPath

from mlm_tpu import storage
from mlm_tpu.config.sources import Source
from mlm_tpu.errors import UserError, first_line
from mlm_tpu.storage import Location

HUB_PREFIX = "hf://"


def find_dataset_files(path: str, source: Source, key: str) -> list[Location] | None:
    """The files of one split of the data set at `path`, or None if `path` is not a data set.

    A source that names no split takes the one of its config key, such as "validation" for data.validation.
    """
    _, _, split_of_key = key.partition(".")
    split = source.split or split_of_key or "train"
    if path.startswith(HUB_PREFIX):
        repository = path.removeprefix(HUB_PREFIX).removeprefix("datasets/")
        return _hub_files(repository, source, split, key)
    files = _saved_files(path, split, key)
    if files == []:
        raise UserError(f"{key} is empty: the data set {path} has no file.\nSave it again.")
    return files


def _saved_files(path: str, split: str, key: str) -> list[Location] | None:
    """The Arrow files that `save_to_disk` wrote, for a Dataset or a DatasetDict."""
    folder = storage.locate(path)
    if not folder.is_dir():
        return None
    dataset_dict = folder / "dataset_dict.json"
    if dataset_dict.exists():
        splits = _read_list(dataset_dict, "splits")
        _require_split(split, splits, path, key)
        folder = folder / split

    state = folder / "state.json"
    is_saved_dataset = state.exists() and (folder / "dataset_info.json").exists()
    if not is_saved_dataset:
        return None
    return [folder / name for name in _read_list(state, "_data_files", item_key="filename")]


def _read_list(file: Location, key: str, item_key: str | None = None) -> list[str]:
    try:
        return [str(item[item_key] if item_key else item) for item in storage.read_json(file)[key]]
    except (KeyError, TypeError):
        raise UserError(f"{file} is damaged: it has no list {key!r}.\nSave the data set again.") from None


def _hub_files(repository: str, source: Source, split: str, key: str) -> list[Location]:
    import datasets

    try:
        subsets = datasets.get_dataset_config_names(repository, source.revision)
        # Where there is no choice of subsets, a name only labels the source.
        subset = None if subsets == ["default"] else source.name
        builder = datasets.load_dataset_builder(repository, subset, revision=source.revision)
        files_by_split = builder.config.data_files or {}
    except Exception as error:  # The library's errors have no common base class.
        raise UserError(
            f"{key}: the data set {repository} does not load ({first_line(error)}).\n"
            "Check its name and the connection. To choose a subset, write {path: hf://owner/name, name: subset}."
        ) from None
    splits = [str(name) for name in files_by_split]
    _require_split(split, splits, repository, key)
    return [UPath(file) if file.startswith(HUB_PREFIX) else storage.locate(file) for file in files_by_split[split]]


def _require_split(split: str, splits: list[str], dataset: str, key: str) -> None:
    if split not in splits:
        raise UserError(
            f"{key}: {dataset} has no split {split!r}.\nWrite {{path: ..., split: ...}} with one of {splits}."
        )
