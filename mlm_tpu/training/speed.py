"""Throughput: tokens per second, MFU, and the share of the time that went to waiting for data."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from mlm_tpu.batching.packing import Bucket
from mlm_tpu.training.feeding import DeviceBatch


class Speedometer:
    """Padding counts neither as tokens nor as FLOPs. `peak_flops` is that of all devices, if it is known."""

    def __init__(self, row_flops: Callable[[Bucket], int], peak_flops: float | None) -> None:
        self._row_flops = row_flops
        self._peak_flops = peak_flops
        self._reset()

    def watch(self, batches: Iterable[DeviceBatch]) -> Iterator[DeviceBatch]:
        self._reset()
        asked_at = time.perf_counter()
        for batch in batches:
            self._seconds_waited += time.perf_counter() - asked_at
            self._tokens += batch.tokens
            self._flops += self._row_flops(batch.bucket) * batch.tokens / batch.bucket.length
            yield batch
            asked_at = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        paused_at = time.perf_counter()
        yield
        self._started_at += time.perf_counter() - paused_at

    def read(self) -> dict[str, float]:
        """The metrics since the last reading. The devices must have finished their steps."""
        seconds = time.perf_counter() - self._started_at
        metrics = {"tokens_per_second": self._tokens / seconds, "data_wait": self._seconds_waited / seconds}
        if self._peak_flops:
            metrics["mfu"] = self._flops / seconds / self._peak_flops
        self._reset()
        return metrics

    def _reset(self) -> None:
        self._started_at = time.perf_counter()
        self._seconds_waited = 0.0
        self._tokens = 0
        self._flops = 0.0
