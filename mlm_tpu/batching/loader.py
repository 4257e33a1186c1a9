"""From a planned batch to arrays."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.batching.buckets import choose_buckets
from mlm_tpu.batching.collate import Collate
from mlm_tpu.batching.examples import Examples, Pieces, Stream
from mlm_tpu.batching.packing import Bucket, Sizes
from mlm_tpu.batching.planner import Plan, Schedule
from mlm_tpu.batching.sampler import Deck, Mixture
from mlm_tpu.config.schema import BatchConfig
from mlm_tpu.store.token_store import Ints, Records
from mlm_tpu.tasks.hashing import Use, hashed
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import IGNORED, Objective

Arrays = dict[str, NDArray[np.int32]]
T = TypeVar("T")


@dataclass(frozen=True)
class Loader:
    examples: Examples
    objective: Objective
    schedule: Schedule
    collate: Collate | None = None

    @classmethod
    def of(
        cls,
        records: Records,
        objective: Objective,
        batch: BatchConfig,
        overlong: str,
        seed: int,
        buckets: list[Bucket] | None = None,
        shares: Callable[[list[int]], list[float] | None] = lambda tokens: None,
    ) -> "Loader":
        """`buckets` are those of a run that has started. `shares` weighs the sources, given the tokens of each."""
        sizes = Sizes(objective, batch.max_length)
        examples: Examples
        if batch.packing == "concat":
            examples = Stream(records, sizes.longest, objective.separator)
        else:
            examples = Pieces(records, sizes.longest, overlong)
        lengths, ends = examples.lengths, examples.source_ends
        weights = shares([int(part.sum()) for part in np.split(lengths, ends[:-1])])
        deck = Mixture(lengths, ends, weights, batch.tokens) if weights else Deck(lengths, batch.tokens)
        buckets = buckets or choose_buckets(deck.typical_histogram(), sizes, batch)
        return cls(examples, objective, Schedule(deck, sizes, buckets, seed, share_rows=batch.packing == "segments"))

    def of_source(self, number: int) -> "Loader | None":
        """One source's examples, corrupted as they are among the others, and in the same shapes."""
        start, end = np.append(0, self.examples.source_ends)[number : number + 2].tolist()
        if start == end:
            return None
        tokens = max(bucket.rows * bucket.length for bucket in self.schedule.buckets)
        return replace(self, schedule=self.schedule.of_part(Deck(self.examples.lengths[start:end], tokens, start)))

    def real_tokens(self, plan: Plan) -> int:
        return int(self.objective.sizes(self.examples.lengths[plan.examples])[0].sum())

    def empty(self, bucket: Bucket) -> Arrays:
        """A batch of padding alone, in this bucket's shapes."""
        return self.read(Plan(bucket, Ragged(np.zeros(bucket.rows, np.int64)), *np.zeros((2, 0), np.int64)))

    def batch(self, number: int, rows: Ints | None = None) -> Arrays:
        """All its rows, or these alone."""
        plan = self.schedule.plan(number)
        arrays = self.read(plan if rows is None else plan.select(rows))
        if self.collate:
            self.collate(arrays, self.schedule.seed, number + 1, np.arange(plan.bucket.rows) if rows is None else rows)
        return arrays

    def read(self, plan: Plan) -> Arrays:
        keys = hashed(Use.CORRUPTION, self.schedule.seed, plan.epochs, plan.examples)
        tokens = self.examples.read(plan.examples, keys)
        corrupted = self.objective.corrupt(tokens, Ragged(self.examples.lengths[plan.examples]), keys)

        inputs = _Placement(plan.rows, corrupted.inputs, plan.bucket.length)
        targets = _Placement(plan.rows, corrupted.targets, plan.bucket.targets)
        arrays = {"input_ids": inputs.lay(corrupted.input_ids, self.objective.pad_id), "segment_ids": inputs.segments()}
        if corrupted.target_positions is not None:
            arrays["positions"] = inputs.lay(corrupted.inputs.offsets)
            arrays["target_positions"] = targets.lay(
                corrupted.target_positions + corrupted.targets.spread(inputs.columns)
            )
        if corrupted.decoder_input_ids is not None:
            arrays["decoder_input_ids"] = targets.lay(corrupted.decoder_input_ids, self.objective.pad_id)
            arrays["decoder_segment_ids"] = targets.segments()
        return arrays | {"labels": targets.lay(corrupted.labels, IGNORED)}


class _Placement:
    """Where examples that lie end to end go in an array of [rows, width]."""

    def __init__(self, rows: Ragged, examples: Ragged, width: int) -> None:
        self._rows, self._examples = rows, examples
        used = Ragged(rows.sums(examples.lengths))
        self._is_used = np.arange(width) < used.lengths[:, None]
        self.columns: Ints = examples.starts - rows.spread(used.starts)

    def lay(self, values: NDArray[np.integer], padding: int = 0) -> NDArray[np.int32]:
        array = np.full(self._is_used.shape, padding, np.int32)
        array[self._is_used] = values
        return array

    def segments(self) -> NDArray[np.int32]:
        return self.lay(self._examples.spread(self._rows.offsets.astype(np.int32) + 1))


def prefetched(load: Callable[[int], T], numbers: Iterable[int], ahead: int = 4) -> Generator[T, None, None]:
    """`load` of each number in turn, worked out on another thread before it is asked for."""
    pending: deque[Future[T]] = deque()
    pool = ThreadPoolExecutor(1, thread_name_prefix="loader")
    try:
        for number in numbers:
            pending.append(pool.submit(load, number))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
