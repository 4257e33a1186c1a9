"""How fast training goes, and where its time went."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mlm_tpu.batching.packing import Bucket
from mlm_tpu.training.programs import PlacedBatch


class Speedometer:
    """Only real tokens count, for the rate and for the FLOPs. `peak_flops` is that of all devices, if it is known."""

    def __init__(self, row_flops: Callable[[Bucket], int], peak_flops: float | None) -> None:
        self._row_flops, self._peak_flops = row_flops, peak_flops
        self._restart()

    def watch(self, batches: Iterator[PlacedBatch]) -> Iterator[PlacedBatch]:
        self._restart()
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            self._tokens += batch.tokens
            self._flops += self._row_flops(batch.bucket) * batch.tokens / batch.bucket.length
            yield batch
            asked = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def read(self) -> dict[str, float]:
        """Since the last reading. The devices must have finished their steps."""
        seconds = time.perf_counter() - self._since
        figures = {"tokens_per_second": self._tokens / seconds, "data_wait": self._waited / seconds}
        if self._peak_flops:
            figures["mfu"] = self._flops / seconds / self._peak_flops
        self._restart()
        return figures

    def _restart(self) -> None:
        self._since = time.perf_counter()
        self._tokens = self._flops = self._waited = 0.0
