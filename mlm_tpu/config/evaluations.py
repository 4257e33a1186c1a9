"""`evaluations`: downstream scores of a model, beside its validation loss. docs/evaluation.md describes the keys."""

from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator

from mlm_tpu.config.sources import SPLITS, ReadingOptions, Source, Sources
from mlm_tpu.config.values import MAX_COUNT, Section, Text

Kind = Literal["minimal_pairs", "variants", "similarity", "linear_probe"]
SourcesKey = Literal["path", "train"]


class _Keys(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


_COMMON_KEYS = ("name", "kind", "path", "max_records")
_FILE_KEYS = ("format", "column", "join", "header", "delimiter", "encoding", "on_error", "transform")
_KEYS_OF_KIND: dict[Kind, _Keys] = {
    "minimal_pairs": _Keys(("column", "pair")),
    "variants": _Keys(("wild_type", "label"), ("offset",)),
    "similarity": _Keys(("column", "pair", "label")),
    "linear_probe": _Keys(("label",), ("train", "split_column")),
}


class Evaluation(ReadingOptions):
    """One entry. Its validators' messages follow the entry's place, which `validation.py` puts before them."""

    name: Annotated[Text, Field(max_length=100)]
    kind: Kind
    path: Sources
    train: Sources | None = None  # what a linear probe is fitted on
    wild_type: Text | None = None
    offset: Annotated[int, Field(ge=-MAX_COUNT, le=MAX_COUNT)] | None = None

    def sources(self, key: SourcesKey) -> list[Source]:
        value = getattr(self, key) or ()
        items = value if isinstance(value, tuple) else (value,)
        if items and all(isinstance(item, str) for item in items):
            return [Source(path=items)]
        return [Source(path=item) if isinstance(item, str) else item for item in items]

    def options(self, source: Source) -> ReadingOptions:
        """A source's own reading options, and else the entry's. `max_records` applies once all rows are read."""
        given = _given(self) | _given(source)
        return ReadingOptions(**{key: given.get(key) for key in ReadingOptions.model_fields if key != "max_records"})

    @property
    def paths(self) -> list[str]:
        """All that it reads."""
        paths = [path for source in self._all_sources() for path in source.paths]
        return [*paths, self.wild_type] if self.wild_type else paths

    def _all_sources(self) -> list[Source]:
        return [*self.sources("path"), *self.sources("train")]

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.name in SPLITS:
            raise ValueError(f"{self.name} is the name of a split in metrics.jsonl.\nChoose another name.")
        if not self.name.isprintable():
            raise ValueError("the name has a character that cannot be printed.\nChoose another name.")
        return self

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        keys = _KEYS_OF_KIND[self.kind]
        used = {*_COMMON_KEYS, *_FILE_KEYS, *keys.required, *keys.optional}
        for source in self._all_sources():
            for key in ("weight", "max_records"):
                if key in _given(source):
                    raise ValueError(f"{key} would have no effect in one of its sources.\nRemove it there.")
            given = _given(self) | _given(self.options(source))
            for key in given:
                if key not in used:
                    raise ValueError(f"{key} would have no effect, because kind is {self.kind}.\nRemove it.")
            for key in keys.required:
                if key not in given:
                    raise ValueError(f"{key} is not set.\nGive {', '.join(keys.required)}, which {self.kind} needs.")
            if len(self.options(source).label_columns) > 1:
                raise ValueError("label names several columns.\nName one, and write an entry for each other.")
        return self

    @model_validator(mode="after")
    def _check_training_rows(self) -> Self:
        if self.kind != "linear_probe":
            return self
        has_split_column = [bool(self.options(source).split_columns) for source in self._all_sources()]
        if self.train and any(has_split_column):
            raise ValueError("train and split_column are both set.\nKeep one.")
        if not self.train and not all(has_split_column):
            raise ValueError("the probe has no rows to be fitted on.\nSet train, or split_column if path has them.")
        return self

    @model_serializer(mode="wrap")
    def _without_nulls(self, serialize: Any) -> Any:
        return {key: value for key, value in serialize(self).items() if value is not None}


def _given(section: Section) -> dict[str, Any]:
    return {key: value for key, value in section if value is not None}


def _require_distinct_names(evaluations: tuple[Evaluation, ...]) -> tuple[Evaluation, ...]:
    for name, count in Counter(evaluation.name for evaluation in evaluations).items():
        if count > 1:
            raise ValueError(f"{count} evaluations have the name {name}.\nGive each its own.")
    return evaluations


Evaluations = Annotated[
    tuple[Evaluation, ...],
    BeforeValidator(lambda value: () if value is None else value),  # `evaluations=` turns them off.
    AfterValidator(_require_distinct_names),
]
