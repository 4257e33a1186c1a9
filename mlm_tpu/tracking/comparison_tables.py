"""The comparison's tables: the final scores, and the settings that differ. Each run has a column."""

import json
from html import escape
from typing import Any

from mlm_tpu.config.sources import SPLITS
from mlm_tpu.redaction import redact
from mlm_tpu.tracking.charts import format_large, line_style, render_swatch
from mlm_tpu.tracking.compared_run import ComparedRun, Reason, ScoreKey, why_not_comparable
from mlm_tpu.tracking.curves import XAxis
from mlm_tpu.tracking.page import render_note
from mlm_tpu.tracking.printing import format_score
from mlm_tpu.tracking.scores import best_value

_MISSING = "\N{EN DASH}"
_MAX_UNWRAPPED_CHARACTERS = 15
_STATUS_NOTES = {
    "finished": "A finished run has the scores of the step that it exported.",
    "unfinished": "A run that is still training, or was stopped, has its latest scores.",
    "unknown": "A run whose status is unknown has a damaged summary.json, and its latest scores are shown.",
}


def render_scores(runs: list[ComparedRun]) -> str:
    rows = [
        _render_row("status", [run.status for run in runs]),
        _render_row("scored step", [_format_count(run.scored_step) for run in runs]),
        _render_row("tokens", [_format_tokens(_at_scored_step(run, "tokens")) for run in runs]),
        _render_row("training time", [_format_seconds(_at_scored_step(run, "time")) for run in runs]),
        _render_row("parameters", [_format_count(run.parameters) for run in runs]),
    ]
    all_reasons: list[Reason] = []
    for key in _score_keys(runs):
        label = f"{key.split} {key.name}"
        values = [run.scores.get(key) for run in runs]
        reasons = why_not_comparable([run for run in runs if key in run.scores], key)
        all_reasons += reasons
        cells = [_format_value(key.name, value) for value in values]
        best = [] if reasons else _best_columns(key.name, values)
        rows.append(_render_row(f"{label} \N{DAGGER}" if reasons else label, cells, best))

    statuses = {run.status for run in runs}
    notes = [note for status, note in _STATUS_NOTES.items() if status in statuses]
    parts = [render_note(" ".join([*notes, "The best of a row is bold."])), _render_table(runs, rows)]
    if all_reasons:
        parts.append(_render_warning(all_reasons))
    return "\n".join(parts)


def render_settings(runs: list[ComparedRun]) -> str:
    known = [run for run in runs if run.settings is not None]
    settings = [run.settings or {} for run in known]
    # A later phase's key has a row only if some run changes it there.
    keys = [key for run in known for key in run.settings or {} if key not in run.inherited_settings]
    rows = []
    for key in sorted(set(keys), key=lambda key: (key.startswith("phases"), key)):
        cells = [_format_setting(values.get(key)) for values in settings]
        if len(set(cells)) > 1:
            rows.append(_render_row(key, cells))

    parts = []
    if rows:
        parts.append(
            render_note(f"From each run's resolved config. {_MISSING} is unset, or has no effect in that run.")
        )
        parts.append(_render_table(runs, rows, shown=known))
    elif len(known) > 1:
        parts.append("<p>The runs have the same settings.</p>")
    for run in runs:
        if run.settings is None:
            parts.append(render_note(f"{run.name} is left out: it has no results yet, or no readable run.json."))
    return "\n".join(parts)


def _score_keys(runs: list[ComparedRun]) -> list[ScoreKey]:
    """Validation first, then the test split, then the evaluations."""
    keys = dict.fromkeys(key for run in runs for key in run.scores)
    return sorted(keys, key=lambda key: SPLITS.index(key.split) if key.split in SPLITS else len(SPLITS))


def _best_columns(name: str, values: list[float | None]) -> list[int]:
    present = [value for value in values if value is not None]
    best = best_value(name, present)
    if best is None or len(set(present)) < 2:
        return []
    return [column for column, value in enumerate(values) if value == best]


def _at_scored_step(run: ComparedRun, axis: XAxis) -> float | None:
    positions = [] if run.scored_step is None else run.step_converter.at(axis, [run.scored_step])
    return positions[0] if positions else None


def _format_count(count: float | None) -> str:
    return _MISSING if count is None else f"{count:,.0f}"


def _format_tokens(tokens: float | None) -> str:
    return _MISSING if tokens is None else format_large(float(f"{tokens:.4g}"))


def _format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return _MISSING
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _format_value(name: str, value: float | None) -> str:
    """As the log prints it, without the name."""
    return _MISSING if value is None else format_score(name, value).rpartition(" ")[2]


def _format_setting(value: Any) -> str:
    if value is None or value == []:
        return _MISSING
    is_plain_text = isinstance(value, str) and value and value.isprintable() and value == value.strip()
    return redact(value if is_plain_text else json.dumps(value, ensure_ascii=False))


def _render_text(text: str) -> str:
    """A number stays on one line, and a long text wraps."""
    css_class = ' class="wraps"' if len(text) > _MAX_UNWRAPPED_CHARACTERS else ""
    return f"<div{css_class}>{escape(text)}</div>"


def _render_row(label: str, cells: list[str], best: list[int] | None = None) -> str:
    heading = escape(label).replace(".", ".<wbr>").replace("_", "_<wbr>")  # where a narrow column may break a key
    parts = [f'<tr><th scope="row"><div class="wraps">{heading}</div></th>']
    for column, cell in enumerate(cells):
        is_best = best and column in best
        parts.append(f"<td><strong>{escape(cell)}</strong></td>" if is_best else f"<td>{_render_text(cell)}</td>")
    return "".join([*parts, "</tr>"])


def _render_table(runs: list[ComparedRun], rows: list[str], shown: list[ComparedRun] | None = None) -> str:
    headings = "".join(
        f'<th scope="col">{render_swatch(line_style(index))}{_render_text(run.name)}</th>'
        for index, run in enumerate(runs)
        if shown is None or run in shown
    )
    return "\n".join(
        ['<div class="table" tabindex="0"><table>', f"<tr><td></td>{headings}</tr>", *rows, "</table></div>"]
    )


def _render_warning(reasons: list[Reason]) -> str:
    """Rows differ in the runs that have a score, so each cause is told once, as in the row that has the most."""
    items = ""
    for cause in dict.fromkeys(reason.cause for reason in reasons):
        candidates = [reason.groups for reason in reasons if reason.cause == cause]
        groups = max(candidates, key=lambda groups: sum(map(len, groups)))
        names = " versus ".join(f"({', '.join(group)})" for group in groups)
        items += f"<li>{escape(cause)}: {escape(names)}</li>"
    return f'<div class="warning">\N{DAGGER} Not comparable, so no best is marked. The runs have:<ul>{items}</ul></div>'
