"""The values of options. They need no JAX, so that `--help` can list them."""

from typing import Any, Literal, get_args

from mlm_tpu.errors import UserError

Overlong = Literal["error", "split", "truncate"]
Pooling = Literal["mean", "cls", "none"]


def require_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        *others, last = map(repr, get_args(choices))
        raise UserError(f"{name}={value!r} is unknown.\nUse {', '.join(others)} or {last}.")


def require_matching_score_options(has_wild_type: bool, overlong: Overlong, offset: int) -> None:
    if offset and not has_wild_type:
        raise UserError("offset (--offset) shifts the positions of variants.\nGive wild_type (--wild-type) too.")
    if overlong != "error" and has_wild_type:
        raise UserError(
            "overlong (--overlong) has no effect on variants: a long wild type is cut around each position.\nRemove it."
        )
