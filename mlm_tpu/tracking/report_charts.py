"""The charts of one run's report."""

import re
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from mlm_tpu.config.sources import SPLITS
from mlm_tpu.tracking.charts import (
    Chart,
    Curve,
    LineStyle,
    line_style,
    render_chart,
    render_grid,
    render_length_histogram,
)
from mlm_tpu.tracking.curves import phase_ends, points_of, thinned
from mlm_tpu.tracking.jsonl import MetricsLine
from mlm_tpu.tracking.scores import VALIDATION_SCORES

_MAX_POINTS = 1500
_MAX_POINTS_PER_LAYER = 300
_NORM_TITLES = {"grad_norm/": "Gradient norms", "weight_norm/": "Weight norms"}
_NAMED_PART_COLORS = ("#d62728", "#ff7f0e", "#e377c2", "#8c564b", "#000000", "#7f7f7f")  # none of which viridis has


def render_charts(lines: list[MetricsLine], overview: dict[str, Any] | None) -> str:
    charts = [
        _loss_chart(lines, overview["unigram_entropy"] if overview else None),
        *_score_charts(lines),
        _train_chart(lines, "lr", "Learning rate"),
        _train_chart(lines, "tokens_per_second", "Tokens per second, without padding"),
        *_norm_charts(lines),
    ]
    steps = [line["step"] for line in lines]
    step_range = (min(steps), max(steps)) if steps else None
    figures = [render_chart(chart._replace(x_range=step_range, phase_ends=phase_ends(lines))) for chart in charts]
    if overview:
        title = f"Examples by length; packing efficiency {overview['fill']:.1%}"
        figures.append(render_length_histogram(title, overview["input_lengths"], overview["buckets"]))
    return render_grid(figures)


def _loss_chart(lines: list[MetricsLine], unigram_entropy: float | None) -> Chart:
    names = dict.fromkeys(name for line in lines for name in line if not name.startswith(tuple(_NORM_TITLES)))
    metrics = [("train", "train", "loss")]
    metrics += [
        (name.replace("loss", "validation", 1), "validation", name) for name in names if name.startswith("loss")
    ]
    metrics += [(name, "train", name) for name in names if name.endswith("_loss")]  # a loss's terms
    curves = _curves(lines, metrics)
    if unigram_entropy is None:
        return Chart("Loss", curves)
    return Chart("Loss, in nats per target", curves, baseline=("unigram entropy", unigram_entropy))


def _score_charts(lines: list[MetricsLine]) -> list[Chart]:
    evaluations = dict.fromkeys(line["split"] for line in lines if line["split"] not in SPLITS)
    charts = [
        Chart("Validation scores", _curves(lines, [(name, "validation", name) for name in VALIDATION_SCORES])),
        Chart("Evaluations", _curves(lines, [(name, name, "score") for name in evaluations])),
    ]
    return [chart for chart in charts if chart.curves]


def _train_chart(lines: list[MetricsLine], name: str, title: str) -> Chart:
    return Chart(title, _curves(lines, [(name, "train", name)]), starts_at_zero=True, has_legend=False)


def _curves(lines: list[MetricsLine], metrics: list[tuple[str, str, str]]) -> list[Curve]:
    """Of those metrics that have a point. Each is a label, a split and a name."""
    curves: list[Curve] = []
    for label, split, name in metrics:
        points = thinned(points_of(lines, split, name), _MAX_POINTS)
        if points:
            curves.append(Curve(label, points, line_style(len(curves)), has_markers=split != "train"))
    return curves


def _norm_charts(lines: list[MetricsLine]) -> Iterator[Chart]:
    for prefix, title in _NORM_TITLES.items():
        parts = {name.removeprefix(prefix) for line in lines for name in line if name.startswith(prefix)}
        curves = []
        for part, style in _part_styles(parts).items():
            # A frozen layer's gradient norm is 0, which a log scale lacks.
            points = [(step, norm) for step, norm in points_of(lines, "train", prefix + part) if norm > 0]
            if points:
                curves.append(Curve(part, thinned(points, _MAX_POINTS_PER_LAYER), style))
        if curves:
            yield Chart(f"{title}, log scale", curves, is_log=True)


def _part_styles(parts: set[str]) -> dict[str, LineStyle]:
    """Numbered layers go from dark to light in their order. Other parts, such as `tokens`, are dashed or dotted."""
    layers = sorted((part for part in parts if re.search(r"\d", part)), key=_natural_order)
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.92, len(layers)))
    styles = {layer: LineStyle(to_hex(shade)) for layer, shade in zip(layers, shades, strict=True)}
    for index, part in enumerate(sorted(parts.difference(layers))):
        repeat, color = divmod(index, len(_NAMED_PART_COLORS))
        styles[part] = LineStyle(_NAMED_PART_COLORS[color], dashes=(1, 2) if repeat else (4, 2))
    return styles


def _natural_order(name: str) -> str:
    """A key by which layers.2 comes before layers.10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)
