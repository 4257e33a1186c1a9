"""A run's curves: metrics.jsonl and TensorBoard."""

import json
import math
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from mlm_tpu import storage
from mlm_tpu.storage import Location
from mlm_tpu.tracking.tensorboard import Events

Line = dict[str, Any]
_UPLOAD_SECONDS = 60


def read_metrics(path: Location) -> list[Line]:
    # Whatever follows the last line break was cut off as it was written.
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1] if line] if path.exists() else []


def loss_at(lines: list[Line], step: int, split: str) -> float | None:
    return next((line["loss"] for line in lines if (line["step"], line["split"]) == (step, split)), None)


class Metrics:
    """Opened at the step that a run carries on from. Lines of later steps go, since those steps will run again.

    A bucket's objects cannot be appended to, so there both files are written anew now and then.
    """

    def __init__(self, path: Location, tensorboard: Location, step: int) -> None:
        self._path, self._tensorboard = path, tensorboard
        self._lines = [line for line in read_metrics(path) if line["step"] <= step]
        self._rewrite()
        self._events = tensorboard if isinstance(tensorboard, Path) else Path(tempfile.mkdtemp())
        self._board = Events(self._events, step)

    def record(self, step: int, split: str, figures: dict[str, float]) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        self._board.record(step, {f"{split}/{name}": value for name, value in finite.items()})
        if split == "test":  # Evaluated after the last checkpoint, and so perhaps for a second time.
            self._lines = [old for old in self._lines if (old["step"], old["split"]) != (step, split)]
            self._rewrite()
        self._lines.append({"step": step, "split": split} | dict.fromkeys(figures) | finite)  # JSON has no NaN.
        if isinstance(self._path, Path):
            with self._path.open("a") as stream:
                stream.write(json.dumps(self._lines[-1]) + "\n")
        elif time.monotonic() - self._rewritten > _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Before a checkpoint: the steps up to it will not be logged again."""
        if isinstance(self._path, Path):
            storage.sync(self._path)
        else:
            self._rewrite()
            storage.copy_files(self._events, self._tensorboard)

    def close(self) -> None:
        if storage.is_remote(self._path):
            self.flush()
            shutil.rmtree(self._events)

    def _rewrite(self) -> None:
        storage.write_text(self._path, "".join(json.dumps(line) + "\n" for line in self._lines))
        self._rewritten = time.monotonic()
