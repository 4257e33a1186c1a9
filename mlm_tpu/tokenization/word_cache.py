"""A fast path for BERT's pipeline, where a word's ids do not depend on its neighbours: each word is encoded once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

_MAX_CACHED_WORDS = 1_000_000
_MAX_CACHED_WORD_LENGTH = 64


def words_are_independent(definition: Mapping[str, Any]) -> bool:
    """Whether this tokenizer.json has BERT's pipeline, which splits at every space and then drops the space."""
    normalizer = definition["normalizer"] or {}
    pre_tokenizer = definition["pre_tokenizer"] or {}
    first_step, *later_steps = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    return (
        normalizer.get("type") in (None, "BertNormalizer", "Lowercase")
        and first_step.get("type") == "BertPreTokenizer"
        and all(step["type"] == "Split" for step in later_steps)
        # An ordinary added token could span a space.
        and all(token["special"] for token in definition["added_tokens"])
    )


class WordEncoder:
    """Encodes records word by word with `encode`, and caches each word's ids."""

    def __init__(self, encode: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode = encode
        # The ids are packed into bytes, since the garbage collector would have to traverse a million lists.
        self._cache: dict[str, bytes] = {}

    def encode_flat(self, records: list[str], dtype: DTypeLike) -> tuple[NDArray[np.integer], NDArray[np.int64]]:
        """The records' ids concatenated, [tokens], and each record's length, [records]."""
        words_per_record = pc.split_pattern(pa.array(records, pa.large_string()), " ")
        words = words_per_record.values.dictionary_encode()
        distinct_words = words.dictionary.to_pylist()
        ids_per_distinct_word = pa.array(self._packed_ids(distinct_words, dtype), pa.large_binary())
        ids_per_word = ids_per_distinct_word.take(words.indices)

        # Arrow keeps binary values back to back, so its data buffer already is the concatenated ids.
        _, offsets_buffer, data_buffer = ids_per_word.buffers()
        word_byte_offsets = np.frombuffer(offsets_buffer, np.int64)  # [words + 1]
        record_byte_offsets = word_byte_offsets[words_per_record.offsets.to_numpy()]  # [records + 1]
        record_offsets = record_byte_offsets // np.dtype(dtype).itemsize
        tokens = np.frombuffer(data_buffer or b"", dtype, count=record_offsets[-1])
        return tokens, np.diff(record_offsets)

    def _packed_ids(self, words: list[str], dtype: DTypeLike) -> list[bytes]:
        """The ids of each word, as the bytes of an array."""
        new_words = [word for word in words if word not in self._cache]
        new_ids = self._encode(new_words)
        encoded = {word: np.array(ids, dtype).tobytes() for word, ids in zip(new_words, new_ids, strict=True)}
        if len(self._cache) < _MAX_CACHED_WORDS:
            short_words = {word: ids for word, ids in encoded.items() if len(word) <= _MAX_CACHED_WORD_LENGTH}
            self._cache.update(short_words)
        return [encoded[word] if word in encoded else self._cache[word] for word in words]
