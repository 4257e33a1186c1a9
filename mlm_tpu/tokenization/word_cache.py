"""A fast path for pipelines in which a word's ids do not depend on its neighbours: each word is encoded once."""

from collections.abc import Callable, Mapping
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

_MAX_CACHED_WORDS = 500_000  # about 80 MB, in each worker
_MAX_CACHED_WORD_LENGTH = 64
# Where words hardly repeat, whole records are encoded twice as fast. Among few words, that cannot be told.
_MAX_DISTINCT_SHARE = 0.5
_FEW_WORDS = 10_000

# In UTF-8, white space beyond ASCII begins with one of these bytes.
_LEAD_OF_2_BYTE_SPACE = 0xC2
_LEADS_OF_3_BYTE_SPACES = [0xE1, 0xE2, 0xE3]


def words_are_independent(definition: Mapping[str, Any]) -> bool:
    """Whether this tokenizer.json has BERT's or GPT-2's pipeline. Both split before a space that follows a word."""
    # An ordinary added token could span a space.
    if not all(token["special"] for token in definition["added_tokens"]):
        return False
    normalizer = (definition["normalizer"] or {}).get("type")
    pre_tokenizer = definition["pre_tokenizer"] or {}
    if pre_tokenizer.get("type") == "ByteLevel":
        return pre_tokenizer["use_regex"] and normalizer in (None, "Lowercase", "NFC")
    first_step, *later_steps = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    return (
        normalizer in (None, "BertNormalizer", "Lowercase")
        and first_step.get("type") == "BertPreTokenizer"
        and all(step["type"] == "Split" for step in later_steps)
    )


class WordEncoder:
    """Encodes records word by word with `encode`, and caches each word's ids. A word has the spaces before it."""

    def __init__(self, encode: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode = encode
        # The ids are packed into bytes, since the garbage collector would have to traverse as many lists.
        self._cache: dict[str, bytes] = {}

    def encode_flat(self, records: list[str], dtype: DTypeLike) -> tuple[NDArray[np.integer], NDArray[np.int64]]:
        """The records' ids concatenated, [tokens], and each record's length, [records]."""
        all_words, first_words = _split_into_words(records)
        words = all_words.dictionary_encode()
        if len(words.dictionary) > max(_MAX_DISTINCT_SHARE * len(words), _FEW_WORDS):
            return flatten(self._encode(records), dtype)
        distinct_words = words.dictionary.to_pylist()
        ids_per_distinct_word = pa.array(self._packed_ids(distinct_words, dtype), pa.large_binary())
        ids_per_word = ids_per_distinct_word.take(words.indices)

        # Arrow keeps binary values back to back, so its data buffer already is the concatenated ids.
        _, offsets_buffer, data_buffer = ids_per_word.buffers()
        word_byte_offsets = np.frombuffer(offsets_buffer, np.int64)  # [words + 1]
        record_offsets = word_byte_offsets[first_words] // np.dtype(dtype).itemsize  # [records + 1]
        tokens = np.frombuffer(data_buffer or b"", dtype, count=record_offsets[-1])
        return tokens, np.diff(record_offsets)

    def _packed_ids(self, words: list[str], dtype: DTypeLike) -> list[bytes | None]:
        """The ids of each word, as the bytes of an array."""
        packed_ids = list(map(self._cache.get, words))
        new_indices = [index for index, ids in enumerate(packed_ids) if ids is None]
        new_ids, lengths = flatten(self._encode([words[index] for index in new_indices]), dtype)
        data = new_ids.tobytes()
        offsets = np.append(0, np.cumsum(lengths)) * new_ids.itemsize

        has_room = len(self._cache) < _MAX_CACHED_WORDS
        for index, (start, stop) in zip(new_indices, pairwise(offsets.tolist()), strict=True):
            ids = data[start:stop]
            packed_ids[index] = ids
            if has_room and len(words[index]) <= _MAX_CACHED_WORD_LENGTH:
                self._cache[words[index]] = ids
        return packed_ids


def flatten(ids_per_text: list[list[int]], dtype: DTypeLike) -> tuple[NDArray[np.integer], NDArray[np.int64]]:
    """The ids concatenated, [tokens], and each text's length, [texts]."""
    lengths = np.fromiter(map(len, ids_per_text), np.int64, len(ids_per_text))
    return np.fromiter(chain.from_iterable(ids_per_text), dtype), lengths


def _split_into_words(records: list[str]) -> tuple[pa.LargeStringArray, NDArray[np.int64]]:
    """The words of all the records, and the index of each record's first word, [records + 1].

    No cut is made after what may be white space, since GPT-2 splits a run of that by what follows it.
    """
    _, offsets_buffer, data_buffer = pa.array(records, pa.large_string()).buffers()
    record_offsets = np.frombuffer(offsets_buffer, np.int64, len(records) + 1)
    data = np.frombuffer(data_buffer, np.uint8, record_offsets[-1])

    spaces = np.flatnonzero(data == ord(" "))
    may_follow_white_space = (
        (data.take(spaces - 1, mode="clip") <= ord(" "))
        | (data.take(spaces - 2, mode="clip") == _LEAD_OF_2_BYTE_SPACE)
        | np.isin(data.take(spaces - 3, mode="clip"), _LEADS_OF_3_BYTE_SPACES)
    )
    is_cut = np.zeros(len(data) + 1, bool)
    is_cut[spaces[~may_follow_white_space]] = True
    is_cut[record_offsets] = True
    word_offsets = np.flatnonzero(is_cut)  # [words + 1]

    words = pa.LargeStringArray.from_buffers(len(word_offsets) - 1, pa.py_buffer(word_offsets), data_buffer)
    return words, np.searchsorted(word_offsets, record_offsets)
