"""From the lines of metrics.jsonl to curves: a metric's points, and the tokens and the training time at any step."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from mlm_tpu.tracking.jsonl import MetricsLine

Point = tuple[float, float]
XAxis = Literal["step", "tokens", "time"]


def points_of(lines: list[MetricsLine], split: str, name: str) -> list[Point]:
    """The steps at which a metric has a value, each with that value."""
    return [(line["step"], line[name]) for line in lines if line["split"] == split and line.get(name) is not None]


def phase_ends(lines: list[MetricsLine]) -> list[int]:
    """The last step of each phase that another follows."""
    last_steps = {line.get("phase"): line["step"] for line in lines if line["split"] == "train"}
    return list(last_steps.values())[:-1]


def thinned(points: list[Point], most: int) -> list[Point]:
    """Every nth point, counted from the end so that the last step is shown."""
    stride = len(points) // most + 1
    return points[::-stride][::-1]


def averaged(points: list[Point], most: int) -> list[Point]:
    """The means of neighbouring points, if there are more than `most`."""
    if len(points) <= most:
        return points
    means = (group.mean(axis=0) for group in np.array_split(np.array(points, float), most))
    return [(x, y) for x, y in means]


class StepConverter:
    """A run's tokens and training time in seconds by step, from its train lines.

    A line's `tokens_per_second` is that of the steps since the line before, so their tokens tell how long they took.
    A branch begins at its parent's `first_step` and `first_tokens`, and its time begins at 0.
    """

    def __init__(self, lines: list[MetricsLine], first_step: int = 0, first_tokens: float = 0) -> None:
        tokens_by_step = dict(points_of(lines, "train", "tokens"))
        speed_by_step = dict(points_of(lines, "train", "tokens_per_second"))
        self._tokens: list[Point] = [(first_step, first_tokens)]
        self._seconds: list[Point] = [(first_step, 0)]
        timed_tokens = first_tokens
        seconds = 0.0
        for step, tokens in sorted(tokens_by_step.items()):
            if step <= first_step:
                continue
            self._tokens.append((step, tokens))
            speed = speed_by_step.get(step, 0)
            if speed > 0:
                seconds += max(tokens - timed_tokens, 0) / speed
                timed_tokens = tokens
                self._seconds.append((step, seconds))

    def at(self, axis: XAxis, steps: Sequence[float]) -> list[float]:
        """The x of each step. Empty if no train line tells."""
        if axis == "step":
            return list(steps)
        return _interpolate(self._tokens if axis == "tokens" else self._seconds, steps)


def _interpolate(known: list[Point], steps: Sequence[float]) -> list[float]:
    """Linearly. A validation may come after the last train line, so the last slope goes on."""
    if len(known) < 2:
        return []
    known_steps, values = np.array(known, float).T
    last_slope = (values[-1] - values[-2]) / (known_steps[-1] - known_steps[-2])
    steps_beyond = np.maximum(np.array(steps, float) - known_steps[-1], 0)
    return list(np.interp(steps, known_steps, values) + last_slope * steps_beyond)
