"""What the planner asks of a sampler. A run's examples come in windows, and the sampler says which each has.

A histogram counts examples by length: `histogram[n]` have n tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mlm_tpu.batching.examples import ExampleReader
from mlm_tpu.store.arrays import Ints

ABSENT = -1  # in place of an index, where a window has fewer examples than its histogram says
_MIN_SHARE = 1e-9


@dataclass(frozen=True)
class Mixing:
    """How the sources of a mixture are weighed: by their sizes at a temperature, or else by given weights."""

    weights: Sequence[float]
    temperature: float | None = None

    def shares(self, source_tokens: list[int]) -> list[float]:
        weights = self.weights
        if self.temperature:
            weights = [(tokens / max(source_tokens)) ** (1 / self.temperature) for tokens in source_tokens]
        return [max(weight / sum(weights), _MIN_SHARE) for weight in weights]


class Sample(NamedTuple):
    """Some of a window's examples. Each field is [examples]."""

    indices: Ints  # in the window's reader
    ids: Ints  # An example's masks and crop come from a hash of its id and its epoch.
    epochs: Ints  # how often each has been seen before

    def select(self, which: Ints | slice) -> "Sample":
        return Sample(self.indices[which], self.ids[which], self.epochs[which])


class Window(Protocol):
    """The examples that are packed and shuffled together, with their tokens at hand."""

    @property
    def reader(self) -> ExampleReader: ...

    @property
    def histogram(self) -> Ints: ...

    @property
    def matches_histogram(self) -> bool:
        """If not, some examples are shorter than the histogram says, or absent. None is ever longer."""

    def sample(self, lengths: Ints, ranks: Ints) -> Sample:
        """Example number `rank`, in random order, of the `histogram[length]` that have each length."""


class Sampler(Protocol):
    """Windows are numbered from 0 through all epochs. Each is a pure function of the seed and the data."""

    @property
    def windows(self) -> int:
        """The number of windows in an epoch."""

    @property
    def is_periodic(self) -> bool:
        """Whether the windows have the same histograms in every epoch."""

    @property
    def holds_all_blocks(self) -> bool:
        """Whether every window has the same blocks, so that only the first has to wait for them."""

    @property
    def epoch_histogram(self) -> list[float]:
        """Of an average epoch."""

    def typical_histogram(self) -> list[int]:
        """Like any window's, but with the longest example that some window has. The buckets are chosen for it."""

    def window_histogram(self, window: int) -> Ints:
        """It reads no token."""

    def load(self, window: int) -> Window: ...

    def source_epochs(self, source: int) -> float:
        """How often a source is seen in one epoch."""

    def for_source(self, source: int) -> "Sampler | None":
        """One source's examples, once an epoch, with the ids that they have among the others. None if it has none."""
