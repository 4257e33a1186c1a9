"""A host's anonymous memory up to its 20th batch, for a prepared corpus of short records and one ten times as large."""

import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import psutil

import mlm_tpu
from benchmarks.prepare import write_residues
from mlm_tpu.commands.prepare import prepare

MEGABYTES_PER_MILLION_RECORDS = 21
BATCHES = 20
SECONDS_TO_SETTLE = 2  # for the next window, which is loaded in the background


def anonymous_megabytes() -> float:
    """Resident memory that is not a mapped file, and so cannot be given back."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def peak_while_loading(preset: str, overrides: list[str]) -> float:
    samples = []

    def watch() -> None:
        while True:
            samples.append(anonymous_megabytes())
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    batches = mlm_tpu.batches(mlm_tpu.load_config(preset, overrides))
    for _ in islice(batches, BATCHES):
        pass
    time.sleep(SECONDS_TO_SETTLE)
    return max(samples)


def main(folder: Path) -> None:
    for millions in (1, 10, 30):
        file = folder / "corpus.txt"
        records = write_residues(file, millions * MEGABYTES_PER_MILLION_RECORDS)
        overrides = [f"data.train={file}", "data.column=null", "data.deduplicate=true"]
        overrides += [f"data.cache_dir={folder}/cache", f"output_dir={folder}/run"]
        prepare(mlm_tpu.load_config("antibody", overrides))
        for preset in ("antibody", "esm2-8m"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak = process.submit(peak_while_loading, preset, overrides).result()
            batch_tokens = mlm_tpu.load_config(preset, overrides).batch.tokens
            print(f"{records:,} records, batches of {batch_tokens:,} tokens: {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
