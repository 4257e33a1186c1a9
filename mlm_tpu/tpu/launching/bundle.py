"""The archive that `launch` sends to the workers: this package, the config, and the local files that it names."""

import hashlib
import io
import json
import tarfile
from importlib import metadata
from pathlib import Path

from mlm_tpu.config.presets import PRESETS
from mlm_tpu.config.schema import Config
from mlm_tpu.tpu.job_files import config_files
from mlm_tpu.tpu.launching.environment import requirements_text, settings_script

_PACKAGE_DIR = Path(__file__).parents[2]
_JOB_SCRIPT = Path(__file__).with_name("job.sh")
_OWNER_ONLY = 0o600  # launch.env may hold a token.


class Bundle:
    """The files of one job. Its `digest` tells whether a worker runs this job or another."""

    def __init__(self, config: Config) -> None:
        self._launch = config.launch
        self._files = {"job.sh": _JOB_SCRIPT.read_bytes()}
        self._files |= config_files(config)
        self._files["settings.sh"] = settings_script(config.launch).encode()
        self._files["secrets.json"] = json.dumps(list(config.launch.env.values())).encode()  # to hide in the log
        if not config.launch.image:
            self._add_package(extras=["wandb"] if "wandb" in config.train.report_to else [])
        self.digest = _digest(self._files)

    def write(self, archive: Path) -> None:
        """Write the bundle as a .tar.gz file."""
        with tarfile.open(archive, "w:gz") as tar:
            for name, content in self._files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                entry.mode = _OWNER_ONLY
                tar.addfile(entry, io.BytesIO(content))
        archive.chmod(_OWNER_ONLY)

    def _add_package(self, extras: list[str]) -> None:
        """Add mlm_tpu itself, with its presets, version and requirements."""
        for file in _PACKAGE_DIR.rglob("*.py"):
            self._files[f"mlm_tpu/{file.relative_to(_PACKAGE_DIR)}"] = file.read_bytes()
        for preset in PRESETS.values():
            self._files[f"mlm_tpu/configs/{preset.name}"] = preset.read_bytes()
        version = metadata.version("mlm-tpu")
        self._files["mlm_tpu.dist-info/METADATA"] = f"Name: mlm-tpu\nVersion: {version}\n".encode()
        self._files["requirements.txt"] = requirements_text(self._launch.packages, extras).encode()


def _digest(files: dict[str, bytes]) -> str:
    listing = repr(sorted(files.items()))
    return hashlib.sha256(listing.encode()).hexdigest()[:16]
