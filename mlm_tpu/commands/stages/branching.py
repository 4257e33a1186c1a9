"""The stage that opens `train.branch_from`. It only reads the parent's folder."""

from mlm_tpu import storage
from mlm_tpu.commands.stages.model_source import RunCheckpoint, find_checkpoint, find_run, require_another_run
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.runs.resume import branch_changes

_KEY = "train.branch_from"


def open_branch_point(config: Config, step: int | None = None) -> RunCheckpoint:
    """`step` is the one that was settled earlier, since a parent that still trains gets new checkpoints."""
    source = config.train.branch_from
    assert source
    require_another_run(source, config.output_dir, _KEY)
    run, _ = find_run(source, _KEY)
    if run is None:
        raise UserError(
            f"{_KEY}: {source} is not a run.\nGive a run's output_dir, or use model.init_from to take only weights."
        )
    checkpoint = find_checkpoint(f"{run.path}@{step}" if step else source, _KEY)
    if checkpoint is None:
        raise UserError(
            f"{_KEY}: {run.path} has only the export of that step, without the optimizer's state.\n"
            "Name a step that has a checkpoint, as RUN@STEP, or use model.init_from."
        )
    return checkpoint


def require_parents_model(parent: Manifest, config: Config, tokenizer_changes: list[str]) -> None:
    changes = branch_changes(parent, config) or tokenizer_changes
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(
            f"A branch keeps the model, the tokenizer and the optimizer of {_KEY}, but:{listed}\n"
            "Begin from the parent's config.yaml, or use model.init_from to take only weights."
        )


def require_parents_hooks_may_run(parent: Config, own_phases: list[Config]) -> None:
    """A run in a bucket may be anyone's, so the code that it names runs only if the branch's config names it too."""
    if not storage.is_remote(storage.locate(own_phases[0].train.branch_from or ".")):
        return
    foreign = _transforms(parent).difference(*map(_transforms, own_phases))
    if foreign:
        raise UserError(
            f"{_KEY} read its data with the hook {min(foreign)}, and code that only a run in a bucket names is not "
            "run.\nKeep that data.transform in the branch's config, or copy the run to this machine."
        )


def _transforms(config: Config) -> set[str]:
    options = [config.data.options(source, "train") for source in config.data.sources("train")]
    return {option.transform for option in options if option.transform}
