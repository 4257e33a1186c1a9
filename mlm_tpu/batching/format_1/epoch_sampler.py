"""The default sampler of batch order 1: every example once per epoch, in windows that are stratified by length.

In order of length, every k-th example makes a stratum. Strata are alike in their lengths, and only a shuffle within
each length changes from one epoch to the next. Stored runs resume on this exact order, constants included.
"""

from typing import NamedTuple

import numpy as np

from mlm_tpu.batching.length_index import LengthIndex
from mlm_tpu.store.arrays import Ints

MIN_WINDOW_EXAMPLES = 262_144
MIN_WINDOW_BATCHES = 64  # A window's last batch is partly empty, so large batches need larger windows.


class WindowSample(NamedTuple):
    """A window's examples, in the order of their lengths in its histogram, and at random within a length."""

    examples: Ints
    epochs: Ints  # how often each has been seen before


def count_windows(lengths: Ints, batch_tokens: int) -> int:
    by_examples = len(lengths) // MIN_WINDOW_EXAMPLES
    by_batches = int(lengths.sum()) // batch_tokens // MIN_WINDOW_BATCHES
    return max(1, min(by_examples, by_batches))


class EpochSampler:
    """One stratum per window."""

    def __init__(self, lengths: Ints, batch_tokens: int, first_example: int = 0) -> None:
        self._index = LengthIndex(lengths, first_example)
        self.windows = count_windows(lengths, batch_tokens)
        self.epoch_histogram: list[float] = self._index.histogram.tolist()

    def window_histogram(self, window: int) -> Ints:
        ranks_left = self._index.ranks_by_length.ends - window
        examples_up_to_length = -(-ranks_left // self.windows)
        return np.diff(examples_up_to_length, prepend=0)

    def typical_histogram(self) -> list[int]:
        return (-(-self._index.histogram // self.windows)).tolist()

    def sample(self, seed: int, epoch: int, window: int) -> WindowSample:
        ranks = np.arange(window, self._index.size, self.windows)
        return WindowSample(self._index.examples_at(ranks, seed, epoch), np.full_like(ranks, epoch))

    def source_epochs(self, source: int) -> float:
        return 1.0
