"""The kinds of value that config keys take."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_COUNT = 2**31 - 1


def _parse_scientific(value: Any) -> Any:
    """Let `1e5` stand for a whole number."""
    is_scientific = isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", value)
    return Decimal(value) if is_scientific else value


Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_parse_scientific)]
Size = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_parse_scientific)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
HookName = Annotated[str, Field(pattern=r"^.+:\w+$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
