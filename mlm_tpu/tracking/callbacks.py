"""The tracker that hands each metrics line to the user's callbacks."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mlm_tpu.tracking.jsonl import MetricsLine, metrics_line

Callback = Callable[[MetricsLine], object]


class CallbackTracker:
    """Only True asks to stop: a callback such as `file.write` returns a number that means nothing.

    An exception stops the run too, and is kept until that step is saved.
    """

    def __init__(self, callbacks: Sequence[Callback], phase_at: Callable[[int], str | None]) -> None:
        self._callbacks = callbacks
        self._phase_at = phase_at
        self.wants_to_stop = False
        self.error: Exception | None = None

    def log(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        if self.error:
            return
        try:
            self._call_all(step, split, metrics)
        except Exception as error:
            self.error = error
            self.wants_to_stop = True

    def _call_all(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        for callback in self._callbacks:
            result = callback(metrics_line(step, split, self._phase_at(step), metrics))  # Each may change its own.
            if isinstance(result, bool | np.bool) and result:
                self.wants_to_stop = True

    def flush(self) -> None:
        """Nothing is buffered."""

    def close(self) -> None:
        """Nothing is open."""
