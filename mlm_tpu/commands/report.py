"""`report`: one self-contained page, from what a run has written so far."""

from typing import Any

import numpy as np

from mlm_tpu import storage
from mlm_tpu.batching.loader import Loader
from mlm_tpu.errors import UserError
from mlm_tpu.redaction import redact
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.side_files import read_overview, read_samples, read_summary
from mlm_tpu.tracking.jsonl import MetricsLine, read_metrics


def write_overview(
    folder: RunFolder, loader: Loader, plan_stats: dict[str, Any], description: list[str], unigram_entropy: float | None
) -> None:
    """Store what the page needs of the data, so that `report` works without it."""
    histogram = loader.planner.sampler.epoch_histogram
    input_sizes = loader.planner.sizes.inputs[: len(histogram)]
    overview = {key: plan_stats[key] for key in ("buckets", "fill", "steps", "parameters")}
    overview["input_lengths"] = np.bincount(input_sizes, histogram).round().tolist()
    overview["account"] = description
    overview["unigram_entropy"] = unigram_entropy
    storage.write_json(folder.overview, overview)


def write_report(folder: RunFolder) -> None:
    from mlm_tpu.tracking.report import render_report  # It imports Matplotlib, which is slow.

    if not folder.overview.exists() and not folder.metrics.exists():
        raise UserError(f"{folder.path} holds no run that has begun to train.\nGive the output_dir of one.")
    config_yaml = folder.config.read_text(encoding="utf-8", errors="replace") if folder.config.exists() else ""
    lines = read_metrics(folder.metrics)
    page = render_report(
        name=folder.path.name,
        lines=lines,
        overview=read_overview(folder),
        samples=read_samples(folder) or ["There are none."],
        config_yaml=redact(config_yaml),  # The first release may have stored a URL's password.
        exported_step=_exported_step(folder, lines),
    )
    storage.write_text(folder.report, page)


def _exported_step(folder: RunFolder, lines: list[MetricsLine]) -> int | None:
    """None until the run has ended, and again once it is extended."""
    summary = read_summary(folder)
    if not summary or any(line["step"] > summary["steps"] for line in lines):
        return None
    return int(summary["exported_step"])
