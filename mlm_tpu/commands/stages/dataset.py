"""The stage that makes a run's splits from its token stores."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from mlm_tpu import console
from mlm_tpu.batching.sampler import Mixing
from mlm_tpu.commands.stages.stores import Stores
from mlm_tpu.config.sources import DataConfig
from mlm_tpu.errors import UserError
from mlm_tpu.store.histograms import LengthHistogram
from mlm_tpu.store.statistics import count_leaked
from mlm_tpu.store.token_store import StoredSource, TokenStore
from mlm_tpu.tokenization import residues

_Split = TypeVar("_Split")


class MissingSplit(UserError):
    """The data has no split of this name."""


@dataclass(frozen=True)
class Split:
    name: str
    store: TokenStore  # A holdout has that of the training files.
    sources: list[StoredSource]
    source_names: list[str]
    overlong: str  # what becomes of a record that is longer than a row
    mixing: Mixing | None = None  # None where each record is seen once per epoch

    def histogram(self) -> LengthHistogram:
        return LengthHistogram.sum(source.histogram for source in self.sources)


@dataclass(frozen=True)
class Dataset:
    splits: dict[str, Split]  # "train", and the others that there are
    holds_sequences: bool  # proteins or DNA, not text
    leaked: int  # records of data.validation that data.train has too

    @property
    def train(self) -> Split:
        return self.splits["train"]


def prepare_dataset(stores: Stores) -> Dataset:
    inputs = stores.inputs
    splits = _prepare_splits(stores, inputs.sources.corpora)
    train_store = splits["train"].store
    leaked = 0
    if "validation" in inputs.sources.corpora:
        leaked = count_leaked(splits["validation"].store, train_store, inputs.sources.cache)
    return Dataset(splits, _holds_sequences(stores, train_store), leaked)


def prepare_split(stores: Stores, name: str) -> Split:
    """One split alone. The training corpus is tokenized only if this split depends on it."""
    inputs = stores.inputs
    setting = inputs.config.data.overlong
    has_own_files = name != "train" and name in inputs.sources.corpora
    overlong_is_known = setting != "auto" or inputs.tokenizer.residues
    if has_own_files and overlong_is_known:
        overlong = _resolve_overlong(setting, holds_sequences=bool(inputs.tokenizer.residues))
        return _split_from_own_files(stores, name, overlong)

    return pick_split(_prepare_splits(stores, [name] if has_own_files else []), name)


def pick_split(splits: dict[str, _Split], name: str) -> _Split:
    if name not in splits:
        raise MissingSplit(f"There is no {name} split.\nName its files in data.{name}.")
    return splits[name]


def _prepare_splits(stores: Stores, with_own_files: Iterable[str]) -> dict[str, Split]:
    """The training split, its holdout, and the named others."""
    settings = stores.inputs.config.data
    store = stores.open("train")
    if not any(source.blocks for source in store.kept):
        raise UserError("Every record of data.train is a copy of a held-out one.\nAdd data, or set data.holdout=0.")

    overlong = _resolve_overlong(settings.overlong, _holds_sequences(stores, store))
    names = _source_names(stores, "train")
    splits = {"train": Split("train", store, store.kept, names, overlong, _mixing(settings))}
    _check_every_source_trains(splits["train"])
    if store.held_out:
        splits["validation"] = Split("validation", store, store.held_out, names, overlong)
    for name in with_own_files:
        if name != "train":
            splits[name] = _split_from_own_files(stores, name, overlong)
    return splits


def _check_every_source_trains(train: Split) -> None:
    """The holdout and deduplication work across sources, so one that repeats another can lose all its records."""
    for name, source in zip(train.source_names, train.sources, strict=True):
        if source.blocks:
            continue
        problem = (
            f"The source {name} of data.train has no record left to train on: each is held out, or is a copy of "
            "one in another source.\nRemove the source, or check data.holdout, data.holdout_by and data.deduplicate."
        )
        if train.mixing:  # It cannot get its share.
            raise UserError(problem)
        console.warn(problem.replace("\n", " "))


def _split_from_own_files(stores: Stores, name: str, overlong: str) -> Split:
    store = stores.open(name)
    return Split(name, store, store.kept, _source_names(stores, name), overlong)


def _source_names(stores: Stores, split: str) -> list[str]:
    return [corpus.name for corpus in stores.inputs.sources.corpora[split]]


def _holds_sequences(stores: Stores, train_store: TokenStore) -> bool:
    return bool(stores.inputs.tokenizer.residues) or residues.are_sequences(train_store.counts)


def _resolve_overlong(setting: str, holds_sequences: bool) -> str:
    if setting != "auto":
        return setting
    return "crop" if holds_sequences else "split"


def _mixing(settings: DataConfig) -> Mixing | None:
    weights = [source.weight or 0 for source in settings.sources("train")]
    is_mixture = len(weights) > 1 and (settings.temperature or any(weights))
    return Mixing(weights, settings.temperature) if is_mixture else None
