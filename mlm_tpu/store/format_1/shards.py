"""A shard: one Arrow file of a token store, with one record per row.

Its columns are `tokens`, the record's ids without special tokens; `hash`, the hash of its text; and with
`data.holdout_by` also `group`, the hash of its holdout group. Its metadata has counts of the text that went into it.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mlm_tpu.prefetch import map_ahead
from mlm_tpu.readers.corpus import content_hash
from mlm_tpu.tokenization.tokenizer import Tokenizer

COUNTS_KEY = "tally"  # The stored name of the counts, in a shard's metadata and in a store's JSON files.

_CHUNK_CHARACTERS = 1 << 20
_MAX_WORKERS = 12
_ASCII_CODES = 128


class Record(NamedTuple):
    """A record that is ready to be tokenized."""

    text: str  # empty if data.transform dropped the record
    group: str | None  # its holdout group, or None without data.holdout_by


def encode(records: Iterable[Record], tokenizer: Tokenizer) -> bytes:
    """Tokenize records, and return the bytes of their shard."""
    # The tokenizer's own threads use every core. These only keep it fed while other chunks are read or converted.
    cores = os.cpu_count() or 1
    workers = min(2 + cores // 8, _MAX_WORKERS)
    tokenizer.encode([""])  # Fills the tokenizer's cached properties once, before the threads race for them.

    batches = []
    counts = Counter[str]()
    tokenize = partial(_tokenize_chunk, tokenizer=tokenizer)
    with closing(map_ahead(tokenize, _chunks(records), workers=workers, ahead=workers)) as tokenized:
        for batch, chunk_counts in tokenized:
            batches.append(batch)
            counts.update(chunk_counts)
    return serialize(pa.concat_batches(batches), counts)


def serialize(batch: pa.RecordBatch, counts: dict[str, int]) -> bytes:
    """The bytes of a shard with these rows and counts."""
    batch = batch.replace_schema_metadata({COUNTS_KEY: json.dumps(counts, sort_keys=True)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def memory_map(file: Path) -> pa.RecordBatch:
    """Map a shard into memory."""
    # The mapping outlives the file descriptor, and a store may have more shards than a process has descriptors.
    with pa.memory_map(str(file)) as source:
        return pa.ipc.open_file(source).get_batch(0)


def read_counts(shard: pa.RecordBatch) -> Counter[str]:
    """The counts in a shard's metadata."""
    return Counter(json.loads(shard.schema.metadata[COUNTS_KEY.encode()]))


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Group records into lists of about `_CHUNK_CHARACTERS` characters."""
    chunk: list[Record] = []
    characters = 0
    for record in records:
        if characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            characters = 0
        chunk.append(record)
        characters += len(record.text) + 1
    yield chunk


def _tokenize_chunk(records: list[Record], tokenizer: Tokenizer) -> tuple[pa.RecordBatch, Counter[str]]:
    """The rows and the counts of a chunk. A record that was dropped, or has no token, is counted but gets no row."""
    kept = [record for record in records if record.text]
    texts = [record.text for record in kept]
    tokens, lengths = tokenizer.encode_flat(texts)
    has_tokens = lengths > 0

    offsets = np.append(0, np.cumsum(lengths[has_tokens]))
    columns = {
        "tokens": pa.LargeListArray.from_arrays(offsets, tokens),
        "hash": _hashes(texts)[has_tokens],
    }
    has_groups = records[0].group is not None
    if has_groups:
        groups = [record.group or "" for record in kept]
        columns["group"] = _hashes(groups)[has_tokens]

    counts = _count_text(texts)
    counts["dropped"] = len(records) - len(kept)
    counts["without_tokens"] = int(np.count_nonzero(~has_tokens))
    counts["unknown_tokens"] = int(np.count_nonzero(tokens == tokenizer.special_token_id("unk_token")))
    counts.update(count_dropped_text(texts, tokenizer))
    return pa.record_batch(columns), counts


def count_dropped_text(texts: list[str], tokenizer: Tokenizer) -> Counter[str]:
    """Counts of "characters" and of "dropped_characters". The stores of the first release lack them."""
    return Counter(characters=sum(map(len, texts)), dropped_characters=tokenizer.count_dropped(texts))


def _hashes(texts: list[str]) -> NDArray[np.uint64]:
    """[texts]: the content hash of each."""
    return np.array([content_hash(text) for text in texts], np.uint64)


def _count_text(texts: list[str]) -> Counter[str]:
    """Counts of "words", of "bytes", and of each ASCII character under its own name."""
    data = np.frombuffer(" ".join(texts).encode(), np.uint8)
    joining_spaces = max(len(texts) - 1, 0)
    counts = Counter[str]()

    is_space = data <= ord(" ")
    words_after_a_space = int(np.count_nonzero(is_space[:-1] & ~is_space[1:]))
    counts["words"] = words_after_a_space + 1 if texts else 0
    counts["bytes"] = len(data) - joining_spaces

    # In slices, because bincount widens each byte to 64 bits, and one record may be a chromosome.
    for start in range(0, len(data), _CHUNK_CHARACTERS):
        byte_counts = np.bincount(data[start : start + _CHUNK_CHARACTERS])
        for code, count in enumerate(byte_counts[:_ASCII_CODES].tolist()):
            if count:
                counts[chr(code)] += count
    counts[" "] -= joining_spaces
    return counts
