"""What the training loop asks of a tracker: a place where metrics go."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Tracker(Protocol):
    def log(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        """A value may be None, NaN or infinite. A resumed run logs the steps after its checkpoint again."""

    def flush(self) -> None:
        """Called before a checkpoint is saved: the steps up to it will not be logged again."""

    def close(self) -> None: ...


class CompositeTracker:
    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self._trackers = trackers

    def log(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        for tracker in self._trackers:
            tracker.log(step, split, metrics)

    def flush(self) -> None:
        for tracker in self._trackers:
            tracker.flush()

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()
