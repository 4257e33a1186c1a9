"""A run's folder, and the guard that keeps one run from writing over another."""

from dataclasses import asdict, dataclass
from itertools import count
from typing import Any

from mlm_tpu import console
from mlm_tpu import storage
from mlm_tpu.batching import planner
from mlm_tpu.batching.packing import Bucket
from mlm_tpu.config.effects import as_yaml, effective_values
from mlm_tpu.config.schema import Config, nest
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.errors import UserError, require_format
from mlm_tpu.models.spec import ModelSpec

FORMAT = 1
_RESULTS = ("checkpoints", "hf", "metrics.jsonl", "summary.json", "report.html")
_ENTRIES = (*_RESULTS, "tensorboard", "tokenizer", "config.yaml", "run.json", "overview.json", "samples.json")
ANOTHER_FOLDER = "Choose another output_dir, or pass --restart to set it aside and begin again."


@dataclass(frozen=True)
class Manifest:
    """What was fixed when a run began."""

    config: Config
    data: dict[str, str]  # the fingerprint of each split that was given
    spec: ModelSpec
    buckets: list[Bucket]


class Run:
    def __init__(self, location: str) -> None:
        self.folder = storage.locate(location)
        self.checkpoints, self.hf = self.folder / "checkpoints", self.folder / "hf"
        self.metrics, self.summary = self.folder / "metrics.jsonl", self.folder / "summary.json"
        self.tensorboard, self.tokenizer = self.folder / "tensorboard", self.folder / "tokenizer"
        self.config, self.report = self.folder / "config.yaml", self.folder / "report.html"
        self.overview, self.samples = self.folder / "overview.json", self.folder / "samples.json"
        self._manifest = self.folder / "run.json"

    def manifest(self) -> Manifest | None:
        """None until the run has a result. Before that there is nothing to lose, and any config may take the folder."""
        if not self._manifest.exists():
            return None
        stored = storage.read_json(self._manifest)
        require_format(stored["format"], FORMAT, self._manifest)
        require_format(stored["schedule"], planner.VERSION, f"The batch order of {self.folder}")
        if not any(_holds_something(self.folder / name) for name in _RESULTS):
            return None
        config, buckets = Config.model_validate(nest(stored["config"])), [Bucket(**b) for b in stored["buckets"]]
        return Manifest(config, stored["data"], ModelSpec(**stored["model"]), buckets)

    def require_ours(self) -> None:
        """Refuse a folder in which something else has taken the names that a run writes."""
        if not self._manifest.exists() and (taken := self._entries()):
            raise UserError(
                f"output_dir {self.folder} holds {taken[0].name}, which is not from a run of mlm-tpu.\n{ANOTHER_FOLDER}"
            )

    def write(self, manifest: Manifest, tokenizer: Tokenizer | None) -> None:
        stored: dict[str, Any] = {
            "format": FORMAT,
            "schedule": planner.VERSION,
            "config": effective_values(manifest.config),
            "data": manifest.data,
            "model": asdict(manifest.spec),
            "buckets": [asdict(bucket) for bucket in manifest.buckets],
        }
        storage.write_json(self._manifest, stored)
        storage.write_text(self.config, as_yaml(manifest.config))
        if tokenizer:
            tokenizer.save(self.tokenizer)

    def set_aside(self) -> None:
        """Move the run into earlier/N. Other files in the folder, a corpus perhaps, stay where they are."""
        if entries := self._entries():
            aside = next(path for n in count(1) if not (path := self.folder / "earlier" / str(n)).exists())
            for entry in entries:
                storage.move(entry, aside / entry.name)
            console.say(f"The earlier run is now in {aside}")

    def owns(self, location: str) -> bool:
        return any(f"{storage.locate(location)}/".startswith(f"{entry}/") for entry in self._entries())

    def _entries(self) -> list[storage.Location]:
        return [self.folder / name for name in _ENTRIES if (self.folder / name).exists()]


def _holds_something(path: storage.Location) -> bool:
    if path.is_dir():
        return any(not entry.name.endswith("tmp") for entry in path.iterdir())
    return path.exists() and path.stat().st_size > 0
