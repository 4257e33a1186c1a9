"""A run's report: one self-contained HTML page."""

from html import escape
from typing import Any

from mlm_tpu.tracking.jsonl import MetricsLine
from mlm_tpu.tracking.page import render_page
from mlm_tpu.tracking.printing import format_score
from mlm_tpu.tracking.report_charts import render_charts
from mlm_tpu.tracking.scores import VALIDATION_SCORES

_HEADLINE_SCORES = ("loss", *VALIDATION_SCORES, "mse", "score")
_BODY = """\
<p>{headline}</p>
{charts}
<h2>Sample predictions</h2>
{samples}
<h2>Data and batches</h2>
<pre>{description}</pre>
<details><summary>Config</summary><pre>{config}</pre></details>"""


def render_report(
    name: str,
    lines: list[MetricsLine],
    overview: dict[str, Any] | None,
    samples: list[str],
    config_yaml: str,
    exported_step: int | None = None,
) -> str:
    body = _BODY.format(
        headline=escape(_headline(lines, overview, exported_step)),
        charts=render_charts(lines, overview),
        samples="\n".join(f"<pre>{escape(sample)}</pre>" for sample in samples),
        description=escape("\n".join(overview["account"]) if overview else "The run has no sound overview.json."),
        config=escape(config_yaml),
    )
    return render_page(name, body)


def _headline(lines: list[MetricsLine], overview: dict[str, Any] | None, exported_step: int | None) -> str:
    step = max((line["step"] for line in lines), default=0)
    run_size = f" of {overview['steps']:,}, {overview['parameters']:,} parameters" if overview else ""
    sentences = [f"Step {step:,}{run_size}."]
    scored = [line for line in lines if line["split"] != "train"]
    shown_by_split = {line["split"]: line for line in scored}
    if exported_step not in (None, step):
        sentences.append(f"The best step, {exported_step:,}, is exported.")
        shown_by_split |= {line["split"]: line for line in scored if line["step"] == exported_step}
    for split, line in shown_by_split.items():
        sentences.append(f"At step {line['step']:,}, {split} {_list_scores(line)}.")
    return " ".join(sentences)


def _list_scores(line: MetricsLine) -> str:
    scores = [format_score(name, line[name]) for name in _HEADLINE_SCORES if line.get(name) is not None]
    if not scores:
        return "without a score"
    *others, last = scores
    return f"{', '.join(others)} and {last}" if others else last
