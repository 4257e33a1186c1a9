"""A run's copy of the code of `model.block`. The user's file changes with the next idea, and the model still loads."""

from dataclasses import replace
from pathlib import Path

from mlm_tpu import storage
from mlm_tpu.readers.model_code import ModelCode
from mlm_tpu.runs.manifest import Manifest
from mlm_tpu.storage import Location


def store_block(block: ModelCode, folder: Location) -> None:
    block.require_unchanged()
    for name, file in block.portable_files().items():
        storage.write_bytes(folder / name, file.read_bytes())


def with_stored_block(manifest: Manifest, folder: Location) -> Manifest:
    """A run on this machine may run its block: its own copy, or else the module that it names. One in a bucket not."""
    block = manifest.spec.block
    if block is None or not isinstance(folder, Path):
        return manifest
    copy = folder / Path(block.location).name
    reference = f"{copy}:{block.name}" if copy.is_file() else block.reference
    return manifest.with_block(replace(block, reference=reference, may_run=True))
