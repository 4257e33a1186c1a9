"""The stage that makes one config of what a Python caller passes: a config, overrides and data in memory."""

from collections.abc import Mapping
from typing import Any

from mlm_tpu.cache import Cache
from mlm_tpu.config.loading import ConfigSource, Overrides, load_config
from mlm_tpu.config.schema import Config
from mlm_tpu.config.sources import SPLITS
from mlm_tpu.errors import UserError
from mlm_tpu.readers.in_memory import as_source

Data = Mapping[str, Any]  # a list, a Dataset or a DataFrame, by split


def config_from_arguments(source: ConfigSource, overrides: Overrides, data: Data | None) -> Config:
    """A split in `data` takes the place of the config's."""
    config = source if isinstance(source, Config) and not overrides else load_config(source, overrides)
    if data is None:
        return config
    _require_splits(data)
    cache = Cache.at(config.data.cache_dir)
    sources = {f"data.{split}": as_source(records, split, cache) for split, records in data.items()}
    return load_config(config, sources)


def _require_splits(data: Any) -> None:
    if not isinstance(data, Mapping):
        raise UserError(f"data is a {type(data).__name__}.\nGive it by split, as data={{'train': records}}.")
    for split in data:
        if split not in SPLITS:
            raise UserError(f"data has the key {split!r}, which is no split.\nUse {', '.join(map(repr, SPLITS))}.")
