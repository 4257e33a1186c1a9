"""A run's folder, and the guard that keeps one run from writing over another."""

import stat
from itertools import count

from mlm_tpu import console, storage
from mlm_tpu.batching.building import BATCH_ORDERS
from mlm_tpu.config.keys import as_yaml
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError, first_line, require_format
from mlm_tpu.runs import format_1
from mlm_tpu.runs.block_files import with_stored_block
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.storage import Location

CHOOSE_ANOTHER_FOLDER = "Choose another output_dir, or pass --restart to set it aside and begin again."
_FORMATS = {1: format_1}
_STORE_FORMATS = (1, 2)


class RunFolder:
    def __init__(self, location: str) -> None:
        self.path = storage.locate(location)
        self._entries: list[Location] = []
        self.checkpoints = self._entry("checkpoints")
        self.hf = self._entry("hf")
        self.metrics = self._entry("metrics.jsonl")
        self.summary = self._entry("summary.json")
        self.report = self._entry("report.html")
        self.tensorboard = self._entry("tensorboard")
        self.tokenizer = self._entry("tokenizer")
        self.block_code = self._entry("block_code")
        self.config = self._entry("config.yaml")
        self.manifest = self._entry("run.json")
        self.overview = self._entry("overview.json")
        self.samples = self._entry("samples.json")
        self.versions = self._entry("package_versions.json")
        self.wandb_id = self._entry("wandb_run.json")

    def read_manifest(self) -> Manifest | None:
        """None until the run has a result. Before that there is nothing to lose, and any config may take the folder."""
        if not self.manifest.exists():
            return None
        stored = storage.read_json(self.manifest)
        results = (self.checkpoints, self.hf, self.metrics, self.summary, self.report)
        has_results = any(map(_has_content, results))
        try:
            require_format(stored["format"], _FORMATS, self.manifest)
            require_format(stored["schedule"], BATCH_ORDERS, f"The batch order of {self.path}")
            require_format(stored.get("token_store", 1), _STORE_FORMATS, f"The token store of {self.path}")
            if not has_results:
                return None
            return with_stored_block(_FORMATS[stored["format"]].from_json(stored), self.block_code)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
            raise UserError(f"{self.manifest} is damaged: {cause}.\nRestore it from a copy.") from None

    def write_manifest(self, manifest: Manifest) -> None:
        """In the run's own format."""
        storage.write_json(self.manifest, _FORMATS[manifest.versions.run].to_json(manifest))

    def write_config(self, config: Config) -> None:
        storage.write_text(self.config, as_yaml(config))

    def require_no_foreign_files(self) -> None:
        """Refuse a folder in which something else has taken the names that a run writes."""
        foreign = [] if self.manifest.exists() else self._existing_entries()
        if foreign:
            raise UserError(
                f"output_dir {self.path} holds {foreign[0].name}, which is not from a run of mlm-tpu.\n"
                f"{CHOOSE_ANOTHER_FOLDER}"
            )

    def set_aside(self) -> None:
        """Move the run into earlier/N. Other files in the folder, a corpus perhaps, stay where they are."""
        entries = self._existing_entries()
        if not entries:
            return
        candidates = (self.path / "earlier" / str(number) for number in count(1))
        target = next(path for path in candidates if not path.exists())
        for entry in entries:
            storage.move(entry, target / entry.name)
        console.say(f"The earlier run is now in {target}")

    def contains(self, location: str) -> bool:
        """Whether this place is among what `set_aside` moves."""
        return any(f"{storage.locate(location)}/".startswith(f"{entry}/") for entry in self._existing_entries())

    def _entry(self, name: str) -> Location:
        self._entries.append(self.path / name)
        return self.path / name

    def _existing_entries(self) -> list[Location]:
        return [entry for entry in self._entries if entry.exists()]


def _has_content(path: Location) -> bool:
    if not path.exists():
        return False
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        return any(not entry.name.endswith("tmp") for entry in storage.children(path))
    return status.st_size > 0
