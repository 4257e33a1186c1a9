"""Preemption: SIGTERM and Ctrl-C, turned into a request to save and stop at the same step on every host."""

import os
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import NoReturn

import jax
from jax.experimental import multihost_utils

from mlm_tpu import console, signals
from mlm_tpu.errors import Interrupted


def stop_at_once_on_sigterm() -> AbstractContextManager[None]:
    """Outside the loop there is no progress to save, so SIGTERM need not wait for a step."""
    return _handling(signals.stop_at_once, signal.SIGTERM)


class StopRequest:
    def __init__(self) -> None:
        self._signal: int | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        with _handling(self._on_signal, signal.SIGTERM), _handling(self._on_signal, signal.SIGINT):
            yield

    def is_due(self, step: int) -> bool:
        """Whether to stop after this step. Every host must ask at every step."""
        if jax.distributed.is_initialized():
            return multihost_utils.reached_preemption_sync_point(step)
        return self._signal is not None

    def stop(self, message: str) -> NoReturn:
        if self._signal == signal.SIGINT:
            console.say(f"{message} Run the same command to resume.")
            raise KeyboardInterrupt
        raise Interrupted(message)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # Pressed twice: the user will not wait.
        self._signal = number
        if jax.distributed.is_initialized():
            os.kill(os.getpid(), signal.SIGTERM)  # JAX hears this one, and tells the other hosts.


def _handling(handler: signals.Handler, number: int) -> AbstractContextManager[None]:
    # In a cluster SIGTERM is JAX's, and a handler of ours would silently replace its own.
    is_handled_by_jax = number == signal.SIGTERM and jax.distributed.is_initialized()
    return nullcontext() if is_handled_by_jax else signals.handling(handler, number)
