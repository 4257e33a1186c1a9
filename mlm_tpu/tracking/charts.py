"""Charts as HTML figures, each small enough for a phone.

The SVG holds only the axes and the curves. Titles and legends are HTML, so that a long name wraps.
"""

import io
import math
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from mlm_tpu.tracking.curves import Point
from mlm_tpu.tracking.page import render_note

_COLORS = tuple(map(str, TABLEAU_COLORS.values()))
_DASHES: tuple[tuple[float, ...], ...] = ((), (4, 2), (1, 1.5))
_MAX_MARKED_POINTS = 19
_MAX_BARS = 64
_MAX_SPAN_FOR_FINE_LOG_TICKS = 300
_FIGURE_INCHES = (4.6, 3.1)
_MARGINS = {"left": 0.15, "right": 0.96, "bottom": 0.16, "top": 0.96}  # A layout engine would draw each chart twice.
_RC = {
    "svg.fonttype": "none",
    "svg.hashsalt": None,  # Random ids, so that no chart refers to a clip path of another, which may be hidden.
    "font.family": "sans-serif",
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#eee",
}


class LineStyle(NamedTuple):
    color: str
    dashes: tuple[float, ...] = ()  # the lengths of a dash and of a gap


class Curve(NamedTuple):
    label: str
    points: Sequence[Point]
    style: LineStyle
    has_markers: bool = False  # A curve of a few points has them anyway.
    phase_ends: Sequence[float] = ()  # drawn as vertical lines of its colour
    css_class: str | None = None


class Chart(NamedTuple):
    title: str
    curves: Sequence[Curve]
    x_label: str = "step"
    x_range: tuple[float, float] | None = None
    is_log: bool = False
    starts_at_zero: bool = False
    has_legend: bool = True
    baseline: tuple[str, float] | None = None  # a horizontal line and its label
    phase_ends: Sequence[float] = ()
    note: str = ""


def line_style(index: int) -> LineStyle:
    """Ten colours, and then the same ones dashed."""
    cycle, color = divmod(index, len(_COLORS))
    return LineStyle(_COLORS[color], _DASHES[cycle % len(_DASHES)])


def render_grid(figures: Iterable[str], css_class: str = "") -> str:
    return "\n".join([f'<div class="charts {css_class}">', *figures, "</div>"])


def render_chart(chart: Chart) -> str:
    curves = [curve for curve in chart.curves if curve.points]
    legend = [(curve.label, curve.style) for curve in curves] if chart.has_legend else []
    with matplotlib.rc_context(_RC):
        axes = _new_axes(chart.x_label)
        for curve in curves:
            _draw_curve(axes, curve)
        for x in chart.phase_ends:
            axes.axvline(x, color="lightgrey", linewidth=1, zorder=0)
        if chart.baseline:
            label, value = chart.baseline
            style = LineStyle("grey", _DASHES[2])
            axes.axhline(value, color=style.color, dashes=style.dashes)
            legend.append((label, style))
        _scale_axes(axes, chart)
        return _render_figure(chart.title, axes, legend, chart.note)


def render_length_histogram(title: str, counts: list[float], buckets: list[int]) -> str:
    """`counts` has the number of examples of each length, from 0."""
    longest = len(counts) - 1
    bar_width = math.ceil(longest / _MAX_BARS)
    edges = np.arange(0, longest + bar_width, bar_width) + 0.5
    heights, _ = np.histogram(np.arange(len(counts)), edges, weights=counts)
    bucket_style = LineStyle(_COLORS[1], _DASHES[1])
    with matplotlib.rc_context(_RC):
        axes = _new_axes("input tokens")
        axes.stairs(heights, edges, fill=True, color=_COLORS[0])
        for length in buckets:
            axes.axvline(length + 0.5, color=bucket_style.color, dashes=bucket_style.dashes)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter(_format_tick)
        return _render_figure(title, axes, [("bucket", bucket_style)])


def render_swatch(style: LineStyle) -> str:
    dashes = " ".join(f"{2 * length:g}" for length in style.dashes) or "none"
    line = f'<path d="M0 5H28" stroke="{style.color}" stroke-width="3" stroke-dasharray="{dashes}"/>'
    return f'<svg class="swatch" aria-hidden="true">{line}</svg>'


def format_large(value: float) -> str:
    """Such as 20k or 1.5B. Tokens are counted in billions, not in SI's G."""
    return str(EngFormatter(sep="").format_eng(value)).replace("G", "B")


def _new_axes(x_label: str) -> Axes:
    axes = Figure(figsize=_FIGURE_INCHES).add_subplot()
    axes.figure.subplots_adjust(**_MARGINS)
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=x_label == "step"))
    axes.xaxis.set_major_formatter(_format_tick)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return axes


def _draw_curve(axes: Axes, curve: Curve) -> None:
    x, y = np.array(curve.points, float).T
    color, dashes = curve.style
    is_marked = curve.has_markers or len(x) <= _MAX_MARKED_POINTS
    marker = "s" if dashes else "o"
    axes.plot(
        x, y, color=color, dashes=dashes, marker=marker if is_marked else "", markersize=3, gid=_gid(curve.css_class)
    )
    for phase_end in curve.phase_ends:
        axes.axvline(phase_end, color=color, alpha=0.35, linewidth=1, zorder=0, gid=_gid(curve.css_class))


def _scale_axes(axes: Axes, chart: Chart) -> None:
    if chart.x_range and chart.x_range[0] < chart.x_range[1]:
        first, last = chart.x_range
        margin = 0.03 * (last - first)
        axes.set_xlim(first - margin, last + margin)
    if chart.is_log:
        axes.set_yscale("log")
        bottom, top = axes.get_ylim()
        multiples = (1, 2, 5) if top / bottom < _MAX_SPAN_FOR_FINE_LOG_TICKS else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=multiples, numticks=8))
        axes.yaxis.set_minor_locator(NullLocator())
    elif chart.starts_at_zero:
        _, top = axes.get_ylim()
        axes.set_ylim(0, 1.05 * top)
    axes.yaxis.set_major_formatter(_format_tick)


def _format_tick(value: float, _position: float) -> str:
    """Such as 0.25, 2e-4 or 1.5M: short, since the margin is fixed."""
    if abs(value) >= 1000:
        return format_large(value)
    if 0 < abs(value) < 0.01:
        return np.format_float_scientific(value, precision=3, trim="-", exp_digits=1).replace(".e", "e")
    return f"{value:.6g}"


def _gid(css_class: str | None) -> str | None:
    """Matplotlib can give a line an id, but no class. `_as_svg` makes a class of this id."""
    return css_class and f"class:{css_class}"


def _as_svg(axes: Axes) -> str:
    figure = axes.figure
    assert isinstance(figure, Figure)
    document = io.StringIO()
    figure.savefig(document, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = document.getvalue()
    svg = svg[svg.index("<svg") :]  # without the XML declaration
    svg = svg.replace('<g id="class:', '<g class="')
    return re.sub(r'<g id="[^"]*"', "<g", svg)  # Every chart has the same ones, and ids must be unique in a page.


def _render_figure(title: str, axes: Axes, legend: list[tuple[str, LineStyle]], note: str = "") -> str:
    parts = [f"<figure>\n<figcaption>{escape(title)}</figcaption>", _as_svg(axes)]
    if legend:
        items = "".join(f"<li>{render_swatch(style)}{escape(label)}</li>" for label, style in legend)
        parts.append(f'<ul class="legend">{items}</ul>')
    if note:
        parts.append(render_note(note))
    return "\n".join([*parts, "</figure>"])
