"""The tracker that writes metrics.jsonl, and reading that file."""

import json
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from mlm_tpu import console, storage
from mlm_tpu.config.sources import SPLITS
from mlm_tpu.config.values import MAX_COUNT
from mlm_tpu.storage import Location
from mlm_tpu.tracking.uploads import best_effort

MetricsLine = dict[str, Any]  # with "step" and "split", and "phase" if the run has phases
_UPLOAD_SECONDS = 60
_NOT_SCORES = ("step", "split", "phase", "targets")  # A count is no score.


class _Line(BaseModel, strict=True, extra="allow", allow_inf_nan=False):
    __pydantic_extra__: dict[str, float | None]

    step: Annotated[int, Field(ge=0, le=MAX_COUNT)]
    split: str  # or the name of one of `evaluations`
    phase: str | None = None

    @model_validator(mode="after")
    def _require_result(self) -> Self:
        result = "loss" if self.split in SPLITS else "score"
        if result not in self.__pydantic_extra__:
            raise ValueError(f"the line has no {result}")
        return self


def metrics_line(step: int, split: str, phase: str | None, metrics: Mapping[str, float | None]) -> MetricsLine:
    values = {name: _finite_or_none(value) for name, value in metrics.items()}
    return {"step": step, "split": split, **({"phase": phase} if phase else {}), **values}


def scores_of(line: MetricsLine) -> dict[str, float]:
    """The scores that a line of a split or an evaluation has a value for."""
    return {name: value for name, value in line.items() if name not in _NOT_SCORES and value is not None}


def read_metrics(path: Location) -> list[MetricsLine]:
    """The lines that are sound. Damaged ones are skipped, with a warning."""
    if not path.exists():
        return []
    *whole_lines, _ = path.read_bytes().split(b"\n")  # What follows the last line break was cut off as it was written.
    lines = []
    damaged = []
    for number, line in enumerate(whole_lines, 1):
        try:
            _Line.model_validate_json(line)
            lines.append(json.loads(line))
        except ValueError:
            if line.strip():
                damaged.append(number)
    if damaged:
        console.warn(f"{path} has {len(damaged):,} damaged line(s), which are skipped. The first is line {damaged[0]}.")
    return lines


class JsonlTracker:
    """Opened at the step that a run resumes from. The lines of later steps go, since those steps will run again.

    An object in a bucket cannot be appended to, so there the file is rewritten now and then.
    """

    def __init__(
        self, path: Location, resumed_step: int, phase_at: Callable[[int], str | None] = lambda step: None
    ) -> None:
        self._phase_at = phase_at
        self._path = path
        self._lines = [line for line in read_metrics(path) if line["step"] <= resumed_step]
        self._rewrite()

    def log(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        if split == "test":  # It is evaluated after the last checkpoint, and so perhaps for a second time.
            self._lines = [line for line in self._lines if (line["step"], line["split"]) != (step, split)]
            self._rewrite()
        line = metrics_line(step, split, self._phase_at(step), metrics)
        self._lines.append(line)
        if isinstance(self._path, Path):
            with self._path.open("a") as stream:
                stream.write(json.dumps(line) + "\n")
        elif time.monotonic() - self._rewritten_at > _UPLOAD_SECONDS:
            self._rewrite()

    def flush(self) -> None:
        if isinstance(self._path, Path):
            storage.sync(self._path)
        else:
            self._rewrite()

    def close(self) -> None:
        if storage.is_remote(self._path):
            self._rewrite()

    def _rewrite(self) -> None:
        with best_effort(self._path):
            storage.write_text(self._path, "".join(json.dumps(line) + "\n" for line in self._lines))
        self._rewritten_at = time.monotonic()


def _finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None
