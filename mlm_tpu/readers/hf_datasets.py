"""Finding the files of a Hugging Face data set, on the Hub or saved to disk."""

from mlm_tpu import storage
from mlm_tpu.config.sources import Source
from mlm_tpu.errors import UserError
from mlm_tpu.readers.hub import Hub, require_split
from mlm_tpu.readers.hub_files import HUB_PREFIX
from mlm_tpu.storage import Location


def find_dataset_files(path: str, source: Source, key: str, hub: Hub) -> list[Location] | None:
    """The files of one split of the data set at `path`, or None if `path` is not a data set.

    A source that names no split takes the one of its config key, such as "validation" for data.validation.
    """
    _, _, split_of_key = key.partition(".")
    split = source.split or split_of_key or "train"
    if path.startswith(HUB_PREFIX):
        return hub.files(path, source, split, key)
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
        require_split(split, splits, path, key)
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
