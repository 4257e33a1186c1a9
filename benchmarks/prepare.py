"""`prepare` beside `datasets.map`, with the same tokenizer and cores, on WikiText-2 repeated to a given size."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.corpora import BERT_TOKENIZER, wikitext

PEER = """
import os, sys, datasets, transformers
file, cache, name = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
def encode(rows):
    return tokenizer(rows["text"], add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False)
rows = datasets.load_dataset("text", data_files=file, split="train", cache_dir=cache)
rows.map(encode, batched=True, remove_columns="text", num_proc=len(os.sched_getaffinity(0)))
"""


def write_corpus(file: Path, megabytes: int) -> None:
    """Each copy of a line gets a number, so that none is a duplicate."""
    lines = [line for line in wikitext().read_text().splitlines() if line.strip()]
    with file.open("w") as stream:
        copy = 0
        while stream.tell() < megabytes * 1e6:
            copy += 1
            stream.writelines(f"{copy}{line}\n" for line in lines[: int((megabytes * 1e6 - stream.tell()) // 400) + 1])


def measured(*command: str) -> tuple[float, float]:
    """Seconds, and the most resident gigabytes of the process and its children."""
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(recursive=True))))
            time.sleep(0.2)
        log.seek(0)
        if process.returncode:
            sys.exit(log.read())
    return time.perf_counter() - began, peak / 1e9


def compare(folder: Path, megabytes: int, *, with_peer: bool) -> None:
    write_corpus(file := folder / "corpus.txt", megabytes)
    places = f"data.train={file}", f"data.cache_dir={folder}/ours", f"output_dir={folder}/run"
    seconds, peak = measured(
        sys.executable, "-m", "mlm_tpu", "prepare", "bert-base", f"tokenizer.source={BERT_TOKENIZER}", *places
    )
    print(
        f"{megabytes:,} MB on {len(os.sched_getaffinity(0))} cores: prepare {seconds:.0f} s, {peak:.2f} GB", flush=True
    )
    if with_peer:
        theirs, peak = measured(sys.executable, "-c", PEER, str(file), f"{folder}/theirs", BERT_TOKENIZER)
        print(f"  datasets.map {theirs:.0f} s, {peak:.2f} GB; prepare is {theirs / seconds:.2f}x as fast", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    for size in arguments.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch), size, with_peer=not arguments.no_peer)
