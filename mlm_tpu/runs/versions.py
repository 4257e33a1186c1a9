"""The versions of the code and of its main libraries with which a run has trained."""

import hashlib
import platform
from importlib import metadata
from pathlib import Path

from mlm_tpu import storage
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.runs.side_files import read_versions

_PACKAGES = (
    "mlm-tpu",
    "jax",
    "jaxlib",
    "libtpu",
    "flax",
    "optax",
    "orbax-checkpoint",
    "numpy",
    "tokenizers",
    "transformers",
)


def record_versions(folder: RunFolder, step: int) -> None:
    """Add an entry for the steps after this one, unless the last entry has the same versions."""
    entries = [entry for entry in read_versions(folder) or [] if entry["first_step"] <= step]
    versions = _current_versions()
    if not entries or entries[-1]["versions"] != versions:
        entries.append({"first_step": step + 1, "versions": versions})
    storage.write_json(folder.versions, entries)


def _current_versions() -> dict[str, str]:
    installed = {name: metadata.version(name) for name in _PACKAGES if any(metadata.distributions(name=name))}
    return {"python": platform.python_version(), "source": _source_digest(), **installed}


def _source_digest() -> str:
    """A hash of this package's Python files. It tells commits and local edits apart, with or without git."""
    package = Path(__file__).parents[1]
    content_hash = hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        content_hash.update(file.relative_to(package).as_posix().encode() + b"\0" + file.read_bytes())
    return content_hash.hexdigest()[:12]
