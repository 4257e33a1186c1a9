"""What a tokenizer's source says besides its pipeline. A run stores it, since the source may be gone by the export."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mlm_tpu import storage

# "pipeline": the source has a pipeline of its own, or the tokenizer was trained here.
# "vocabulary": a pipeline was built for the source's tokens.
# "sentencepiece": that library encodes, and the pipeline is for Transformers.
# "unrecorded": the first release saved it.
OriginKind = Literal["pipeline", "vocabulary", "sentencepiece", "unrecorded"]

ORIGIN_FILE = "origin.json"
_SENTENCEPIECE_FILE = "origin.model"


@dataclass(frozen=True)
class Origin:
    kind: OriginKind = "pipeline"
    settings: dict[str, Any] = field(default_factory=dict)  # from its tokenizer_config.json
    sentencepiece_name: str | None = None  # the file name under which its Transformers class looks for the model
    sentencepiece_model: bytes = field(default=b"", repr=False)
    source: str | None = None  # as the config names it; not stored

    @classmethod
    def open(cls, folder: storage.Location) -> "Origin":
        """Read what `save` wrote."""
        if not (folder / ORIGIN_FILE).exists():
            return cls("unrecorded")
        stored = storage.read_json(folder / ORIGIN_FILE)
        name = stored["sentencepiece_name"]
        model = (folder / _SENTENCEPIECE_FILE).read_bytes() if name else b""
        return cls(stored["kind"], stored["settings"], name, model)

    def save(self, folder: storage.Location) -> None:
        if self.sentencepiece_name:
            storage.write_bytes(folder / _SENTENCEPIECE_FILE, self.sentencepiece_model)
        stored = {"kind": self.kind, "settings": self.settings, "sentencepiece_name": self.sentencepiece_name}
        storage.write_json(folder / ORIGIN_FILE, stored)
