"""What the training loop asks of a tracker: a place where metrics go."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

from mlm_tpu import console
from mlm_tpu.errors import Interrupted, first_line
from mlm_tpu.storage_errors import StorageUnavailable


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


class OptionalTracker:
    """A tracker that training can do without. Its first failure, in opening too, is a warning, and ends its use."""

    def __init__(self, name: str, open_tracker: Callable[[], Tracker]) -> None:
        self._name = name
        self._tracker: Tracker | None = None
        self._has_failed = False
        with self._surviving_failure():
            self._tracker = open_tracker()

    def log(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        if self._tracker and not self._has_failed:
            with self._surviving_failure():
                self._tracker.log(step, split, metrics)

    def flush(self) -> None:
        if self._tracker and not self._has_failed:
            with self._surviving_failure():
                self._tracker.flush()

    def close(self) -> None:
        if self._tracker:
            with self._surviving_failure():
                self._tracker.close()

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Another library may raise anything.
            is_signal = isinstance(error, Interrupted) and not isinstance(error, StorageUnavailable)
            if is_signal:
                raise
            if not self._has_failed:
                console.warn(
                    f"{self._name} has failed, and the run goes on without it: {first_line(error)} "
                    "metrics.jsonl still gets every line."
                )
            self._has_failed = True
