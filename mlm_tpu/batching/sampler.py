"""Dealing examples into windows, like cards.

In order of length, every k-th example makes a hand. Hands are alike in their lengths, and only a shuffle within each
length changes from one epoch to the next.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np

from mlm_tpu.store.token_store import Ints
from mlm_tpu.tasks.hashing import Use, hashed, permute
from mlm_tpu.tasks.ragged import Ragged

WINDOW_EXAMPLES = 262_144
WINDOW_BATCHES = 64  # A window's last batch is partly empty, so large batches need larger windows.
ABSENT = -1
_WEIGHT_TOLERANCE = 0.005


def _window_count(lengths: Ints, batch_tokens: int) -> int:
    return max(1, min(len(lengths) // WINDOW_EXAMPLES, int(lengths.sum()) // batch_tokens // WINDOW_BATCHES))


class _Pile:
    """Examples in order of length. They are numbered from `first`."""

    def __init__(self, lengths: Ints, first: int) -> None:
        self.size, self.classes, self._first = len(lengths), Ragged(np.bincount(lengths)), first
        self._by_length = np.argsort(lengths.astype(np.min_scalar_type(lengths.max())), kind="stable")

    def lengths(self, places: Ints) -> Ints:
        return np.searchsorted(self.classes.ends, places, side="right")

    def draw(self, places: Ints, seed: int, epochs: int | Ints) -> Ints:
        lengths = self.lengths(places)
        keys = hashed(Use.RECORD_ORDER, seed, self._first, epochs, lengths)
        starts = self.classes.starts[lengths]
        return self._first + self._by_length[starts + permute(places - starts, self.classes.lengths[lengths], keys)]


class Deck:
    """Every example once an epoch, a hand to a window."""

    def __init__(self, lengths: Ints, batch_tokens: int, first: int = 0) -> None:
        self._pile, self.windows = _Pile(lengths, first), _window_count(lengths, batch_tokens)
        self.histogram: list[float] = self._pile.classes.lengths.tolist()

    def window_histogram(self, window: int) -> Ints:
        return np.diff(-(-(self._pile.classes.ends - window) // self.windows), prepend=0)

    def typical_histogram(self) -> list[int]:
        """Like any window's, but with every length that any window has."""
        return (-(-self._pile.classes.lengths // self.windows)).tolist()

    def deal(self, seed: int, epoch: int, window: int) -> tuple[Ints, Ints]:
        """The window's examples, by length and at random within a length, and the epoch of each."""
        places = np.arange(window, self._pile.size, self.windows)
        return self._pile.draw(places, seed, epoch), np.full_like(places, epoch)


class Mixture:
    """Sources in given shares of the tokens. An epoch has as many tokens as they have together.

    Each source is cut into so many hands, and gives every window its next few, so it runs through epochs of its own. A
    window has a slot for each card of a source's longest hand; another hand leaves a few slots short or empty.
    """

    def __init__(self, lengths: Ints, source_ends: Ints, shares: Sequence[float], batch_tokens: int) -> None:
        self.windows = _window_count(lengths, batch_tokens)
        self._sources: list[tuple[_Pile, int, int]] = []  # with its hands in a window, and in an epoch of its own
        self.source_epochs: list[float] = []  # in one epoch of the mixture
        histogram, slots = np.zeros(lengths.max() + 1), []
        for start, end, share in zip([0, *source_ends], source_ends, shares, strict=False):
            pile = _Pile(lengths[start:end], start)
            quota, hands = _ratio(share / sum(shares) * lengths.sum() / lengths[start:end].sum() / self.windows)
            self._sources.append((pile, quota, hands))
            self.source_epochs.append(self.windows * quota / hands)
            histogram[: len(pile.classes.lengths)] += pile.classes.lengths * self.source_epochs[-1]
            slots.append(np.tile(pile.lengths(np.arange(pile.size - 1, -1, -hands)), quota))
        self.histogram: list[float] = histogram.tolist()
        self._slots = np.concatenate(slots)

    def window_histogram(self, window: int) -> Ints:
        return np.bincount(self._slots)

    def typical_histogram(self) -> list[int]:
        return self.window_histogram(0).tolist()

    def deal(self, seed: int, epoch: int, window: int) -> tuple[Ints, Ints]:
        """As `Deck.deal`, by the lengths of the slots."""
        dealt = []
        for pile, quota, hands in self._sources:
            epochs, hand = np.divmod((epoch * self.windows + window) * quota + np.arange(quota)[:, None], hands)
            places = np.arange(pile.size - 1, -1, -hands) - hand
            places, epochs = places.ravel(), np.broadcast_to(epochs, places.shape).ravel()
            dealt.append([np.where(places < 0, ABSENT, pile.draw(np.maximum(places, 0), seed, epochs)), epochs])
        examples, epochs = np.concatenate(dealt, axis=1)[:, np.argsort(self._slots, kind="stable")]
        return examples, epochs


def _ratio(value: float) -> tuple[int, int]:
    """The simplest fraction that is near enough."""
    fractions = ((n, round(n / value)) if value < 1 else (round(n * value), n) for n in count(1))
    return next((above, below) for above, below in fractions if abs(above / below / value - 1) <= _WEIGHT_TOLERANCE)
