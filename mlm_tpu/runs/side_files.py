"""The JSON files that a run derives from its state. No command needs one, so a damaged one is left out."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter

from mlm_tpu import console
from mlm_tpu.runs.folder import RunFolder
from mlm_tpu.storage import Location


class _Summary(BaseModel, strict=True, extra="allow"):
    steps: int
    train_programs: int
    buckets: list[int]
    fill: float
    parameters: int
    tokens: int
    skipped_steps: int
    exported_step: int
    validation_loss: float | None


class _Overview(BaseModel, strict=True, allow_inf_nan=False):
    buckets: list[NonNegativeInt]
    fill: float
    steps: int
    parameters: int
    input_lengths: Annotated[list[float], Field(min_length=2)]
    account: list[str]
    unigram_entropy: float | None  # None for fine-tuning


class _Versions(BaseModel, strict=True):
    first_step: int
    versions: dict[str, str]


def read_summary(folder: RunFolder) -> dict[str, Any] | None:
    return _read(folder.summary, _Summary)


def read_overview(folder: RunFolder) -> dict[str, Any] | None:
    return _read(folder.overview, _Overview)


def read_samples(folder: RunFolder) -> list[str] | None:
    return _read(folder.samples, list[str])


def read_versions(folder: RunFolder) -> list[dict[str, Any]] | None:
    return _read(folder.versions, list[_Versions])


def _read(path: Location, schema: Any) -> Any:
    """None if the file is missing or damaged."""
    if not path.exists():
        return None
    adapter = TypeAdapter(schema)
    try:
        return adapter.dump_python(adapter.validate_json(path.read_bytes()))
    except ValueError:
        console.warn(f"{path} is damaged, and is left out. Training writes it anew.")
        return None
