"""Gathering what a model card says of a run. Nothing here may name a user's file or folder."""

import os
import posixpath

from mlm_tpu.config.evaluations import Evaluation
from mlm_tpu.config.sources import Source
from mlm_tpu.hf.configs import kept_fields, without_token_ids
from mlm_tpu.hf.pretrained import read_local_config
from mlm_tpu.hf.training_record import EvaluationScore, HubData, SplitScores, TrainingRecord
from mlm_tpu.readers.hub import repository_of
from mlm_tpu.readers.hub_files import HUB_PREFIX
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.tracking.jsonl import MetricsLine, read_metrics, scores_of


def training_record(folder: RunFolder, manifest: Manifest, steps: list[int]) -> TrainingRecord:
    """That of one step, or of the mean of several, which has no scores."""
    step = steps[-1]
    hub_repositories = _pinned_repositories(manifest)
    trained_on = [phase for phase, batches in manifest.history(step) if batches]
    paths = [path for phase in trained_on for path in phase.config.data.paths("train")]
    datasets = [repository_of(path) for path in paths if _is_on_hub(path, hub_repositories)]
    record = TrainingRecord(
        steps=step,
        tokens=manifest.padded_tokens(step),
        base_model=_base_model(manifest),
        datasets=list(dict.fromkeys(datasets)),
    )
    if len(steps) > 1:
        return record._replace(averaged_steps=steps)

    config = manifest.at_step(step).config
    lines = {line["split"]: line for line in read_metrics(folder.metrics) if line["step"] == step}
    splits = []
    for split in ("validation", "test"):
        scores = public_scores(lines.get(split, {}))
        if scores:
            splits.append(SplitScores(split, scores, _hub_data(config.data.sources(split), split, hub_repositories)))
    evaluations = []
    for number, entry in enumerate(config.evaluations, 1):
        score = lines.get(entry.name, {}).get("score")
        if score is not None:
            name = f"Evaluation {number}" if _is_named_after_file(entry) else entry.name
            evaluations.append(EvaluationScore(name, entry.kind, score))
    return record._replace(splits=splits, evaluations=evaluations)


def public_scores(line: MetricsLine) -> dict[str, float]:
    """Without the loss of each source, `loss/NAME`, which would publish the name of a user's file."""
    return {name: value for name, value in scores_of(line).items() if "/" not in name}


def _base_model(manifest: Manifest) -> str | None:
    """`model.init_from`, if it is known to be a name on the Hub.

    A folder such as runs/my-bert looks like one, and may not exist here. So the Hub's cache on this machine must hold
    a model of that name, with the config that the run stored.
    """
    source = manifest.config.model.init_from
    if not source or os.path.exists(os.path.expanduser(source)):
        return None
    cached = without_token_ids(kept_fields(read_local_config(source)))
    stored = without_token_ids(manifest.spec.hf_config)
    return source if stored and cached == stored else None


def _pinned_repositories(manifest: Manifest) -> set[str]:
    """The data sets that were read from the Hub. `hf://owner/name` may also mean a local folder, which has no pin."""
    pinned = {name.partition("@")[0] for phase in manifest.phases for name in phase.revisions}
    return pinned | (_pinned_repositories(manifest.parent.manifest) if manifest.parent else set())


def _is_on_hub(path: str, hub_repositories: set[str]) -> bool:
    return path.startswith(HUB_PREFIX) and repository_of(path) in hub_repositories


def _hub_data(sources: list[Source], split: str, hub_repositories: set[str]) -> HubData | None:
    """None unless the split is read from one data set of the Hub, and from nothing else."""
    paths = [path for source in sources for path in source.paths]
    if len(paths) != 1 or not _is_on_hub(paths[0], hub_repositories):
        return None
    return HubData(repository_of(paths[0]), sources[0].name, sources[0].split or split)


def _is_named_after_file(entry: Evaluation) -> bool:
    return any(entry.name in (path, posixpath.basename(path)) for path in entry.paths)
