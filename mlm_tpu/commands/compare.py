"""`report RUN RUN ...`: reading several runs for the page that compares them."""

import math
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from mlm_tpu import console
from mlm_tpu.commands.compare_conditions import conditions_by_score
from mlm_tpu.commands.report import exported_step, require_begun, require_replaceable, write_page
from mlm_tpu.config.keys import stored_values
from mlm_tpu.errors import UserError, first_line
from mlm_tpu.redaction import redact
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.runs.side_files import read_overview, read_summary
from mlm_tpu.storage import Location
from mlm_tpu.storage_errors import StorageRefused, StorageUnavailable
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.tracking.compared_run import ComparedRun, ScoreKey, Status
from mlm_tpu.tracking.curves import StepConverter, points_of
from mlm_tpu.tracking.jsonl import MetricsLine, read_metrics, scores_of

MAX_RUNS = 20  # ten colours, solid and dashed


def write_comparison(folders: list[RunFolder], target: Location) -> None:
    from mlm_tpu.tracking.comparison import render_comparison  # It imports Matplotlib, which is slow.

    folders = _without_repeats(folders)
    if len(folders) > MAX_RUNS:
        raise UserError(
            f"{len(folders):,} runs are named, and a page can tell at most {MAX_RUNS} apart.\n"
            "Compare them in groups, each with its own -o FILE, or use TensorBoard."
        )
    require_replaceable(target)
    for folder in folders:
        require_begun(folder)
    locations = [str(folder.path) for folder in folders]
    runs = [_read_run(folder, _short_name(str(folder.path), locations)) for folder in folders]
    write_page(target, render_comparison(runs))


def _without_repeats(folders: list[RunFolder]) -> list[RunFolder]:
    by_place: dict[str, RunFolder] = {}
    for folder in folders:
        place = str(folder.path.resolve() if isinstance(folder.path, Path) else folder.path)
        if place in by_place:
            console.warn(f"{place} is named more than once, and is shown once.")
        by_place.setdefault(place, folder)
    return list(by_place.values())


def _short_name(location: str, all_locations: list[str]) -> str:
    """The folder's name, with as many of its parents as tell it from the others."""
    parts = location.split("/")
    others = [other.split("/") for other in all_locations if other != location]
    length = next(length for length in count(1) if all(other[-length:] != parts[-length:] for other in others))
    return "/".join(parts[-length:])


def _read_run(folder: RunFolder, name: str) -> ComparedRun:
    lines = read_metrics(folder.metrics)
    summary = read_summary(folder)
    sizes = summary or read_overview(folder)
    manifest = _read_manifest(folder)

    status, step = _status_and_scored_step(folder, summary, lines)
    # The metrics have more scores than the summary, but their lines may be damaged.
    scores = _summary_scores(summary) if summary and status == "finished" else {}
    scores |= _logged_scores([line for line in lines if line["step"] == step])

    last_step = max((line["step"] for line in lines), default=0)
    phase = manifest.at_step(step or last_step) if manifest else None
    keys = [ScoreKey("train", "loss"), *scores, *_logged_scores(lines)]
    settings, inherited = _settings(manifest) if manifest else (None, frozenset())
    return ComparedRun(
        name=redact(name),
        location=redact(str(folder.path)),
        status=status,
        parameters=sizes["parameters"] if sizes else None,
        lines=lines,
        step_converter=_step_converter(lines, manifest),
        branch_step=manifest.parent.step if manifest and manifest.parent else None,
        scored_step=step,
        scores=scores,
        conditions=conditions_by_score(keys, phase, _tokenizer_fingerprint(folder)),
        settings=settings,
        inherited_settings=inherited,
    )


def _status_and_scored_step(
    folder: RunFolder, summary: dict[str, Any] | None, lines: list[MetricsLine]
) -> tuple[Status, int | None]:
    step = exported_step(summary, lines)
    if step is not None:
        return "finished", step
    has_damaged_summary = not summary and folder.summary.exists()
    latest = max((line["step"] for line in lines if line["split"] != "train"), default=None)
    return "unknown" if has_damaged_summary else "unfinished", latest


def _read_manifest(folder: RunFolder) -> Manifest | None:
    try:
        return folder.read_manifest()
    except StorageRefused:
        raise
    except UserError as error:
        console.warn(f"{first_line(error)} The run's settings are left out.")
        return None


def _tokenizer_fingerprint(folder: RunFolder) -> str | None:
    try:
        return Tokenizer.open(folder.tokenizer).batch_fingerprint
    except (StorageRefused, StorageUnavailable):
        raise
    except Exception as error:  # The tokenizers library raises no narrower one.
        console.warn(f"{folder.tokenizer} cannot be read, so the run's losses are not ranked. {first_line(error)}")
        return None


def _logged_scores(lines: list[MetricsLine]) -> dict[ScoreKey, float]:
    return {
        ScoreKey(line["split"], name): value
        for line in lines
        if line["split"] != "train"
        for name, value in scores_of(line).items()
    }


def _summary_scores(summary: dict[str, Any]) -> dict[ScoreKey, float]:
    values = {}
    for key, value in summary.items():
        split, _, name = key.partition("_")
        if split in ("validation", "test"):
            values[ScoreKey(split, name)] = value
    if isinstance(summary.get("evaluations"), dict):
        values |= {ScoreKey(name, "score"): value for name, value in summary["evaluations"].items()}
    return {key: value for key, value in values.items() if isinstance(value, float) and math.isfinite(value)}


def _step_converter(lines: list[MetricsLine], manifest: Manifest | None) -> StepConverter:
    if not manifest or not manifest.parent:
        return StepConverter(lines)
    branch_step = manifest.parent.step
    own_points = [(step, tokens) for step, tokens in points_of(lines, "train", "tokens") if step > branch_step]
    if not own_points:
        return StepConverter(lines, branch_step)
    # No line has the tokens at the branch. The parent's share of the first line's is about its share with padding.
    step, tokens = min(own_points)
    parents_share = manifest.padded_tokens(branch_step) / manifest.padded_tokens(int(step))
    return StepConverter(lines, branch_step, parents_share * tokens)


def _code_settings(phase: Manifest) -> dict[str, str]:
    """The user's code by its name and its hash, since one file is often edited between two runs."""
    block = phase.spec.block
    settings = {"model.block": f"{block.name} ({block.fingerprint[:8]})"} if block else {}
    for key in ("collate", "extra_loss"):
        reference = getattr(phase.config.objective, key)
        if reference and key in phase.fingerprints:
            settings[f"objective.{key}"] = f"{reference.rpartition(':')[2]} ({phase.fingerprints[key][:8]})"
    return settings


def _settings(manifest: Manifest) -> tuple[dict[str, Any], frozenset[str]]:
    """The values of all phases by dotted key, and the keys that a later phase leaves as they were."""
    names = [phase["name"] for phase in manifest.config.phases]
    by_phase = [stored_values(phase.config) | _code_settings(phase) for phase in manifest.phases]
    for values in by_phase:
        del values["output_dir"]
        values.pop("phases", None)

    settings = by_phase[0] | {"phases": names}
    inherited = set()
    for name, (before, values) in zip(names[1:], pairwise(by_phase), strict=False):
        settings |= {f"phases.{name}.{key}": value for key, value in values.items()}
        inherited |= {f"phases.{name}.{key}" for key, value in values.items() if value == before.get(key)}
    return settings, frozenset(inherited)
