"""One compiled program for each bucket, made before the first step, and the batches to feed them."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from mlm_tpu import console
from mlm_tpu.batching.loader import Loader, prefetched
from mlm_tpu.batching.packing import Bucket
from mlm_tpu.distributed import memory
from mlm_tpu.errors import UserError
from mlm_tpu.training.compiling import Fitter, Program
from mlm_tpu.training.step import Batch

_TRAIN_STEP = "train_step", "(_fun)"  # The second is what JAX calls anything under pmap.


class PlacedBatch(NamedTuple):
    bucket: Bucket
    arrays: Batch
    tokens: int  # real input tokens, over all hosts


class Programs:
    """`step(carried, arrays)` for every bucket that `loader` uses. A compiled program refuses any other shape."""

    def __init__(self, fitter: Fitter, loader: Loader, title: str) -> None:
        self.loader, self._placement, self.limit = loader, fitter.placement, fitter.limit
        self.by_bucket: dict[Bucket, Program] = {}
        buckets = list(loader.schedule.batches_by_bucket)
        for number, bucket in enumerate(reversed(buckets), 1):  # The longest needs most memory.
            with console.progress_bar(f"Compiling {title}, bucket {number} of {len(buckets)} (length {bucket.length})"):
                self.by_bucket[bucket] = fitter.fit(bucket, loader.empty(bucket))

    @property
    def passes(self) -> int:
        return max(program.passes for program in self.by_bucket.values())

    def fits(self, bucket: Bucket) -> bool:
        return self.by_bucket[bucket].compiled is not None and self.by_bucket[bucket].bytes <= self.limit

    def that_fit(self) -> "Programs":
        if too_large := [program.bytes for bucket, program in self.by_bucket.items() if not self.fits(bucket)]:
            raise UserError(memory.shortage(max(too_large), self.limit))
        return self

    def __call__(self, carried: Any, batch: PlacedBatch) -> Any:
        return self.by_bucket[batch.bucket].compiled(carried, batch.arrays)

    def batches(self, loader: Loader, numbers: Iterable[int]) -> Generator[PlacedBatch, None, None]:
        def load(number: int) -> PlacedBatch:
            plan = loader.schedule.plan(number)
            grid = self.by_bucket[plan.bucket].grid
            own = loader.batch(number, self._placement.own_rows(grid).ravel())
            return PlacedBatch(plan.bucket, self._placement.put_batch(own, grid), loader.real_tokens(plan))

        return prefetched(load, numbers)


@contextmanager
def compilations(names: tuple[str, ...] = _TRAIN_STEP) -> Iterator[list[float]]:
    """Collects the seconds of each compilation that JAX reports for these functions, cached ones included."""
    seconds: list[float] = []

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        is_compilation = event == "/jax/core/compile/backend_compile_duration"
        if is_compilation and any(name in details.get("fun_name", "") for name in names):
            seconds.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
