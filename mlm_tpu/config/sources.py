"""The `data` section: where the records are, and how to read them."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_serializer, model_validator

from mlm_tpu.config.values import BelowOne, Count, HookName, Positive, Section, Size, Text

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
Column = Annotated[int | str, BeforeValidator(lambda value: int(value) if str(value).isdecimal() else value)]
Format = Literal["text", "csv", "tsv", "json", "jsonl", "parquet", "arrow", "fasta"]


class ReadingOptions(Section):
    """None leaves a choice to the reader, or in a source to the `data` section."""

    format: Format | None = None
    unit: Literal["line", "paragraph", "file"] | None = None
    column: Column | Annotated[tuple[Column, ...], Field(min_length=1)] | None = None
    join: str | None = None
    header: Count | None = None
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    encoding: Text | None = None
    on_error: Literal["stop", "skip"] | None = None
    transform: HookName | None = None
    max_records: Size | None = None
    holdout_by: Text | None = None

    @field_validator("format", "header", "delimiter", "encoding", mode="before")
    @classmethod
    def _other_spellings(cls, value: Any, about: Any) -> Any:
        spellings = {"header": {"true": 1, "false": 0}, "delimiter": _DELIMITER_NAMES}.get(about.field_name, {})
        return {"auto": None, **spellings}.get(value.lower(), value) if isinstance(value, str) else value  # type: ignore[dict-item]

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return name and "".encode(name).decode(name) + codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"data.encoding: {name} is unknown.\nUse a name such as utf-8 or cp1252.") from None

    @property
    def columns(self) -> tuple[int | str, ...]:
        return self.column if isinstance(self.column, tuple) else () if self.column is None else (self.column,)

    @property
    def group_column(self) -> str | None:
        return None if self.holdout_by == "file" else self.holdout_by


class Source(ReadingOptions):
    path: Text | Annotated[tuple[Text, ...], Field(min_length=1)]
    name: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    weight: Positive | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    @model_serializer(mode="wrap")
    def _without_nulls(self, serialize: Any) -> Any:
        return {key: value for key, value in serialize(self).items() if value is not None}


Sources = Text | Source | Annotated[tuple[Text | Source, ...], Field(min_length=1)]


class DataConfig(ReadingOptions):
    train: Sources
    validation: Sources | None = None
    test: Sources | None = None
    holdout: BelowOne = 0.01
    overlong: Literal["auto", "split", "crop", "truncate"] = "auto"
    deduplicate: bool = False
    temperature: Positive | None = None
    cache_dir: Text | None = None

    def sources(self, split: str) -> list[Source]:
        """A plain list of paths is one source, unless a temperature is to weigh them."""
        given = getattr(self, split)
        items = given if isinstance(given, tuple) else () if given is None else (given,)
        if items and all(isinstance(item, str) for item in items) and not (self.temperature and split == "train"):
            return [Source(path=items)]
        return [Source(path=item) if isinstance(item, str) else item for item in items]

    def options(self, source: Source, split: str) -> ReadingOptions:
        inherited = {key: getattr(self, key) for key in ReadingOptions.model_fields}
        if split != "train":
            inherited |= {"max_records": None, "holdout_by": None}
        own = {key: value for key in inherited if (value := getattr(source, key)) is not None}
        return ReadingOptions(**inherited | own)

    @model_validator(mode="after")
    def _weights_are_complete(self) -> Self:
        weights = [source.weight for source in self.sources("train")]
        if any(weights) and not all(weights):
            raise ValueError("Only some sources of data.train have a weight.\nGive one to each, or to none.")
        if self.temperature and (any(weights) or len(weights) == 1):
            cause = "its sources have weights" if any(weights) else "it is a single source"
            raise ValueError(f"data.temperature would have no effect on data.train, because {cause}.\nRemove it.")
        for split in ("validation", "test"):
            if any(source.weight for source in self.sources(split)):
                raise ValueError(f"A weight would have no effect in data.{split}, which is scored whole.\nRemove it.")
        return self
