"""Records that are longer than a model allows."""

from typing import Literal, NamedTuple, get_args

from mlm_tpu.errors import UserError

Overlong = Literal["error", "split", "truncate"]


class Chunk(NamedTuple):
    record: int
    ids: list[int]


def cut_into_chunks(records: list[list[int]], max_tokens: int, overlong: Overlong) -> list[Chunk]:
    """Chunks that fit a row, longest first."""
    if overlong not in get_args(Overlong):
        raise UserError(f"overlong={overlong!r} is unknown.\nUse 'error', 'split' or 'truncate'.")
    too_long = [record for record, ids in enumerate(records) if len(ids) > max_tokens]
    if too_long and overlong == "error":
        raise UserError(
            f"{len(too_long):,} record(s) have more than the {max_tokens:,} tokens that the model takes; the first is "
            f"record {too_long[0] + 1:,}, with {len(records[too_long[0]]):,}.\n"
            "Set overlong (--overlong) to split, to use all their tokens, or to truncate."
        )
    if overlong == "truncate":
        records = [ids[:max_tokens] for ids in records]
    chunks = [
        Chunk(record, ids[start : start + max_tokens])
        for record, ids in enumerate(records)
        for start in range(0, len(ids), max_tokens)
    ]
    return sorted(chunks, key=lambda chunk: len(chunk.ids), reverse=True)
