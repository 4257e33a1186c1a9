"""What every command makes of a config: the tokenizer, the model's spec, the splits and their batches."""

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mlm_tpu import storage
from mlm_tpu.batching.collate import Collate
from mlm_tpu.batching.loader import Loader
from mlm_tpu.batching.packing import Bucket
from mlm_tpu.commands.changes import changes, run_changes
from mlm_tpu.commands.data import Data
from mlm_tpu.commands.resolving import resolve, with_rate_schedule
from mlm_tpu.commands.tokenizing import configured_tokenizer
from mlm_tpu.config.schema import BatchConfig, Config
from mlm_tpu.errors import UserError
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.readers.fingerprints import fingerprint
from mlm_tpu.readers.hooks import Hook
from mlm_tpu.runs.folder import Manifest, Run
from mlm_tpu.store.splits import Splits, split_store
from mlm_tpu.store.token_store import Records
from mlm_tpu.tasks.masked_lm import MaskedLM
from mlm_tpu.tasks.span_corruption import SpanCorruption
from mlm_tpu.tasks.task import Objective, exact
from mlm_tpu.tokenization import residues
from mlm_tpu.tokenization.loading import load_tokenizer
from mlm_tpu.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from mlm_tpu.hf.importing import Pretrained

_EVALUATION_SEED = 0  # Not the run's, so that runs with different seeds are scored on the same blanks.


class Job:
    """Each part is made when it is first asked for. With `earlier`, the run's own tokenizer and shapes are kept."""

    def __init__(self, config: Config, earlier: Manifest | None = None, *, hosts: int = 1) -> None:
        self.run, self.earlier = Run(config.output_dir), earlier
        self.data = Data(config.data, self.run.folder, hosts)
        self._init_from = config.model.init_from
        self._loaded: ModelSpec | None = None
        if self._init_from:
            resumes = earlier and earlier.config.model.init_from == self._init_from
            self._loaded = earlier.spec if earlier and resumes else self.pretrained.spec
        self.config = resolve(config, self._loaded)
        if self._loaded and 0 < self._loaded.max_length < config.batch.max_length:
            raise UserError(
                f"batch.max_length is {config.batch.max_length}, but model.init_from has positions for "
                f"{self._loaded.max_length} tokens.\nSet batch.max_length to {self._loaded.max_length} or less."
            )

    @classmethod
    def for_reading(cls, config: Config) -> "Job":
        """Of the run in `output_dir` if this config is its config, else of a run that is yet to start."""
        job = cls(config, Run(config.output_dir).manifest())
        return cls(config) if job.differences() else job

    def differences(self) -> list[str]:
        """What makes this another run than the earlier one."""
        if not self.earlier:
            return []
        return run_changes(self.earlier, self.config, self.fingerprints) or self._tokenizer_change(self.earlier.config)

    def model_differences(self) -> list[str]:
        """What makes this another model than the earlier one."""
        if not self.earlier:
            return []
        before = self.earlier.config
        return changes(before, self.config, ("model.", "tokenizer.")) or self._tokenizer_change(before)

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        found = {split: fingerprint(corpora, self.data.cache) for split, corpora in self.data.corpora.items()}
        return found | ({"collate": self._collate_hook.fingerprint} if self._collate_hook else {})

    @cached_property
    def pretrained(self) -> "Pretrained":
        from mlm_tpu.hf.importing import Pretrained  # It brings in JAX, which preparing data can do without.

        return Pretrained(str(self._init_from))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.open(self.run.tokenizer) if self.earlier else configured_tokenizer(self.config, self.data)

    @cached_property
    def objective(self) -> Objective:
        if self.config.model.arch == "t5":
            return SpanCorruption(self.tokenizer, self.config.objective, self.config.batch.max_length)
        return MaskedLM(self.tokenizer, self.config.objective)

    @cached_property
    def spec(self) -> ModelSpec:
        if self.earlier:
            return self.earlier.spec
        size, pad_id = self.tokenizer.size, self.objective.pad_id
        if not self._loaded:
            return ModelSpec.of(
                self.config.model,
                size,
                pad_id,
                self.config.batch.max_length,
                self.tokenizer.special_token_id("mask_token"),
            )
        if self.config.model.resize_vocab:
            from mlm_tpu.hf.resizing import resized_spec

            return resized_spec(self._loaded, self.tokenizer, pad_id)
        if self._loaded.vocab_size < size:
            raise UserError(
                f"model.init_from has {self._loaded.vocab_size:,} embedding rows, but the tokenizer has {size:,} "
                "tokens.\nUse the model's own tokenizer, or set model.resize_vocab=true to add "
                f"{size - self._loaded.vocab_size:,} rows."
            )
        if self._loaded.pad_id != pad_id:
            raise UserError(
                f"model.init_from pads with id {self._loaded.pad_id}, but the tokenizer with {pad_id}.\n"
                "Use the model's own tokenizer, or set model.resize_vocab=true to match the tokens by name."
            )
        return self._loaded

    def loaded_weights(self) -> dict[str, Any]:
        """Those of `model.init_from`, for this job's tokenizer."""
        from mlm_tpu.hf.resizing import resized_weights

        loaded = self.pretrained
        if not self.config.model.resize_vocab:
            return loaded.weights()
        known = load_tokenizer(loaded.source, "model.init_from")
        return resized_weights(loaded.weights(), loaded.spec, self.spec, known, self.tokenizer)

    def records(self, split: str) -> Records | None:
        if split != "train" and split in self.data.corpora:
            return self._given_splits[split]
        return {"train": self.train_records, "validation": self.division.validation}.get(split)

    @cached_property
    def division(self) -> Splits:
        data, store = self.config.data, self.data.store("train", self.tokenizer)
        division = split_store(store, 0 if data.validation else data.holdout, deduplicate=data.deduplicate)
        if not division.train:
            raise UserError("Every record of data.train is a copy of a held-out one.\nAdd data, or set data.holdout=0.")
        return division

    @property
    def train_records(self) -> Records:
        return self.division.train

    @cached_property
    def holds_sequences(self) -> bool:
        return bool(self.tokenizer.residues) or residues.are_sequences(self.train_records.store.counts)

    @property
    def overlong(self) -> str:
        given = self.config.data.overlong
        return ("crop" if self.holds_sequences else "split") if given == "auto" else given

    @cached_property
    def train_loader(self) -> Loader:
        return self._loader(
            "train", self.train_records, self.config.batch, self.earlier.buckets if self.earlier else None
        )

    def loader(self, split: str, batch: BatchConfig | None = None) -> Loader:
        """`batch` stands in for the config's own."""
        if split == "train" and batch is None:
            return self.train_loader
        records = self.records(split)
        if records is None:
            raise UserError(f"There is no {split} split.\nName its files in data.{split}.")
        if batch is None:
            batch = self.config.batch
            if batch.packing == "segments":  # Full rows either way, and one program less to compile for each bucket.
                batch = batch.model_copy(update={"buckets": (batch.max_length,)})
        return self._loader(split, records, batch)

    @cached_property
    def steps(self) -> int:
        train = self.config.train
        return train.steps or max(math.ceil(exact(train.epochs or 0) * self.train_loader.schedule.epoch_steps), 1)

    @cached_property
    def manifest(self) -> Manifest:
        """Everything checked, and the stores written."""
        spec = self.spec
        for split in self.data.corpora:
            self.records(split)
        config = with_rate_schedule(self.config, self.steps, self.earlier.config if self.earlier else None)
        return Manifest(config, self.fingerprints, spec, self.train_loader.schedule.buckets)

    def _loader(self, split: str, records: Records, batch: BatchConfig, buckets: list[Bucket] | None = None) -> Loader:
        if split == "train":
            loader = Loader.of(
                records, self.objective, batch, self.overlong, self.config.seed, buckets, self.data.shares
            )
        else:
            loader = Loader.of(records, self.objective, batch, self.overlong, _EVALUATION_SEED)
        return replace(loader, collate=Collate(self._collate_hook, self.tokenizer) if self._collate_hook else None)

    @cached_property
    def _given_splits(self) -> dict[str, Records]:
        """Validation and test, where they have files of their own."""
        splits = [split for split in self.data.corpora if split != "train"]
        return {split: Records.whole(self.data.store(split, self.tokenizer)) for split in splits}

    @cached_property
    def _collate_hook(self) -> Hook | None:
        return Hook("objective.collate", self.config.objective.collate) if self.config.objective.collate else None

    def _tokenizer_change(self, before: Config) -> list[str]:
        source = self.config.tokenizer.source
        # A Hub name that has not changed is not fetched again, so a run resumes without the network.
        if source == before.tokenizer.source and not (source and storage.locate(source).exists()):
            return []
        is_same = configured_tokenizer(self.config, self.data).fingerprint == self.tokenizer.fingerprint
        return [] if is_same else ["tokenizer.source gives another tokenizer than it did"]
