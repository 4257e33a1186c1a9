"""What a process holds after each run of a sweep, beside what it held after the fifth."""

import argparse
import gc
import os
import tempfile
import threading
from contextlib import redirect_stderr
from pathlib import Path

import jax
import psutil

import mlm_tpu
from benchmarks.memory import anonymous_megabytes

WARM_UP_RUNS = 5  # Imports and caches fill in these.
SETTINGS = {"model.layers": 2, "batch.buckets": [64], "train.steps": 10}


def main(folder: Path, runs: int) -> None:
    settled = None
    for number in range(1, runs + 1):
        overrides = SETTINGS | {"optimizer.lr": number * 1e-4, "output_dir": folder / str(number)}
        with open(os.devnull, "w") as log, redirect_stderr(log):
            mlm_tpu.train("demo", overrides | {"data.cache_dir": folder / "cache"})
        gc.collect()
        megabytes = anonymous_megabytes()
        settled = megabytes if number == WARM_UP_RUNS else settled
        ratio = f" ({megabytes / settled:.2f} times)" if settled else ""
        print(
            f"run {number}: {megabytes:.0f} MB{ratio}, {len(jax.live_arrays())} arrays, "
            f"{threading.active_count()} Python threads, {psutil.Process().num_threads()} threads, "
            f"{psutil.Process().num_fds()} files",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=25)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().runs)
