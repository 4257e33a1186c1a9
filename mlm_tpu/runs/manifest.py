"""What was fixed when a run began."""

from dataclasses import dataclass, field, replace

from mlm_tpu.batching.packing import Bucket
from mlm_tpu.config.lengths import tokens_in_steps
from mlm_tpu.config.schema import Config
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.readers.model_code import ModelCode


@dataclass(frozen=True)
class FormatVersions:
    """A run keeps those that it began with. Each checkpoint names its own format."""

    run: int  # of run.json
    batch_order: int  # whatever decides batch n: the hashes, the sampler and the packer
    token_store: int


NEWEST_VERSIONS = FormatVersions(run=1, batch_order=2, token_store=2)


@dataclass(frozen=True)
class Parent:
    """The run that a branch began from."""

    step: int
    manifest: "Manifest"


@dataclass(frozen=True)
class Manifest:
    """Of one phase. That of the first stands for the whole run, and has the others."""

    versions: FormatVersions
    config: Config  # resolved
    fingerprints: dict[str, str]  # of each split that has files of its own, and of the objective's hooks
    spec: ModelSpec
    buckets: list[Bucket]
    lr_extensions: tuple[range, ...]
    revisions: dict[str, str] = field(default_factory=dict)  # the commit at which each Hub data set is read
    first_step: int = 0  # the steps of the phases before it
    later_phases: tuple["Manifest", ...] = ()
    parent: Parent | None = None

    @property
    def phases(self) -> tuple["Manifest", ...]:
        return (self, *self.later_phases)

    def with_block(self, block: ModelCode | None) -> "Manifest":
        """With the same block from another place, in every phase."""
        first, *later = [replace(phase, spec=replace(phase.spec, block=block)) for phase in self.phases]
        return replace(first, later_phases=tuple(later))

    def begun_by(self, step: int) -> list["Manifest"]:
        """The first phase, and the others that have a step up to this one."""
        return [self, *(phase for phase in self.later_phases if phase.first_step < step)]

    def at_step(self, step: int) -> "Manifest":
        return self.begun_by(step)[-1]

    def history(self, step: int) -> list[tuple["Manifest", range]]:
        """The phases that led to a step, those of the parents first, each with the batches that it gave, if any."""
        earlier = self.parent.manifest.history(self.parent.step) if self.parent else []
        branch_step = self.parent.step if self.parent else 0
        begun = self.begun_by(step)
        stops = [*(phase.first_step for phase in begun[1:]), step]
        own = [
            (phase, range(max(phase.first_step, branch_step), stop)) for phase, stop in zip(begun, stops, strict=True)
        ]
        return [*earlier, *own]

    def padded_tokens(self, step: int) -> int:
        """The token positions in all the batches that led to a step."""
        total = 0
        for phase, batches in self.history(step):
            if batches:
                total += tokens_in_steps(phase.config.batch, batches.stop - phase.first_step)
                total -= tokens_in_steps(phase.config.batch, batches.start - phase.first_step)
        return total


def versions_for(resumed: Manifest | None) -> FormatVersions:
    """A resumed run's own versions, or the newest for a new run."""
    return resumed.versions if resumed else NEWEST_VERSIONS
