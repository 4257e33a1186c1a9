"""Records that are longer than a model allows."""

from typing import Literal, get_args

from mlm_tpu.errors import UserError

Overlong = Literal["error", "split", "truncate"]


def fitting_pieces(records: list[list[int]], longest: int, overlong: Overlong) -> list[tuple[int, list[int]]]:
    """What fits a row, with its record's number, in order of length."""
    if overlong not in get_args(Overlong):
        raise UserError(f"overlong={overlong!r} is unknown.\nUse 'error', 'split' or 'truncate'.")
    if overlong == "error" and (long := [number for number, ids in enumerate(records) if len(ids) > longest]):
        raise UserError(
            f"{len(long):,} record(s) have more than the {longest:,} tokens that the model takes; the first is "
            f"record {long[0] + 1:,}, with {len(records[long[0]]):,}.\n"
            "Set overlong (--overlong) to split, to use all their tokens, or to truncate."
        )
    if overlong == "truncate":
        records = [ids[:longest] for ids in records]
    pieces = [
        (n, ids[start : start + longest]) for n, ids in enumerate(records) for start in range(0, len(ids), longest)
    ]
    return sorted(pieces, key=lambda piece: len(piece[1]))
