"""A run's four charts, as one SVG."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from mlm_tpu.tracking.jsonl import Line

_MOST_POINTS, _MOST_BARS = 1500, 64
_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_STYLE |= {"axes.titlelocation": "left", "legend.frameon": False, "font.size": 9, "axes.formatter.useoffset": False}


def charts(lines: list[Line], overview: dict[str, Any]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 6.4))
        (loss, lengths), (rate, speed) = figure.subplots(2, 2)
        figure.subplots_adjust(0.07, 0.08, 0.98, 0.95, wspace=0.2, hspace=0.38)
        _curve(loss, lines, "train", "loss", "train", linewidth=1)
        for key in dict.fromkeys(key for line in lines for key in line if key.startswith("loss")):
            _curve(loss, lines, "validation", key, key.replace("loss", "validation", 1), marker="o", markersize=3)
        loss.axhline(overview["unigram_entropy"], color="grey", linestyle=":", label="unigram entropy")
        loss.legend()
        _curve(rate, lines, "train", "lr")
        _curve(speed, lines, "train", "tokens_per_second")
        for axes, title in ((loss, "Loss, in nats a target"), (rate, "Learning rate"), (speed, "Real tokens a second")):
            axes.set(title=title, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        for axes in (rate, speed):
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        speed.yaxis.set_major_formatter(EngFormatter(sep=""))
        _histogram(lengths, overview)
        written = io.StringIO()
        figure.savefig(written, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return written.getvalue()[written.getvalue().index("<svg") :]


def _curve(axes: Any, lines: list[Line], split: str, key: str, label: str | None = None, **style: Any) -> None:
    points = [(line["step"], line[key]) for line in lines if line["split"] == split and line.get(key) is not None]
    if points:
        shown = points[::-1][:: len(points) // _MOST_POINTS + 1]
        axes.plot(*zip(*shown, strict=True), label=label, **{"marker": "." if len(points) < 20 else None} | style)


def _histogram(axes: Any, overview: dict[str, Any]) -> None:
    counts = overview["input_lengths"]
    edges = np.arange(0, len(counts) + (width := -(-(len(counts) - 1) // _MOST_BARS)) - 1, width) + 0.5
    axes.stairs(np.histogram(np.arange(len(counts)), edges, weights=counts)[0], edges, fill=True)
    for index, length in enumerate(overview["buckets"]):
        axes.axvline(length + 0.5, color="C1", linestyle="--", label=None if index else "bucket")
    axes.set(title=f"Examples by length; rows are {overview['fill']:.1%} full", xlabel="input slots")
    axes.legend()
