"""The form of an export. It needs no JAX, so that `--help` can list the choices."""

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["float32", "bfloat16"]
SentencePooling = Literal["mean", "cls"]


@dataclass(frozen=True)
class ExportOptions:
    dtype: Dtype = "float32"
    pooling: SentencePooling | None = None  # With one, Sentence Transformers loads the export too.
    repository: str | None = None  # owner/name, if the export goes to the Hub


DEFAULT_OPTIONS = ExportOptions()
