"""The loader on one core, beside Transformers' collator; and how soon a resumed run has its first batch."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from transformers import DataCollatorForLanguageModeling

import mlm_tpu
from benchmarks.corpora import BERT_TOKENIZER, wikitext
from mlm_tpu import storage
from mlm_tpu.batching.building import build_loader
from mlm_tpu.batching.loader import Loader
from mlm_tpu.commands.stages.inputs import read_inputs
from mlm_tpu.commands.stages.run_plan import RunPlan, plan_run
from mlm_tpu.store.format_1 import shards, token_store
from mlm_tpu.store.format_1.splits import split_store
from mlm_tpu.store.format_1.token_store import Records, TokenStore

RECORDS, HOSTS = 10_000_000, 64


def repeat_store(records: Records, folder: Path) -> None:
    """A store of ten million records, whose shards are all one file."""
    copies = 10
    lengths = np.tile(records.lengths, copies)
    tokens = np.tile(records.store.read(records.starts, records.lengths).astype(np.uint16), copies)
    hashes = np.random.default_rng(0).integers(0, 2**64, len(lengths), np.uint64)
    batch = pa.record_batch(
        {"tokens": pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), tokens), "hash": hashes}
    )
    (folder / "shard").write_bytes(shards.serialize(batch, {}))
    names = ["shard"] * -(-RECORDS // len(lengths))
    storage.write_json(
        folder / token_store.INDEX, {"format": token_store.FORMAT, "shards": names, "tally": {}, "notes": []}
    )


def loader_speed(loader: Loader, steps: int, hosts: int) -> float:
    """Real tokens per second, over whole windows, so that their planning counts."""
    began, tokens = time.perf_counter(), 0
    for number in range(steps):
        planned = loader.planner.plan(number)
        loader.real_tokens(planned)
        tokens += np.count_nonzero(loader.batch(number, np.arange(planned.bucket.rows // hosts))["segment_ids"])
    return tokens / (time.perf_counter() - began)


def collator_speed(plan: RunPlan) -> float:
    records = plan.dataset.train.records
    collate = DataCollatorForLanguageModeling(plan.inputs.tokenizer.for_transformers())
    lengths = np.minimum(records.lengths, 512)[:6400]
    rows = [
        {"input_ids": ids.tolist()}
        for ids in np.split(records.store.read(records.starts[:6400], lengths), lengths.cumsum()[:-1])
    ]
    began = time.perf_counter()
    for start in range(0, len(rows), 128):
        collate(rows[start : start + 128])
    return lengths.sum() / (time.perf_counter() - began)


def main(folder: Path) -> None:
    config = mlm_tpu.load_config("bert-base", [f"data.train={wikitext()}", f"tokenizer.source={BERT_TOKENIZER}"])
    plan = plan_run(read_inputs(config))
    repeat_store(plan.dataset.train.records, folder)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    peer = collator_speed(plan)
    print(f"DataCollatorForLanguageModeling: {peer / 1e6:.2f}M tokens/s")
    for tokens, hosts in ((65536, 1), (1048576, HOSTS)):
        batch = config.batch.model_copy(update={"tokens": tokens})
        began = time.perf_counter()
        records = split_store(TokenStore(folder), 0.01).train
        loader = build_loader(records, plan.loader.task, batch, overlong="split", seed=0, batch_order=1)
        loader.batch(1_000_000, np.arange(tokens // 512 // hosts))
        resumed = time.perf_counter() - began
        ours = loader_speed(loader, loader.planner.steps_per_epoch // loader.planner.sampler.windows, hosts)
        print(
            f"Batches of {tokens:,}, one of {hosts} host(s): "
            f"{ours / 1e6:.1f}M tokens/s of its own ({ours / peer:.0f}x); "
            f"from opening the store to batch 1,000,000: {resumed:.1f} s"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
