"""The comparison's charts: one for each metric, with a curve for each run."""

from typing import NamedTuple

from mlm_tpu.config.sources import SPLITS
from mlm_tpu.tracking.charts import Chart, Curve, line_style, render_chart, render_grid
from mlm_tpu.tracking.compared_run import ComparedRun, ScoreKey, why_not_comparable
from mlm_tpu.tracking.curves import Point, XAxis, averaged, phase_ends, points_of
from mlm_tpu.tracking.page import render_note
from mlm_tpu.tracking.scores import VALIDATION_SCORES

MAX_POINTS = 200
_MAX_LINEAR_SPAN = 30  # One run that diverged would flatten the others' losses.
_LOSSES = ("loss", "generator_loss", "discriminator_loss")
_TRAIN_TITLES = {"lr": "Learning rate", "tokens_per_second": "Tokens per second, without padding"}


class _Unit(NamedTuple):
    label: str
    size: float = 1


def render_charts(runs: list[ComparedRun], axis: XAxis) -> str:
    unit = _unit(runs, axis)
    charts = [_chart(runs, key, axis, unit) for key in _metrics(runs)]
    charts = [chart for chart in charts if chart.curves]
    if not charts:
        return render_grid([render_note(f"No run has logged its {axis} yet.")], f"by-{axis}")
    positions = [x for chart in charts for curve in chart.curves for x, _ in curve.points]
    x_range = (min(positions), max(positions))
    return render_grid((render_chart(chart._replace(x_range=x_range)) for chart in charts), f"by-{axis}")


def _metrics(runs: list[ComparedRun]) -> list[ScoreKey]:
    evaluations = dict.fromkeys(line["split"] for run in runs for line in run.lines if line["split"] not in SPLITS)
    return [
        ScoreKey("train", "loss"),
        *(ScoreKey("validation", name) for name in (*_LOSSES, *VALIDATION_SCORES)),
        *(ScoreKey(name, "score") for name in evaluations),
        *(ScoreKey("train", name) for name in _TRAIN_TITLES),
    ]


def _unit(runs: list[ComparedRun], axis: XAxis) -> _Unit:
    if axis != "time":
        return _Unit(axis)
    seconds = [x for run in runs for x in run.step_converter.at(axis, [line["step"] for line in run.lines])]
    longest = max(seconds, default=0)
    for name, size in (("hours", 3600), ("minutes", 60)):
        if longest >= 3 * size:
            return _Unit(f"training time, in {name}", size)
    return _Unit("training time, in seconds")


def _chart(runs: list[ComparedRun], key: ScoreKey, axis: XAxis, unit: _Unit) -> Chart:
    curves = []
    drawn_runs = []
    for index, run in enumerate(runs):
        points = averaged(_points(run, key, axis, unit), MAX_POINTS)
        if points:
            ends = [x / unit.size for x in run.step_converter.at(axis, phase_ends(run.lines))]
            curves.append(Curve(run.name, points, line_style(index), phase_ends=ends, css_class=f"run-{index}"))
            drawn_runs.append(run)

    if key.split == "train" and key.name in _TRAIN_TITLES:
        return Chart(_TRAIN_TITLES[key.name], curves, unit.label, starts_at_zero=True, has_legend=False)

    title = f"{key.split.capitalize()} {key.name}" if key.split in SPLITS else f"Evaluation {key.split}"
    values = [y for curve in curves for _, y in curve.points]
    is_log = key.name in _LOSSES and bool(values) and 0 < min(values) < max(values) / _MAX_LINEAR_SPAN
    reasons = why_not_comparable(drawn_runs, key)
    return Chart(
        f"{title}, log scale" if is_log else title,
        curves,
        unit.label,
        is_log=is_log,
        has_legend=False,
        note=f"Not comparable: {', '.join(reason.cause for reason in reasons)}." if reasons else "",
    )


def _points(run: ComparedRun, key: ScoreKey, axis: XAxis, unit: _Unit) -> list[Point]:
    by_step = points_of(run.lines, key.split, key.name)
    positions = run.step_converter.at(axis, [step for step, _ in by_step])
    return [(x / unit.size, value) for x, (_, value) in zip(positions, by_step, strict=False)]
