"""Work that is done on background threads, before its result is needed."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], *, workers: int, ahead: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item in order, computed on `workers` threads before it is asked for.

    At most `ahead` calls are submitted beyond the one that is awaited. `items` is iterated on the consumer's thread.
    An error of `function` is raised to the consumer in place of that result. Closing the generator cancels the calls
    that have not started, and does not wait for those that are running.
    """
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="prefetch")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_background(function: Callable[[], Result]) -> Future[Result]:
    """Call `function` on a thread that, unlike a pool's, does not keep the process from ending."""
    future: Future[Result] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, name="prefetch", daemon=True).start()
    return future
