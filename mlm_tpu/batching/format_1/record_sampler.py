"""Batch order 1 behind the `Sampler` protocol. All of a split's records are loaded at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlm_tpu.batching.examples import Cutter, ExampleReader
from mlm_tpu.batching.format_1.epoch_sampler import EpochSampler, WindowSample
from mlm_tpu.batching.format_1.mixture import MixtureSampler
from mlm_tpu.batching.sampler import Mixing, Sample
from mlm_tpu.store.arrays import Ints
from mlm_tpu.store.token_store import StoredSource


@dataclass(frozen=True)
class _Window:
    reader: ExampleReader
    histogram: Ints
    matches_histogram: bool
    _sample: WindowSample

    def sample(self, lengths: Ints, ranks: Ints) -> Sample:
        first_ranks = np.cumsum(self.histogram) - self.histogram
        places = first_ranks[lengths] + ranks
        examples = self._sample.examples[places]
        return Sample(indices=examples, ids=examples, epochs=self._sample.epochs[places])


@dataclass(frozen=True)
class RecordSampler:
    _reader: ExampleReader
    _order: EpochSampler | MixtureSampler
    _batch_tokens: int
    _seed: int
    is_periodic = True
    holds_all_blocks = True

    @classmethod
    def of(
        cls, sources: Sequence[StoredSource], cutter: Cutter, batch_tokens: int, mixing: Mixing | None, seed: int
    ) -> "RecordSampler":
        reader = cutter.cut([source.load(np.arange(source.blocks)) for source in sources])
        if mixing is None:
            return cls(reader, EpochSampler(reader.lengths, batch_tokens), batch_tokens, seed)
        lengths_by_source = np.split(reader.lengths, reader.group_ends[:-1])
        shares = mixing.shares([int(lengths.sum()) for lengths in lengths_by_source])
        return cls(reader, MixtureSampler(reader.lengths, reader.group_ends, shares, batch_tokens), batch_tokens, seed)

    @property
    def windows(self) -> int:
        return self._order.windows

    @property
    def epoch_histogram(self) -> list[float]:
        return self._order.epoch_histogram

    def typical_histogram(self) -> list[int]:
        return self._order.typical_histogram()

    def window_histogram(self, window: int) -> Ints:
        return self._order.window_histogram(window % self.windows)

    def load(self, window: int) -> _Window:
        sample = self._order.sample(self._seed, *divmod(window, self.windows))
        return _Window(self._reader, self.window_histogram(window), isinstance(self._order, EpochSampler), sample)

    def source_epochs(self, source: int) -> float:
        return self._order.source_epochs(source)

    def for_source(self, source: int) -> "RecordSampler | None":
        start, end = np.append(0, self._reader.group_ends)[source : source + 2].tolist()
        if start == end:
            return None
        return replace(self, _order=EpochSampler(self._reader.lengths[start:end], self._batch_tokens, start))
