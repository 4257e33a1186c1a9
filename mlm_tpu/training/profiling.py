"""A profiler trace of a few steps, for TensorBoard or XProf."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax

from mlm_tpu import console, storage


class Profiler:
    def __init__(self, steps: tuple[int, int] | None, folder: storage.Location) -> None:
        self._steps, self._folder = range(steps[0], steps[1] + 1) if steps else range(0), folder
        self._trace: ExitStack | None = None

    def before(self, step: int, state: Any) -> None:
        if (step in self._steps) == (self._trace is not None):
            return
        jax.block_until_ready(state)
        if self._trace:
            self.close()
        else:
            self._trace = ExitStack()
            self._trace.enter_context(self._tracing())

    def close(self) -> None:
        if self._trace:
            self._trace.close()
            self._trace = None

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as local:
            with jax.profiler.trace(local):
                yield
            for trace in Path(local).glob("plugins/profile/*"):
                storage.copy_files(trace, self._folder / "plugins" / "profile" / trace.name)
        console.say(f"The profile is in {self._folder}")
