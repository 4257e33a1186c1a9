"""One Arrow file of a token store: a record to a row, and in its metadata the counts of what went into it."""

import json
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

from mlm_tpu.readers.corpus import content_hash
from mlm_tpu.tokenization.tokenizer import Tokenizer

Record = tuple[str, str | None]  # its text, which is empty if it was dropped, and its group for the hold-out
_CHARACTERS_AT_ONCE = 1 << 20


def encode(records: Iterable[Record], tokenizer: Tokenizer) -> bytes:
    """The tokenizer's own threads use every core. Ours keep it fed while other chunks are read or converted."""
    workers = min(2 + (os.cpu_count() or 1) // 8, 12)
    batches, tally = [], Counter[str]()
    pending: deque[Future[tuple[pa.RecordBatch, Counter[str]]]] = deque()

    def collect(leave: int) -> None:
        while len(pending) > leave:
            batch, counts = pending.popleft().result()
            batches.append(batch)
            tally.update(counts)

    tokenizer.encode([""])  # Builds its parts once, before the threads ask for them.
    with ThreadPoolExecutor(workers) as pool:
        for chunk in _chunks(records):
            pending.append(pool.submit(_tokenize, chunk, tokenizer))
            collect(leave=workers)
        collect(leave=0)
    return serialize(pa.concat_batches(batches), tally)


def serialize(batch: pa.RecordBatch, tally: dict[str, int]) -> bytes:
    batch, sink = batch.replace_schema_metadata({"tally": json.dumps(tally, sort_keys=True)}), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def mapped(file: Path) -> pa.RecordBatch:
    with pa.memory_map(str(file)) as source:  # The mapping outlives the open file, of which a process has few.
        return pa.ipc.open_file(source).get_batch(0)


def tally_of(shard: pa.RecordBatch) -> Counter[str]:
    return Counter(json.loads(shard.schema.metadata[b"tally"]))


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk: list[Record] = []
    characters = 0
    for record in records:
        if characters >= _CHARACTERS_AT_ONCE:
            yield chunk
            chunk, characters = [], 0
        chunk.append(record)
        characters += len(record[0]) + 1
    yield chunk


def _tokenize(records: list[Record], tokenizer: Tokenizer) -> tuple[pa.RecordBatch, Counter[str]]:
    texts = [text for text, _ in records if text]
    tokens, lengths = tokenizer.encode_flat(texts)
    columns = {"hash": np.array([content_hash(text) for text in texts], np.uint64)}
    if records[0][1] is not None:
        columns["group"] = np.array([content_hash(group or "") for text, group in records if text], np.uint64)
    columns = {name: values[lengths > 0] for name, values in columns.items()}
    lists = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths[lengths > 0])), tokens)

    tally = _count_characters(texts)
    tally["dropped"], tally["without_tokens"] = len(records) - len(texts), int((lengths == 0).sum())
    tally["unknown_tokens"] = int(np.count_nonzero(tokens == tokenizer.special_token_id("unk_token")))
    return pa.record_batch({"tokens": lists, **columns}), tally


def _count_characters(texts: list[str]) -> Counter[str]:
    """Words, bytes, and each ASCII character under its own name."""
    data, tally = np.frombuffer(" ".join(texts).encode(), np.uint8), Counter[str]()
    is_space = data <= ord(" ")
    tally["words"] = int(np.count_nonzero(is_space[:-1] & ~is_space[1:])) + bool(texts)
    for start in range(0, len(data), _CHARACTERS_AT_ONCE):
        counts = np.bincount(data[start : start + _CHARACTERS_AT_ONCE])
        tally.update({chr(code): int(count) for code, count in enumerate(counts[:128]) if count})
    between = max(len(texts) - 1, 0)
    tally[" "] -= between
    tally["bytes"] = len(data) - between
    return tally
