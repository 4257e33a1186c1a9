"""Records that were tokenized before they were saved: checking their ids, and removing their special tokens."""

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.pieces import RecordChunk, TokenIds
from mlm_tpu.tokenization.tokenizer import Tokenizer


def check_token_ids(
    chunk: RecordChunk, tokenizer: Tokenizer, context: ReadContext
) -> tuple[NDArray[np.integer], NDArray[np.int64]]:
    """The ids to store, [tokens], and each record's length, [records], as `Tokenizer.encode_flat` gives them for text.

    Text never gives a special token but the unknown one, and span corruption would make a target of any. So the others
    are removed, wherever they stand. A bad record that data.on_error=skip leaves out has length 0.
    """
    assert isinstance(chunk.records, TokenIds)
    ids, lengths = chunk.records
    is_kept_id, is_bad_id = _id_tables(tokenizer)
    table_indices = np.where((ids >= 0) & (ids < tokenizer.size), ids, tokenizer.size)
    owners = np.repeat(np.arange(len(lengths)), lengths)  # [tokens]: the record of each

    bad_positions = np.flatnonzero(is_bad_id[table_indices])
    bad_records, firsts = np.unique(owners[bad_positions], return_index=True)
    for record, token_id in zip(bad_records.tolist(), ids[bad_positions[firsts]].tolist(), strict=True):
        context.report_bad_record(chunk.places[record], *_cause_and_remedy(token_id, tokenizer))

    is_in_good_record = ~np.isin(owners, bad_records)
    is_kept = is_in_good_record & is_kept_id[table_indices]
    context.counts["special_tokens"] += int(np.count_nonzero(is_in_good_record & ~is_kept))
    dtype = np.uint16 if tokenizer.size <= 1 << 16 else np.int32
    return ids[is_kept].astype(dtype), np.bincount(owners[is_kept], minlength=len(lengths))


def _id_tables(tokenizer: Tokenizer) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """[size + 1] each: whether an id is stored, and whether it is an error. The last stands for any id out of range."""
    is_kept = np.append(tokenizer.is_text_token, False)
    is_bad = ~is_kept
    is_bad[list(tokenizer.special_ids - _mask_ids(tokenizer))] = False
    unknown_id = tokenizer.special_token_id("unk_token")
    # GPT-2 has one token for unknown text, for the end of a text and for padding.
    other_roles = [key for key in tokenizer.special_tokens_map if key != "unk_token"]
    if unknown_id is not None and unknown_id not in map(tokenizer.special_token_id, other_roles):
        is_kept[unknown_id] = True
    return is_kept, is_bad


def _mask_ids(tokenizer: Tokenizer) -> set[int | None]:
    return {tokenizer.special_token_id("mask_token"), *tokenizer.sentinels}


def _cause_and_remedy(token_id: int, tokenizer: Tokenizer) -> tuple[str, str]:
    if token_id in _mask_ids(tokenizer):
        cause = f"the token id {token_id} is {tokenizer.backend.id_to_token(token_id)}, so the record is masked already"
        return cause, "Save the ids before masking, and check that this tokenizer made them"
    cause = f"the token id {token_id} is not in the tokenizer's vocabulary of {tokenizer.size:,}"
    return cause, "Set tokenizer.source to the tokenizer that made the ids"
