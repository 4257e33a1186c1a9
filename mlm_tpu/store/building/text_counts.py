"""What is counted of a corpus's text while it is tokenized. Stores keep these counts, so the keys are fixed."""

from collections import Counter

import numpy as np

from mlm_tpu.tokenization.tokenizer import Tokenizer

_ASCII_CODES = 128
_SLICE_BYTES = 1 << 20


def count_text(texts: list[str]) -> Counter[str]:
    """Counts of "words", of "bytes", and of each ASCII character under its own name."""
    data = np.frombuffer(" ".join(["", *texts]).encode(), np.uint8)  # a space before each text
    counts = Counter[str]()

    is_space = data <= ord(" ")
    counts["words"] = int(np.count_nonzero(is_space[:-1] & ~is_space[1:]))
    counts["bytes"] = len(data) - len(texts)

    # In slices, because bincount widens each byte to 64 bits, and one record may be a chromosome.
    for start in range(0, len(data), _SLICE_BYTES):
        byte_counts = np.bincount(data[start : start + _SLICE_BYTES])
        for code, count in enumerate(byte_counts[:_ASCII_CODES].tolist()):
            if count:
                counts[chr(code)] += count
    counts[" "] -= len(texts)
    return counts


def count_dropped_text(texts: list[str], tokenizer: Tokenizer) -> Counter[str]:
    """Counts of "characters" and of "dropped_characters". The stores of the first release lack them."""
    return Counter(characters=sum(map(len, texts)), dropped_characters=tokenizer.count_dropped(texts))
