"""Running tasks in local worker processes.

loky starts each as a new interpreter, which neither forks a process that has JAX nor runs the user's script again.
This module imports little, so that a worker ignores Ctrl-C soon after it starts.
"""

import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import loky
from loky.process_executor import TerminatedWorkerError

from mlm_tpu.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")
Report = Callable[[int], None]

_POLL_SECONDS = 0.02
# loky would warn of a leak, and replace the worker, when one long record has taken more memory than the earlier ones.
_NO_LEAK_CHECK = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}

# In a worker
_to_parent: Connection
_function: Callable[[Any, Report], Any]  # It may be large, so it is sent once, and not with each item.


def map_in_processes(
    function: Callable[[Item, Report], Result],
    items: Sequence[Item],
    *,
    processes: int,
    environment: Mapping[str, str],
    on_progress: Callable[[int, int], None],
) -> list[Result]:
    """`function(item, report)` of each item. Of several errors, that of the first item is raised.

    When the call for item i says `report(amount)`, this process soon calls `on_progress(i, amount)`.
    """
    parent_end, worker_end = Pipe()
    executor = loky.ProcessPoolExecutor(
        processes, initializer=_start_worker, initargs=(worker_end, function), env=_NO_LEAK_CHECK | dict(environment)
    )

    def await_result(future: Future[Result]) -> Result:
        while not future.done():
            if parent_end.poll(_POLL_SECONDS):
                on_progress(*parent_end.recv())
        return future.result()

    with parent_end, worker_end:
        try:
            futures = [executor.submit(_run_task, item, index) for index, item in enumerate(items)]
            return list(map(await_result, futures))
        except TerminatedWorkerError:
            raise UserError(
                "A worker process was killed, perhaps for lack of memory.\n"
                "Run `mlm-tpu prepare` with fewer --workers. It resumes where this stopped."
            ) from None
        finally:
            executor.shutdown(kill_workers=True)


def _start_worker(to_parent: Connection, function: Callable[[Any, Report], Any]) -> None:
    global _to_parent, _function
    _to_parent = to_parent
    _function = function
    # The parent gets these too, decides what they mean, and ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """The parent never writes, so reading returns only when its end is closed, be that by SIGKILL."""
    with suppress(EOFError, ConnectionError):
        _to_parent.recv()
    os._exit(1)


def _run_task(item: Any, index: int) -> Any:
    # So short a message is one write, which no other worker's can split.
    return _function(item, lambda amount: _to_parent.send((index, amount)))
