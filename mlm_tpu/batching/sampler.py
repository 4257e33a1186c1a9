"""What the planner asks of a sampler. An epoch is cut into windows, and the sampler says which examples each has."""

from typing import NamedTuple, Protocol

from mlm_tpu.store.arrays import Ints

ABSENT = -1  # in place of an example, where a window has fewer than its histogram says


class Sample(NamedTuple):
    """A window's examples, in the order of their lengths in its histogram, and at random within a length."""

    examples: Ints
    epochs: Ints  # how often each has been seen before


class Sampler(Protocol):
    """A histogram counts examples by length: `histogram[n]` have n tokens."""

    @property
    def windows(self) -> int:
        """The number of windows in an epoch."""

    @property
    def epoch_histogram(self) -> list[float]: ...

    def window_histogram(self, window: int) -> Ints:
        """The same in every epoch. No example that is sampled is longer than its place in the histogram."""

    def typical_histogram(self) -> list[int]:
        """Like any window's, but with every length that some window has. The buckets are chosen for it."""

    def sample(self, seed: int, epoch: int, window: int) -> Sample:
        """A pure function of its arguments."""

    def source_epochs(self, source: int) -> float:
        """How often a source is seen in one epoch."""
