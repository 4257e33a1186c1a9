"""The kinds of value that config keys take, and the ways in which people type them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

MAX_COUNT = 2**31 - 1


def _parse_whole_number(value: Any, info: ValidationInfo) -> Any:
    """Let `1e5` and `100,000` stand for a whole number."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\d{1,20}(\.\d{0,20})?[eE]\+?\d{1,2}", value):
        return Decimal(value)
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", value):
        return value.replace(",", "")
    if re.fullmatch(r"[1-9]\d{0,2}\.000", value):
        units = value.removesuffix(".000")
        raise ValueError(f"{info.field_name} is {value}, which may be {units} or {units}000.\nWrite one of those.")
    return value


def _refuse_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("A name in the config has a NUL character.\nRemove it.")
    return text


def _parse_argument(value: Any) -> Any:
    """A config's scalars are text until a key's type converts them, and the user's own arguments have no type."""
    if isinstance(value, list):
        return [_parse_argument(item) for item in value]
    if isinstance(value, str):
        with suppress(ValueError):
            return TypeAdapter(bool | int | FiniteFloat).validate_json(value.lower(), strict=True)
    return value


WHOLE_NUMBER = BeforeValidator(_parse_whole_number)
Count = Annotated[int, Field(ge=0, lt=MAX_COUNT + 1), WHOLE_NUMBER]
Size = Annotated[int, Field(gt=0, lt=MAX_COUNT + 1), WHOLE_NUMBER]
TokenCount = Annotated[int, Field(gt=0, le=10**18), WHOLE_NUMBER]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_refuse_nul)]
HookName = Annotated[str, Field(pattern=r"^.+:\w+$"), AfterValidator(_refuse_nul)]
_Scalar = bool | int | float | str
Argument = Annotated[_Scalar | list[_Scalar] | None, BeforeValidator(_parse_argument)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    @field_validator("*", mode="before")
    @classmethod
    def _respell_choice(cls, value: Any, info: ValidationInfo) -> Any:
        """A choice may be typed in any case, and with or without its hyphen: `AdamW`, `Megatron BERT`."""
        if not isinstance(value, str) or info.field_name is None:
            return value
        choices = _choices(cls.model_fields[info.field_name].annotation)
        return next((choice for choice in choices if _letters(choice) == _letters(value)), value)


def _choices(annotation: Any) -> Iterator[str]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
        return
    for member in get_args(annotation):
        yield from _choices(member)


def _letters(text: str) -> str:
    return re.sub(r"[\s_-]", "", text).lower()
