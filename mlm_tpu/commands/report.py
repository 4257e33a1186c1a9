"""`report`: one self-contained page, from what a run has written so far."""

from typing import Any

import numpy as np

from mlm_tpu import storage
from mlm_tpu.batching.loader import Loader
from mlm_tpu.errors import UserError
from mlm_tpu.redaction import redact
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.side_files import read_overview, read_samples, read_summary
from mlm_tpu.storage import Location
from mlm_tpu.tracking.jsonl import MetricsLine, read_metrics
from mlm_tpu.tracking.page import SIGNATURE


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


def write_report(folder: RunFolder, output: Location | None = None) -> None:
    """Write the page to `output`, or else into the run's folder."""
    from mlm_tpu.tracking.report import render_report  # It imports Matplotlib, which is slow.

    require_begun(folder)
    target = folder.report if output is None else output
    if target != folder.report:  # That name is the run's own, whatever has become of the file.
        require_replaceable(target)
    config_yaml = folder.config.read_text(encoding="utf-8", errors="replace") if folder.config.exists() else ""
    lines = read_metrics(folder.metrics)
    page = render_report(
        name=folder.path.name,
        lines=lines,
        overview=read_overview(folder),
        samples=read_samples(folder) or ["There are none."],
        config_yaml=redact(config_yaml),  # The first release may have stored a URL's password.
        exported_step=exported_step(read_summary(folder), lines),
    )
    write_page(target, page)


def require_begun(folder: RunFolder) -> None:
    if not folder.overview.exists() and not folder.metrics.exists():
        raise UserError(f"{folder.path} holds no run that has begun to train.\nGive the output_dir of one.")


def require_replaceable(target: Location) -> None:
    """Refuse to write over anything but a page that `report` wrote."""
    if not target.exists():
        return
    if target.is_dir():
        raise UserError(f"{target} is a folder.\nGive -o a file's name, such as {target / 'page.html'}.")
    if not _is_our_page(target):
        raise UserError(
            f"{target} exists, and is not marked as a page of `mlm-tpu report`, so it is left as it is.\n"
            "Name another file with -o, or remove this one."
        )


def write_page(target: Location, page: str) -> None:
    storage.write_bytes(target, page.encode(errors="replace"))  # A folder's name need not be valid UTF-8.


def exported_step(summary: dict[str, Any] | None, lines: list[MetricsLine]) -> int | None:
    """None until the run has ended, and again once it is extended."""
    if not summary or any(line["step"] > summary["steps"] for line in lines):
        return None
    return int(summary["exported_step"])


def _is_our_page(path: Location) -> bool:
    if not path.is_file():  # Reading a pipe or a terminal would block.
        return False
    signature = SIGNATURE.encode()
    with path.open("rb") as stream:
        return bool(stream.read(len(signature)) == signature)
