"""The page that compares runs. It has no script: CSS shows the charts of the chosen x axis, and the ticked runs."""

from html import escape
from typing import get_args

from mlm_tpu.tracking.charts import line_style, render_swatch
from mlm_tpu.tracking.compared_run import ComparedRun
from mlm_tpu.tracking.comparison_charts import MAX_POINTS, render_charts
from mlm_tpu.tracking.comparison_tables import render_scores, render_settings
from mlm_tpu.tracking.curves import XAxis, phase_ends
from mlm_tpu.tracking.page import render_note, render_page

_AXES: tuple[XAxis, ...] = get_args(XAxis)
_BODY = """\
<h2>Final scores</h2>
{scores}
<h2>Curves</h2>
<section>
<div class="controls">
<div role="radiogroup" aria-label="x axis">x axis: {axes}</div>
<ul class="legend">{legend}</ul>
</div>
{charts}
</section>
{notes}
<h2>Settings that differ</h2>
{settings}
<details><summary>Where the runs are</summary><ul>{locations}</ul></details>"""
_STYLE = """\
.controls { position: sticky; top: 0; z-index: 2; background: #fff; border-bottom: 1px solid #ddd; padding: .3em 0 }
.controls .legend { max-height: 27vh; overflow-y: auto }
.controls label { display: inline-block; padding: .2em .5em .2em 0; cursor: pointer }
/* A shadow at the right edge says that there are more columns. The white layer covers it at the table's end. */
.table { overflow-x: auto; background: linear-gradient(#fff, #fff) local, linear-gradient(to left, #0005, #0000) }
.table { background-position: right; background-size: 1em 100%; background-repeat: no-repeat }
table { border-collapse: collapse; font-size: .9em; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; border-bottom: 1px solid #e3e3e3; text-align: left; vertical-align: top }
th, td { white-space: nowrap }
.wraps { white-space: normal; min-width: 7.5em; max-width: 26em }
tr > :first-child { position: sticky; left: 0; background: #fff; padding-left: 0; font-weight: 400 }
tr > :first-child .wraps { width: max-content; max-width: 34vw }
td:has(strong) { background: #e2f3e4 }
.warning { background: #fff6e0; padding: .6em .8em; margin: .8em 0; border-radius: 4px; font-size: .9em }
details { margin-top: 1.5em }
.warning ul { margin: 0; padding-left: 1.3em }
"""


def render_comparison(runs: list[ComparedRun]) -> str:
    body = _BODY.format(
        scores=render_scores(runs),
        axes=" ".join(map(_render_radio_button, _AXES)),
        legend="".join(_render_legend_entry(index, run) for index, run in enumerate(runs)),
        charts="\n".join(render_charts(runs, axis) for axis in _AXES),
        notes="\n".join(map(render_note, _chart_notes(runs))),
        settings=render_settings(runs),
        locations="".join(f"<li>{escape(run.name)}: <code>{escape(run.location)}</code></li>" for run in runs),
    )
    # Each input hides the elements whose class is its id.
    switches = [*(f"by-{axis}" for axis in _AXES), *(f"run-{index}" for index in range(len(runs)))]
    hidden = ",\n".join(f"section:has(#{switch}:not(:checked)) .{switch}" for switch in switches)
    title = f"Comparison of {len(runs)} {'run' if len(runs) == 1 else 'runs'}"
    return render_page(title, body, f"{_STYLE}{hidden} {{ display: none }}\n")


def _render_radio_button(axis: XAxis) -> str:
    checked = " checked" if axis == "step" else ""
    return f'<label><input type="radio" name="axis" id="by-{axis}"{checked}> {axis}</label>'


def _render_legend_entry(index: int, run: ComparedRun) -> str:
    checkbox = f'<input type="checkbox" id="run-{index}" checked>'
    return f"<li><label>{checkbox} {render_swatch(line_style(index))}{escape(run.name)}</label></li>"


def _chart_notes(runs: list[ComparedRun]) -> list[str]:
    notes = [
        "Tokens are input tokens without padding. Time is training time, from the tokens and the tokens per second. "
        "It counts steps, waits for data and checkpoint saves. It leaves out start-up, compiling, validation, "
        "evaluations, the time between restarts, and steps that a restart lost."
    ]
    for run in runs:
        if run.branch_step is not None:
            notes.append(
                f"{run.name} is a branch from step {run.branch_step:,}. "
                "Its steps and tokens include its parent's, and its time does not."
            )
    if any(phase_ends(run.lines) for run in runs):
        notes.append("A vertical line marks the end of a phase.")
    if any(len(run.lines) > MAX_POINTS for run in runs):
        notes.append(f"A curve of more than {MAX_POINTS} points shows the means of neighbouring points.")
    return notes
