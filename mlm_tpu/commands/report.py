"""`report`: one self-contained page, from what a run has written so far."""

from html import escape
from typing import Any

import numpy as np

from mlm_tpu import storage
from mlm_tpu.commands.job import Job
from mlm_tpu.errors import UserError
from mlm_tpu.runs.folder import Run
from mlm_tpu.tracking.jsonl import read_metrics

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff }}
body {{ max-width: 64em; margin: 2em auto; padding: 0 1em }}
svg {{ width: 100%; height: auto }}
pre {{ white-space: pre-wrap; overflow-wrap: anywhere; background: #f4f5f7; padding: .8em; border-radius: 4px }}
h1 {{ margin-bottom: 0; overflow-wrap: anywhere }}
</style>
<h1>{name}</h1>
<p>{headline}</p>
{charts}
<h2>Sample predictions</h2>
{samples}
<h2>Data and batches</h2>
<pre>{account}</pre>
<details><summary>Config</summary><pre>{config}</pre></details>
</html>
"""


def write_overview(job: Job, plan: dict[str, Any], account: list[str]) -> None:
    """What the page needs of the data, so that `report` works without it."""
    histogram = job.train_loader.schedule.deck.histogram
    inputs = job.objective.sizes(np.arange(len(histogram)))[0]
    overview = {key: plan[key] for key in ("buckets", "fill", "steps", "parameters")}
    overview |= {"input_lengths": np.bincount(inputs, histogram).round().tolist(), "account": account}
    storage.write_json(job.run.overview, overview | {"unigram_entropy": job.train_records.unigram_entropy})


def write_report(location: str) -> storage.Location:
    from mlm_tpu.tracking.charts import charts

    run = Run(location)
    if not run.overview.exists():
        raise UserError(f"{run.folder} holds no run that has begun to train.\nGive the output_dir of one.")
    overview, lines = storage.read_json(run.overview), read_metrics(run.metrics)
    headline = f"Step {max((line['step'] for line in lines), default=0):,} of {overview['steps']:,}"
    headline += f", {overview['parameters']:,} parameters."
    for split, last in {line["split"]: line for line in lines if line["split"] != "train"}.items():
        headline += f" At step {last['step']:,}, {split} loss {last['loss']:.4f} and accuracy {last['accuracy']:.1%}."
    samples = storage.read_json(run.samples) if run.samples.exists() else ["There has been no validation."]
    page = _PAGE.format(
        name=escape(run.folder.name),
        headline=escape(headline),
        charts=charts(lines, overview),
        samples="\n".join(f"<pre>{escape(sample)}</pre>" for sample in samples),
        account=escape("\n".join(overview["account"])),
        config=escape(run.config.read_bytes().decode()),
    )
    storage.write_text(run.report, page)
    return run.report
