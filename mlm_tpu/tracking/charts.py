"""The report's four charts, as one SVG."""

import io
import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from mlm_tpu.tracking.jsonl import MetricsLine

_MAX_POINTS = 1500
_MAX_MARKED_POINTS = 19
_MAX_BARS = 64
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.formatter.useoffset": False,
}


def draw_charts(lines: list[MetricsLine], overview: dict[str, Any] | None) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 6.4))
        (loss_axes, length_axes), (lr_axes, speed_axes) = figure.subplots(2, 2)
        figure.subplots_adjust(0.07, 0.08, 0.98, 0.95, wspace=0.2, hspace=0.38)
        _draw_losses(loss_axes, lines, overview["unigram_entropy"] if overview else None)
        if overview:
            _draw_lengths(length_axes, overview)
        else:
            length_axes.remove()
        _draw_from_zero(lr_axes, lines, "lr", "Learning rate")
        _draw_from_zero(speed_axes, lines, "tokens_per_second", "Tokens per second, without padding")
        speed_axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        document = io.StringIO()
        figure.savefig(document, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = document.getvalue()
    return svg[svg.index("<svg") :]  # without the XML declaration


def _draw_losses(axes: Axes, lines: list[MetricsLine], unigram_entropy: float | None) -> None:
    _draw_curve(axes, lines, "train", "loss", label="train", linewidth=1)
    loss_names = dict.fromkeys(name for line in lines for name in line if name.startswith("loss"))
    for name in loss_names:
        label = name.replace("loss", "validation", 1)
        _draw_curve(axes, lines, "validation", name, label=label, marker="o", markersize=3)
    if unigram_entropy is not None:
        axes.axhline(unigram_entropy, color="grey", linestyle=":", label="unigram entropy")
    if axes.lines:
        axes.legend()
    _label_steps(axes, "Loss, in nats per target")


def _draw_from_zero(axes: Axes, lines: list[MetricsLine], name: str, title: str) -> None:
    _draw_curve(axes, lines, "train", name)
    _, top = axes.get_ylim()
    axes.set_ylim(0, 1.05 * top)
    _label_steps(axes, title)


def _draw_curve(axes: Axes, lines: list[MetricsLine], split: str, name: str, **style: Any) -> None:
    points = [(line["step"], line[name]) for line in lines if line["split"] == split and line.get(name) is not None]
    if not points:
        return
    stride = len(points) // _MAX_POINTS + 1
    steps, values = zip(*points[::-stride], strict=True)  # from the end, so that the last step is shown
    style.setdefault("marker", "." if len(points) <= _MAX_MARKED_POINTS else None)
    axes.plot(steps, values, **style)


def _label_steps(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _draw_lengths(axes: Axes, overview: dict[str, Any]) -> None:
    counts = overview["input_lengths"]
    longest = len(counts) - 1
    bar_width = math.ceil(longest / _MAX_BARS)
    edges = np.arange(0, longest + bar_width, bar_width) + 0.5
    heights, _ = np.histogram(np.arange(len(counts)), edges, weights=counts)
    axes.stairs(heights, edges, fill=True)
    for index, length in enumerate(overview["buckets"]):
        axes.axvline(length + 0.5, color="C1", linestyle="--", label=None if index else "bucket")
    axes.set(title=f"Examples by length; packing efficiency {overview['fill']:.1%}", xlabel="input tokens")
    axes.legend()
