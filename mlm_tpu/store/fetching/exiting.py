"""Giving up a read on a background thread once the process is exiting.

At exit, Python joins the threads of every executor. One that is reading a window would hold the process for minutes.
"""

import concurrent.futures.thread  # noqa: F401
import threading

from mlm_tpu.errors import Interrupted

_exiting = threading.Event()
# `atexit` runs only after the join. These hooks run in reverse order, and the import above has registered the join.
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]


def stop_if_exiting() -> None:
    if _exiting.is_set():
        raise Interrupted("Stopped while reading the token store.")
