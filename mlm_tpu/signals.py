"""Handling a signal for a while. It needs no JAX, so `prepare` can use it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from mlm_tpu.errors import Interrupted

Handler = Callable[[int, FrameType | None], None]


@contextmanager
def handling(handler: Handler, number: int) -> Iterator[None]:
    """Python lets only the main thread handle signals, so on any other this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if previous is None else previous)


def stop_at_once(number: int, frame: FrameType | None) -> NoReturn:
    """A handler of SIGTERM."""
    raise Interrupted("Stopped by SIGTERM.")
