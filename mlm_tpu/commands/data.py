"""A config's sources, for each split, and their tokens."""

from dataclasses import replace

from mlm_tpu import storage
from mlm_tpu.cache import Cache
from mlm_tpu.config.sources import DataConfig
from mlm_tpu.errors import UserError
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.sources import find_files
from mlm_tpu.store.builder import StoreBuilder
from mlm_tpu.store.token_store import TokenStore
from mlm_tpu.tokenization.tokenizer import Tokenizer

SPLITS = ("train", "validation", "test")


def corpora_of(settings: DataConfig, split: str, key: str | None = None) -> list[Corpus]:
    """`key` is what errors call the setting."""
    corpora: list[Corpus] = []
    key = key or f"data.{split}"
    for number, source in enumerate(settings.sources(split), 1):
        name = source.name or source.paths[0].rstrip("/").rpartition("/")[2]
        name += f" ({number})" * any(name == other.name for other in corpora)
        corpora.append(Corpus(key, find_files(source, key), settings.options(source, split), name))
    return corpora


class Data:
    def __init__(self, settings: DataConfig, output: storage.Location, hosts: int) -> None:
        self._settings, self.cache = settings, _cache(settings, output, hosts)
        self.corpora = {split: corpora for split in SPLITS if (corpora := corpora_of(settings, split))}

    def source_names(self, split: str) -> list[str]:
        return [corpus.name for corpus in self.corpora.get(split, self.corpora["train"])]

    def store(self, split: str, tokenizer: Tokenizer) -> TokenStore:
        return TokenStore(*(StoreBuilder(corpus, tokenizer, self.cache).folder() for corpus in self.corpora[split]))

    def tokenize_share(self, tokenizer: Tokenizer, host: int, hosts: int) -> None:
        for corpora in self.corpora.values():
            for corpus in corpora:
                StoreBuilder(corpus, tokenizer, self.cache).write_share(host, hosts)

    def shares(self, tokens: list[int]) -> list[float] | None:
        """Of the training sources, which have so many tokens. None where each record is seen once an epoch."""
        weights = [source.weight or 0 for source in self._settings.sources("train")]
        temperature = self._settings.temperature
        if len(weights) == 1 or not (temperature or any(weights)):
            return None
        if 0 in tokens:
            raise UserError(
                f"The source {self.source_names('train')[tokens.index(0)]} has no record left to train on: all are "
                "copies of another source's.\nRemove it from data.train."
            )
        if temperature:
            weights = [(count / max(tokens)) ** (1 / temperature) for count in tokens]
        return [max(weight / sum(weights), 1e-9) for weight in weights]


def _cache(settings: DataConfig, output: storage.Location, hosts: int) -> Cache:
    if settings.cache_dir:
        return Cache.at(settings.cache_dir)
    if storage.is_remote(output):
        return Cache.at(str(output.parent / "mlm_tpu_cache"))
    # The output folder is the one place that hosts are known to share.
    return replace(Cache.at(None), shared=output / "cache" if hosts > 1 else None)
