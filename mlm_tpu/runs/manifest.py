"""What was fixed when a run began."""

from dataclasses import dataclass, field

from mlm_tpu.batching.packing import Bucket
from mlm_tpu.config.schema import Config
from mlm_tpu.models.spec import ModelSpec


@dataclass(frozen=True)
class FormatVersions:
    """A run keeps those that it began with. Each checkpoint names its own format."""

    run: int  # of run.json
    batch_order: int  # whatever decides batch n: the hashes, the sampler and the packer
    token_store: int


NEWEST_VERSIONS = FormatVersions(run=1, batch_order=2, token_store=2)


@dataclass(frozen=True)
class Manifest:
    versions: FormatVersions
    config: Config  # resolved
    fingerprints: dict[str, str]  # of each split that has files of its own, and of the collate hook
    spec: ModelSpec
    buckets: list[Bucket]
    lr_extensions: tuple[range, ...]
    revisions: dict[str, str] = field(default_factory=dict)  # the commit at which each Hub data set is read


def versions_for(resumed: Manifest | None) -> FormatVersions:
    """A resumed run's own versions, or the newest for a new run."""
    return resumed.versions if resumed else NEWEST_VERSIONS
