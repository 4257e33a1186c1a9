"""From the inputs of a run's first phase to those of all its phases, and of the phases of its parents."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from mlm_tpu.commands.stages.branching import require_parents_hooks_may_run
from mlm_tpu.commands.stages.inputs import RunInputs, SourceGroup, SourceOrigin
from mlm_tpu.commands.stages.run_data import find_run_data
from mlm_tpu.commands.stages.sources import DataSources
from mlm_tpu.config.phases import Phase, phases_of
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError, first_line, in_phase
from mlm_tpu.readers.fingerprints import fingerprint
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.runs.resume import run_changes
from mlm_tpu.training.checkpoint_steps import complete_steps

_SourceKey = tuple[str, int]  # its fingerprint, and how many sources before it in the list have the same


class ParentPhase(NamedTuple):
    inputs: RunInputs  # of its training data. `resumed` has its manifest.
    batches: range  # those that it gave


class PhaseInputs(NamedTuple):
    of_parents: list[ParentPhase]
    own: list[RunInputs]

    @property
    def all(self) -> list[RunInputs]:
        return [*(phase.inputs for phase in self.of_parents), *self.own]


def read_phases(first: RunInputs, hosts: int = 1, revisions: dict[str, str] | None = None) -> PhaseInputs:
    """`revisions` has the commits of the Hub data sets that are settled already."""
    begun = first.resumed.begun_by(steps_done(first)) if first.resumed else []
    history = first.parent.manifest.history(first.parent.step) if first.parent else []
    pinned = dict(revisions or {})
    for manifest in (*(manifest for manifest, _ in history), *begun):
        pinned |= manifest.revisions

    own = [first]
    for number, phase in enumerate(phases_of(first.config)[1:], 1):
        with in_phase(phase.name):
            earlier = begun[number] if number < len(begun) else None
            own.append(_read_later_phase(own[-1], phase, earlier, hosts, pinned | own[-1].revisions))
    if len(own) == 1 and not history:
        return PhaseInputs([], own)

    origins: dict[_SourceKey, SourceOrigin] = {}
    of_parents = [
        ParentPhase(_with_origins(_read_parent_phase(manifest, own, hosts), origins), batches)
        for manifest, batches in history
    ]
    return PhaseInputs(of_parents, [_with_origins(inputs, origins) for inputs in own])


def steps_done(inputs: RunInputs) -> int:
    return max(complete_steps(inputs.folder.checkpoints), default=0) if inputs.resumed else 0


def _read_later_phase(
    previous: RunInputs, phase: Phase, earlier: Manifest | None, hosts: int, revisions: dict[str, str]
) -> RunInputs:
    """`earlier` is the phase as the run has begun it. One that has not begun may change freely."""
    config = phase.config
    inputs = replace(previous, config=config, phase_name=phase.name, resumed=None, pretrained=None)
    if _fingerprinted(config) != _fingerprinted(previous.config):
        data = find_run_data(config, earlier.fingerprints if earlier else {}, hosts, revisions)
        data.announce()
        inputs = replace(
            inputs,
            sources=data.sources,
            collate_hook=data.collate_hook,
            fingerprints=data.fingerprints,
            revisions=previous.revisions | data.revisions,
        )
    is_resumed = earlier and not run_changes(earlier, config, inputs.fingerprints)
    return replace(inputs, resumed=earlier) if is_resumed else inputs


def _fingerprinted(config: Config) -> tuple[object, ...]:
    return config.data, config.objective.collate, config.objective.extra_loss


def _read_parent_phase(manifest: Manifest, own: list[RunInputs], hosts: int) -> RunInputs:
    """Where its sources stand follows from its batches, so a branch needs its training data too."""
    first = own[0]
    places = {key: first.config.flat()[key] for key in ("output_dir", "data.cache_dir", "data.disk_limit_gb")}
    config = manifest.config.replace(places)
    wanted = manifest.fingerprints["train"]
    sources = next((inputs.sources for inputs in own if inputs.fingerprints["train"] == wanted), None)
    if sources is None:
        unneeded = ("data.validation", "data.test", "objective.collate", "objective.extra_loss")
        training_only = config.replace(dict.fromkeys(unneeded))
        require_parents_hooks_may_run(training_only, [inputs.config for inputs in own])
        try:
            data = find_run_data(training_only, manifest.fingerprints, hosts, manifest.revisions)
        except UserError as error:
            raise _parents_data_is_gone(first_line(error)) from None
        if data.fingerprints["train"] != wanted:
            raise _parents_data_is_gone(f"{', '.join(config.data.paths('train'))} holds other records than it did.")
        sources = data.sources
    return replace(
        first,
        config=config,
        resumed=manifest,
        sources=DataSources({"train": sources.corpora["train"]}, sources.cache),
        collate_hook=None,
        fingerprints={"train": wanted},
        phase_name=None,
    )


def _parents_data_is_gone(cause: str) -> UserError:
    return UserError(
        f"A branch needs the training data of train.branch_from, to tell what is left of it. {cause}\n"
        "Put that data back, run from the parent's working folder, or use model.init_from to take only weights."
    )


def _with_origins(inputs: RunInputs, origins: dict[_SourceKey, SourceOrigin]) -> RunInputs:
    """Sources that no earlier phase has are added to `origins`, as one group."""
    corpora = inputs.sources.corpora["train"]
    cache = inputs.sources.cache
    keys = []
    copies = Counter[str]()
    for corpus in corpora:
        content = fingerprint([corpus], cache)
        keys.append((content, copies[content]))
        copies[content] += 1

    new = {key: corpus for key, corpus in zip(keys, corpora, strict=True) if key not in origins}
    group = SourceGroup(replace(inputs, sources=DataSources({"train": list(new.values())}, cache)))
    origins |= {key: SourceOrigin(group, number) for number, key in enumerate(new)}
    inputs = replace(inputs, origins=tuple(origins[key] for key in keys))
    if not new:
        with in_phase(inputs.phase_name):
            _require_same_split_rules(inputs)
    return inputs


def _require_same_split_rules(inputs: RunInputs) -> None:
    settings = inputs.config.data
    for key in ("deduplicate",) if settings.validation else ("deduplicate", "holdout"):
        if all(getattr(origin.group.inputs.config.data, key) != getattr(settings, key) for origin in inputs.origins):
            raise UserError(
                f"data.{key} would have no effect, because a source keeps the records that it began with, and no "
                "source is new.\nLeave it as it was."
            )
