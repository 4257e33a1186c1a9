"""Work on other threads: many requests at once, and results that are ready before they are needed."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_REQUEST_THREADS = 16


def map_in_threads(function: Callable[[Item], Result], items: Collection[Item]) -> list[Result]:
    """`function` of each item, for work that mostly waits. Of several errors, that of the first item is raised."""
    if len(items) < 2:
        return list(map(function, items))
    # Unlike an executor, this pool lets Ctrl-C through while a call is running.
    with ThreadPool(min(_REQUEST_THREADS, len(items))) as pool:
        return list(pool.imap(function, items))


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
