"""From the inputs of a run's phases to its plan: each phase's, and the order of all its batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlm_tpu.batching.loader import Loader
from mlm_tpu.batching.timeline import Period, Timeline, distinct_periods
from mlm_tpu.commands.stages.dataset import Split
from mlm_tpu.commands.stages.inputs import RunInputs
from mlm_tpu.commands.stages.labelled_dataset import LabelledSplit
from mlm_tpu.commands.stages.loaders import load_split, make_loader
from mlm_tpu.commands.stages.phase_inputs import PhaseInputs, read_phases
from mlm_tpu.commands.stages.phase_plan import PhasePlan, plan_phase
from mlm_tpu.commands.stages.task import require_usable_tokenizer
from mlm_tpu.config.lengths import ramp_levels
from mlm_tpu.config.phases import last_steps_key
from mlm_tpu.config.schema import Config
from mlm_tpu.config.values import MAX_COUNT
from mlm_tpu.errors import UserError, first_line, in_phase
from mlm_tpu.runs.block_files import store_block
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.store.building.workers import EVERY_CORE, Workers


@dataclass(frozen=True)
class RunPlan:
    phases: list[PhasePlan]
    timeline: Timeline

    @property
    def inputs(self) -> RunInputs:
        """Of the first phase, for what all have in common: the folder, the tokenizer and the keys of the whole run."""
        return self.phases[0].inputs

    @property
    def first_step(self) -> int:
        """A branch begins at its parent's step."""
        return self.inputs.parent.step if self.inputs.parent else 0

    @property
    def last_step(self) -> int:
        return self.phases[-1].last_step

    @property
    def manifest(self) -> Manifest:
        first, *later = [phase.manifest for phase in self.phases]
        revisions = self.phases[-1].inputs.revisions  # Each phase has those of the ones before it too.
        return replace(first, revisions=revisions, later_phases=tuple(later), parent=self.inputs.parent)

    def phase_at(self, step: int) -> PhasePlan:
        """The phase that has this step, counted from 1."""
        return next((phase for phase in self.phases if step <= phase.last_step), self.phases[-1])

    def loaders(self, loader: Loader, batches: range) -> Iterator[tuple[Loader, range]]:
        """A phase's loader for each period of these batches, with the batches that are that period's."""
        for planner, own_batches in self.timeline.planners_of(batches):
            yield replace(loader, planner=planner), own_batches


def plan_run(inputs: RunInputs, workers: Workers = EVERY_CORE) -> RunPlan:
    """From the inputs of the first phase."""
    return plan_phases(read_phases(inputs), workers)


def plan_phases(inputs: PhaseInputs, workers: Workers = EVERY_CORE, *, unpacked: bool = False) -> RunPlan:
    """`unpacked` gives one example per row, where the config would pack several."""
    periods: list[Period] = []
    for parent_inputs, batches in inputs.of_parents:
        assert parent_inputs.resumed
        split, loader = load_split(parent_inputs, "train", unpacked=unpacked)
        periods += _periods(parent_inputs, split, loader, parent_inputs.resumed.first_step, batches)

    parent = inputs.own[0].parent
    branch_step = parent.step if parent else 0
    phases: list[PhasePlan] = []
    for phase_inputs in inputs.own:
        with in_phase(phase_inputs.phase_name):
            _require_usable_tokenizer(phase_inputs, is_fixed=bool(parent or inputs.own[0].resumed))
            phase = plan_phase(phase_inputs, phases[-1] if phases else None, workers)
        if unpacked:
            phase = replace(phase, loader=make_loader(phase_inputs, phase.dataset.train, unpacked=True))
        phases.append(phase)
        batches = range(max(phase.first_step, branch_step), phase.last_step)
        periods += _periods(phase_inputs, phase.dataset.train, phase.loader, phase.first_step, batches)

    _require_steps(inputs.own[0].config, branch_step, phases[-1].last_step)
    if inputs.own[0].versions.batch_order == 1 and len(distinct_periods(periods)) > 1:
        raise UserError(
            "The first release began this run, and its order of batches cannot go on with other data, another batch "
            "or another mask rate.\nKeep those, or begin a new run with model.init_from."
        )
    return RunPlan(phases, Timeline(periods))


def write_manifest_and_tokenizer(plan: RunPlan) -> None:
    """Store the manifest, the config and the code of `model.block` in the run's folder, and a new run's tokenizer."""
    inputs = plan.inputs
    inputs.folder.write_manifest(plan.manifest)
    inputs.folder.write_config(inputs.config)  # A new run from this file gets a schedule of its own length.
    if not inputs.resumed:
        inputs.tokenizer.save(inputs.folder.tokenizer)
    if plan.manifest.spec.block:
        store_block(plan.manifest.spec.block, inputs.folder.block_code)


def _periods(
    inputs: RunInputs, split: Split | LabelledSplit, loader: Loader, first_step: int, batches: range
) -> Iterator[Period]:
    """One for each level of a phase's ramp, and one for its full batches, as far as they have any of `batches`."""
    settings = inputs.config.batch
    sources = inputs.origins or range(len(split.source_names))
    sampling = (split.mixing, split.overlong, settings.packing, settings.tokens) if isinstance(split, Split) else None
    start = batches.start
    levels = [(level.tokens, first_step + level.steps.stop) for level in ramp_levels(settings)]
    for ramp_tokens, stop in [*levels, (None, batches.stop)]:
        if start < min(stop, batches.stop):
            yield Period(start, loader.planner, ramp_tokens, sources, sampling)
            start = stop


def _require_usable_tokenizer(inputs: RunInputs, *, is_fixed: bool) -> None:
    """A tokenizer that a run has begun with can only lack the sentinels of a longer phase."""
    try:
        require_usable_tokenizer(inputs.config, inputs.tokenizer)
    except UserError as error:
        if not is_fixed:
            raise
        raise UserError(
            f"{first_line(error)}\nA run keeps its tokenizer. Lower batch.max_length, or begin a new run with "
            "model.init_from, tokenizer.extra_ids and model.resize_vocab=true."
        ) from None


def _require_steps(config: Config, branch_step: int, last_step: int) -> None:
    if last_step > MAX_COUNT:
        raise UserError(f"The phases come to {last_step:,} steps, and the limit is {MAX_COUNT:,}.\nShorten them.")
    if last_step <= branch_step:
        raise UserError(
            f"train.branch_from is at step {branch_step:,}, and this config ends at step {last_step:,}.\n"
            f"A branch's steps count on from its parent's. Raise {last_steps_key(config)}, or add a phase."
        )
