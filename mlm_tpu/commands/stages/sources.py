"""The stage that finds each split's files, and the cache for what is made from them."""

from dataclasses import dataclass, replace

from mlm_tpu import storage
from mlm_tpu.cache import Cache
from mlm_tpu.config.sources import SPLITS, DataConfig
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.sources import find_files


@dataclass(frozen=True)
class DataSources:
    corpora: dict[str, list[Corpus]]  # one for each source, by the splits that have files of their own
    cache: Cache


def find_sources(settings: DataConfig, output_dir: storage.Location, hosts: int = 1) -> DataSources:
    corpora = {split: find_corpora(settings, split) for split in SPLITS if settings.sources(split)}
    return DataSources(corpora, _choose_cache(settings.cache_dir, output_dir, hosts))


def find_corpora(settings: DataConfig, split: str, key: str | None = None) -> list[Corpus]:
    """`key` is what errors call the setting."""
    key = key or f"data.{split}"
    corpora: list[Corpus] = []
    for number, source in enumerate(settings.sources(split), 1):
        name = source.name or source.paths[0].rstrip("/").rpartition("/")[2]
        if any(name == other.name for other in corpora):
            name = f"{name} ({number})"
        corpora.append(Corpus(key, find_files(source, key), settings.options(source, split), name))
    return corpora


def _choose_cache(cache_dir: str | None, output_dir: storage.Location, hosts: int) -> Cache:
    if cache_dir:
        return Cache.at(cache_dir)
    if storage.is_remote(output_dir):
        return Cache.at(str(output_dir.parent / "mlm_tpu_cache"))
    # The output folder is the one place that hosts are known to share.
    return replace(Cache.at(None), shared=output_dir / "cache" if hosts > 1 else None)
