"""The stage that tokenizes the sources, or finds their token stores, and divides them into splits."""

from dataclasses import dataclass, replace

import numpy as np

from mlm_tpu import console
from mlm_tpu.batching.building import Mixing
from mlm_tpu.commands.stages.sources import DataSources
from mlm_tpu.config.sources import DataConfig
from mlm_tpu.errors import UserError
from mlm_tpu.store.format_1.builder import StoreBuilder
from mlm_tpu.store.format_1.splits import split_store
from mlm_tpu.store.format_1.token_store import Records, TokenStore
from mlm_tpu.tokenization import residues
from mlm_tpu.tokenization.tokenizer import Tokenizer

# By the format of the token store. A run keeps the one that it began with.
_STORE_BUILDERS = {1: StoreBuilder}


@dataclass(frozen=True)
class Split:
    name: str
    records: Records
    source_names: list[str]
    overlong: str  # what becomes of a record that is longer than a row
    mixing: Mixing | None = None  # None where each record is seen once per epoch


@dataclass(frozen=True)
class Dataset:
    splits: dict[str, Split]  # "train", and the others that there are
    withheld: int  # records that are left out of training for being too like the holdout
    duplicates: int
    holds_sequences: bool  # proteins or DNA, not text

    @property
    def train(self) -> Split:
        return self.splits["train"]


def prepare_dataset(settings: DataConfig, sources: DataSources, tokenizer: Tokenizer, store_format: int) -> Dataset:
    train_store = _open_store("train", sources, tokenizer, store_format)
    holdout = 0 if settings.validation else settings.holdout
    divided = split_store(train_store, holdout, deduplicate=settings.deduplicate)
    if not divided.train:
        raise UserError("Every record of data.train is a copy of a held-out one.\nAdd data, or set data.holdout=0.")

    holds_sequences = bool(tokenizer.residues) or residues.are_sequences(train_store.counts)
    overlong = _resolve_overlong(settings.overlong, holds_sequences)
    names = [corpus.name for corpus in sources.corpora["train"]]
    splits = {"train": Split("train", divided.train, names, overlong, _mixing(settings))}
    _check_every_source_trains(splits["train"])
    if divided.validation:
        splits["validation"] = Split("validation", divided.validation, names, overlong)
    for name in sources.corpora:
        if name != "train":
            splits[name] = _split_from_own_files(name, sources, tokenizer, store_format, overlong)
    return Dataset(splits, divided.withheld, divided.duplicates, holds_sequences)


def prepare_split(
    name: str, settings: DataConfig, sources: DataSources, tokenizer: Tokenizer, store_format: int
) -> Split:
    """One split alone. The training corpus is tokenized only if this split depends on it."""
    has_own_files = name != "train" and name in sources.corpora
    overlong_is_known = settings.overlong != "auto" or tokenizer.residues
    if has_own_files and overlong_is_known:
        overlong = _resolve_overlong(settings.overlong, holds_sequences=bool(tokenizer.residues))
        return _split_from_own_files(name, sources, tokenizer, store_format, overlong)

    needed = {split: corpora for split, corpora in sources.corpora.items() if split in ("train", name)}
    dataset = prepare_dataset(settings, replace(sources, corpora=needed), tokenizer, store_format)
    if name not in dataset.splits:
        raise UserError(f"There is no {name} split.\nName its files in data.{name}.")
    return dataset.splits[name]


def tokenize_share(sources: DataSources, tokenizer: Tokenizer, store_format: int, host: int, hosts: int) -> None:
    """Write one host's share of every token store."""
    for corpora in sources.corpora.values():
        for corpus in corpora:
            _STORE_BUILDERS[store_format](corpus, tokenizer, sources.cache).write_share(host, hosts)


def _check_every_source_trains(train: Split) -> None:
    """The holdout and deduplication work across sources, so one that repeats another can lose all its records."""
    sizes = np.diff(train.records.source_ends, prepend=0)
    for name, size in zip(train.source_names, sizes, strict=True):
        if size:
            continue
        problem = (
            f"The source {name} of data.train has no record left to train on: each is held out, or is a copy of "
            "one in another source.\nRemove the source, or check data.holdout, data.holdout_by and data.deduplicate."
        )
        if train.mixing:  # It cannot get its share.
            raise UserError(problem)
        console.warn(problem.replace("\n", " "))


def _open_store(split: str, sources: DataSources, tokenizer: Tokenizer, store_format: int) -> TokenStore:
    builders = [_STORE_BUILDERS[store_format](corpus, tokenizer, sources.cache) for corpus in sources.corpora[split]]
    store = TokenStore(*(builder.folder() for builder in builders))
    for corpus in sources.corpora[split]:
        corpus.require_unchanged()
    return store


def _split_from_own_files(
    name: str, sources: DataSources, tokenizer: Tokenizer, store_format: int, overlong: str
) -> Split:
    records = Records.whole(_open_store(name, sources, tokenizer, store_format))
    return Split(name, records, [corpus.name for corpus in sources.corpora[name]], overlong)


def _resolve_overlong(setting: str, holds_sequences: bool) -> str:
    if setting != "auto":
        return setting
    return "crop" if holds_sequences else "split"


def _mixing(settings: DataConfig) -> Mixing | None:
    weights = [source.weight or 0 for source in settings.sources("train")]
    is_mixture = len(weights) > 1 and (settings.temperature or any(weights))
    return Mixing(weights, settings.temperature) if is_mixture else None
