"""Most words of a text are repeats. Where a word's ids do not depend on its neighbours, each is encoded once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MOST_REMEMBERED, _LONGEST_REMEMBERED = 1_000_000, 64


def stand_alone(definition: Mapping[str, Any]) -> bool:
    """Whether this tokenizer.json has BERT's pipeline, which cuts at every space and then forgets it."""
    normalizer, splitter = (definition[part] or {} for part in ("normalizer", "pre_tokenizer"))
    first, *later = splitter.get("pretokenizers") or [splitter]
    return (
        normalizer.get("type") in (None, "BertNormalizer", "Lowercase")
        and first.get("type") == "BertPreTokenizer"
        and all(step["type"] == "Split" for step in later)
        and all(token["special"] for token in definition["added_tokens"])
    )


class WordEncoder:
    def __init__(self, encode: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode = encode
        self._known: dict[str, bytes] = {}  # Bytes, since the garbage collector would go through lists.

    def __call__(self, records: list[str], dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        """The ids end to end, and how many each record has."""
        by_record = pc.split_pattern(pa.array(records, pa.large_string()), " ")
        words = by_record.values.dictionary_encode()
        by_word = pa.array(self._packed(words.dictionary.to_pylist(), dtype), pa.large_binary()).take(words.indices)
        _, offsets, data = by_word.buffers()
        edges = np.frombuffer(offsets, np.int64)[by_record.offsets.to_numpy()] // np.dtype(dtype).itemsize
        return np.frombuffer(data or b"", dtype, edges[-1]), np.diff(edges)

    def _packed(self, words: list[str], dtype: Any) -> list[bytes]:
        new = [word for word in words if word not in self._known]
        found = {word: np.array(ids, dtype).tobytes() for word, ids in zip(new, self._encode(new), strict=True)}
        if len(self._known) < _MOST_REMEMBERED:
            self._known.update({word: ids for word, ids in found.items() if len(word) <= _LONGEST_REMEMBERED})
        return [found[word] if word in found else self._known[word] for word in words]
