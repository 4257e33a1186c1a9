"""The `data` section: where the records are, and how to read them."""

import codecs
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_serializer, model_validator

from mlm_tpu.architectures import FineTuningTask, PretrainingTask
from mlm_tpu.config.marks import Mark, NoEffect, OnResume, no_effect_unless_task
from mlm_tpu.config.values import BelowOne, Count, HookName, Positive, Section, Size, Text

SPLITS = ("train", "validation", "test")

ALIASES: dict[str | None, dict[str, Any]] = {
    "header": {"true": 1, "false": 0},
    "delimiter": {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "},
}
_NOT_WITH_VALIDATION_FILES = NoEffect("data.validation", lambda config: bool(config.data.validation))
_NOT_WITH_CONCAT = NoEffect("batch.packing", lambda config: config.batch.packing == "concat")
_NOT_WITH_LABELS = no_effect_unless_task(*get_args(PretrainingTask))
_ONLY_WITH_LABELS = no_effect_unless_task(*get_args(FineTuningTask))
_ONLY_WITH_PAIRS = no_effect_unless_task("classification", "regression")

Column = Annotated[int | str, BeforeValidator(lambda value: int(value) if str(value).isdecimal() else value)]
Columns = Column | Annotated[tuple[Column, ...], Field(min_length=1)]
_Delimiter = Annotated[str, Field(pattern=r'^[^"\r\n]$')]
Format = Literal["text", "csv", "tsv", "json", "jsonl", "parquet", "arrow", "fasta", "conll"]


class ReadingOptions(Section):
    """None leaves a choice to the reader, or in a source to the `data` section.

    A corpus's fingerprint holds the names and values of those that are not None. So a new option must default to None,
    and none may be renamed, or stored runs would find that their data has changed.
    """

    format: Format | None = None
    unit: Literal["line", "paragraph", "file"] | None = None
    column: Columns | None = None
    pair: Annotated[Column | None, _ONLY_WITH_PAIRS] = None
    label: Annotated[Columns | None, _ONLY_WITH_LABELS] = None
    label_separator: Annotated[Text | None, Mark.VERBATIM, no_effect_unless_task("classification")] = None
    split_column: Annotated[Columns | None, _ONLY_WITH_LABELS] = None
    join: Annotated[str | None, Mark.VERBATIM] = None
    header: Count | None = None
    delimiter: Annotated[_Delimiter | None, Mark.VERBATIM] = None
    encoding: Text | None = None
    on_error: Literal["stop", "skip"] | None = None
    transform: Annotated[HookName | None, Mark.HOOK, Mark.PER_HOST] = None
    max_records: Size | None = None
    holdout_by: Annotated[Text | None, OnResume.DEFINES_RUN, _NOT_WITH_VALIDATION_FILES] = None

    @field_validator("format", "header", "delimiter", "encoding", mode="before")
    @classmethod
    def _replace_alias(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        if len(value) > 1:  # A delimiter may be one space.
            value = value.strip(" ") or value
        if value.lower() == "auto":
            return None
        return ALIASES.get(info.field_name, {}).get(value.lower(), value)

    @field_validator("encoding")
    @classmethod
    def _canonical_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "".encode(name)  # Refuses codecs that are not for text, such as base64.
        except LookupError:
            raise ValueError(f"data.encoding: {name} is unknown.\nUse a name such as utf-8 or cp1252.") from None
        return codecs.lookup(name).name

    @property
    def columns(self) -> tuple[int | str, ...]:
        return _as_tuple(self.column)

    @property
    def label_columns(self) -> tuple[int | str, ...]:
        return _as_tuple(self.label)

    @property
    def split_columns(self) -> tuple[int | str, ...]:
        return _as_tuple(self.split_column)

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
        return _as_tuple(self.path)

    @model_serializer(mode="wrap")
    def _without_nulls(self, serialize: Any) -> Any:
        return {key: value for key, value in serialize(self).items() if value is not None}


Sources = Text | Source | Annotated[tuple[Text | Source, ...], Field(min_length=1)]


class DataConfig(ReadingOptions):
    train: Annotated[Sources | None, Mark.PER_HOST] = None  # Only `evaluate` does without.
    validation: Annotated[Sources | None, Mark.PER_HOST] = None
    test: Annotated[Sources | None, Mark.PER_HOST, OnResume.MAY_CHANGE] = None
    holdout: Annotated[BelowOne, OnResume.DEFINES_RUN, _NOT_WITH_VALIDATION_FILES] = 0.01
    overlong: Annotated[
        Literal["auto", "split", "crop", "truncate"], OnResume.DEFINES_RUN, _NOT_WITH_CONCAT, _NOT_WITH_LABELS
    ] = "auto"
    deduplicate: Annotated[bool, OnResume.DEFINES_RUN] = False
    temperature: Annotated[Positive | None, OnResume.DEFINES_RUN, _NOT_WITH_LABELS] = None
    cache_dir: Annotated[Text | None, Mark.PER_HOST, Mark.WHOLE_RUN, OnResume.MAY_CHANGE] = None
    disk_limit_gb: Annotated[Positive | None, Mark.PER_HOST, Mark.WHOLE_RUN, OnResume.MAY_CHANGE, _NOT_WITH_LABELS] = (
        None
    )

    def sources(self, split: str) -> list[Source]:
        """A split's sources. A plain list of paths is one source, unless a temperature is to weigh them."""
        items = _as_tuple(getattr(self, split))
        only_paths = all(isinstance(item, str) for item in items)
        has_temperature = self.temperature and split == "train"
        if items and only_paths and not has_temperature:
            return [Source(path=items)]
        return [Source(path=item) if isinstance(item, str) else item for item in items]

    def paths(self, split: str) -> list[str]:
        """Those of all its sources."""
        return [path for source in self.sources(split) for path in source.paths]

    def options(self, source: Source, split: str) -> ReadingOptions:
        """A source's reading options: its own, and else this section's."""
        options = {key: getattr(self, key) for key in ReadingOptions.model_fields}
        if split != "train":
            options |= {"max_records": None, "holdout_by": None, "split_column": None}
        for key in options:
            if getattr(source, key) is not None:
                options[key] = getattr(source, key)
        return ReadingOptions(**options)

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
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


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return value if isinstance(value, tuple) else (value,)
