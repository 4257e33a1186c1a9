"""The stage that finds each split's files, and the cache for what is made from them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from mlm_tpu import console, storage
from mlm_tpu.cache import Cache
from mlm_tpu.config.sources import DataConfig, Source
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.hub import Hub
from mlm_tpu.readers.outputs import Outputs
from mlm_tpu.readers.sources import Listing, list_source


@dataclass(frozen=True)
class DataSources:
    corpora: dict[str, list[Corpus]]  # one for each source, by the splits that have files of their own
    cache: Cache


@dataclass(frozen=True)
class FoundSplit:
    """A split's corpora, and what the user should be told about them."""

    corpora: list[Corpus]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def announce(self) -> None:
        for note in self.notes:
            console.say(note)
        for warning in self.warnings:
            console.warn(warning)


def find_split(
    settings: DataConfig,
    split: str,
    outputs: Outputs,
    key: str | None = None,
    list_files: Callable[[Source, str, Outputs, Hub], Listing] = list_source,
    hub: Hub | None = None,
) -> FoundSplit:
    """`key` is what errors call the setting. `hub` has the commits of a run."""
    key = key or f"data.{split}"
    hub = hub or Hub(Cache.at(None))
    found = FoundSplit([])
    for number, source in enumerate(settings.sources(split), 1):
        name = source.name or source.paths[0].rstrip("/").rpartition("/")[2]
        if any(name == other.name for other in found.corpora):
            name = f"{name} ({number})"
        listing = list_files(source, key, outputs, hub)
        found.corpora.append(Corpus(key, listing.files, settings.options(source, split), name))
        found.notes.extend(listing.notes)
        found.warnings.extend(listing.warnings)
    return found


def find_corpora(settings: DataConfig, split: str, key: str | None = None) -> list[Corpus]:
    """The corpora for a command that has no run."""
    found = find_split(settings, split, Outputs(caches=[Cache.at(None).root]), key)
    found.announce()
    return found.corpora


def find_outputs(output_dir: storage.Location, cache: Cache) -> Outputs:
    """What a run writes, which is never data."""
    return Outputs(output_dir, [cache.root, cache.shared] if cache.shared else [cache.root])


def choose_cache(cache_dir: str | None, output_dir: storage.Location, hosts: int = 1) -> Cache:
    if cache_dir:
        return Cache.at(cache_dir)
    if storage.is_remote(output_dir):
        return Cache.at(str(output_dir.parent / "mlm_tpu_cache"))
    # The output folder is the one place that hosts are known to share.
    return replace(Cache.at(None), shared=output_dir / "cache" if hosts > 1 else None)
