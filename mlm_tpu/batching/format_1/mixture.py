"""The sampler of batch order 1 for a mixture: sources in given shares of the tokens.

An epoch has as many tokens as the sources have together. Each source is cut into strata, and gives every window its
next few, so it runs through epochs of its own. A window has a place for each example of a source's longest stratum;
another stratum leaves a few places short or empty. Stored runs resume on this exact order, constants included.
"""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from mlm_tpu.batching.format_1.epoch_sampler import WindowSample, count_windows
from mlm_tpu.batching.length_index import LengthIndex
from mlm_tpu.batching.sampler import ABSENT
from mlm_tpu.store.arrays import Ints

_SHARE_TOLERANCE = 0.005


class _MixedSource(NamedTuple):
    by_length: LengthIndex
    strata: int
    strata_per_window: int

    def longest_stratum(self) -> Ints:
        """Its ranks. Stratum n has the ranks that are n less."""
        return np.arange(self.by_length.size - 1, -1, -self.strata)


class MixtureSampler:
    def __init__(self, lengths: Ints, source_ends: Ints, shares: Sequence[float], batch_tokens: int) -> None:
        self.windows = count_windows(lengths, batch_tokens)
        self._sources: list[_MixedSource] = []
        source_starts = [0, *source_ends[:-1]]
        for start, end, share in zip(source_starts, source_ends, shares, strict=True):
            epochs_per_window = share / sum(shares) * lengths.sum() / lengths[start:end].sum() / self.windows
            strata_per_window, strata = _simplest_fraction(epochs_per_window)
            self._sources.append(_MixedSource(LengthIndex(lengths[start:end], start), strata, strata_per_window))

        epoch_histogram = np.zeros(lengths.max() + 1)
        place_lengths = []
        for number, source in enumerate(self._sources):
            histogram = source.by_length.histogram
            epoch_histogram[: len(histogram)] += histogram * self.source_epochs(number)
            stratum_lengths = source.by_length.lengths_at(source.longest_stratum())
            place_lengths.append(np.tile(stratum_lengths, source.strata_per_window))
        self.epoch_histogram: list[float] = epoch_histogram.tolist()
        self._window_histogram = np.bincount(np.concatenate(place_lengths))
        self._places_by_length = np.argsort(np.concatenate(place_lengths), kind="stable")

    def window_histogram(self, window: int) -> Ints:
        return self._window_histogram

    def typical_histogram(self) -> list[int]:
        return self._window_histogram.tolist()

    def sample(self, seed: int, epoch: int, window: int) -> WindowSample:
        windows_before = epoch * self.windows + window
        samples = [_sample_source(source, seed, windows_before) for source in self._sources]
        examples, epochs = np.concatenate(samples, axis=1)[:, self._places_by_length]
        return WindowSample(examples, epochs)

    def source_epochs(self, source: int) -> float:
        return self.windows * self._sources[source].strata_per_window / self._sources[source].strata


def _sample_source(source: _MixedSource, seed: int, windows_before: int) -> WindowSample:
    strata_before = windows_before * source.strata_per_window + np.arange(source.strata_per_window)
    stratum_epochs, strata = np.divmod(strata_before, source.strata)
    longest_stratum = source.longest_stratum()
    ranks = (longest_stratum - strata[:, None]).ravel()
    epochs = np.repeat(stratum_epochs, len(longest_stratum))
    examples = source.by_length.examples_at(np.maximum(ranks, 0), seed, epochs)
    return WindowSample(np.where(ranks < 0, ABSENT, examples), epochs)


def _simplest_fraction(value: float) -> tuple[int, int]:
    """The numerator and the denominator of the simplest fraction that is near enough."""
    fractions = ((n, round(n / value)) if value < 1 else (round(n * value), n) for n in count(1))
    return next(
        (numerator, denominator)
        for numerator, denominator in fractions
        if abs(numerator / denominator / value - 1) <= _SHARE_TOLERANCE
    )
