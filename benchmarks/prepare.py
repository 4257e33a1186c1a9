"""`prepare` on short protein records and on BPE text, each beside the tokenizer's own `encode_batch` on the same cores.

Each corpus is prepared at a tenth of its size too, which shows whether memory grows with it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import tokenizers

from benchmarks.corpora import wikitext
from mlm_tpu.tokenization import training
from mlm_tpu.tokenization.loading import load_tokenizer

RESIDUES = np.frombuffer(b"ACDEFGHIKLMNPQRSTVWY", np.uint8)
RECORDS_PER_SECOND_TARGET = 400_000
SHARE_OF_PEER_TARGET = 0.9
PEER_BATCH_BYTES = 1 << 20
PEER_SECONDS = 20  # Its rate does not depend on the size.
LINES_PER_WRITE = 10_000


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # the most that was resident in the process and its children together


def write_residues(file: Path, megabytes: float) -> int:
    """Random records of 10 to 30 residues. Returns their number."""
    rng = np.random.default_rng(0)
    records = 0
    with file.open("wb") as stream:
        while stream.tell() < megabytes * 1e6:
            ends = np.cumsum(rng.integers(10, 31, LINES_PER_WRITE) + 1)
            data = rng.choice(RESIDUES, ends[-1])
            data[ends - 1] = ord("\n")
            stream.write(data.tobytes())
            records += LINES_PER_WRITE
    return records


def write_text(file: Path, megabytes: float) -> int:
    """Lines of WikiText-2's words, drawn by frequency. Returns their number.

    One word in twenty is made of two, so that new words keep coming, as they do in real text.
    """
    frequencies = Counter(wikitext().read_text().split())
    words = np.array(list(frequencies), object)
    occurrences = np.repeat(np.arange(len(words)), list(frequencies.values()))
    rng = np.random.default_rng(0)
    records = 0
    with file.open("wb") as stream:
        while stream.tell() < megabytes * 1e6:
            ends = np.cumsum(rng.integers(10, 200, LINES_PER_WRITE // 10))
            drawn = words[rng.choice(occurrences, ends[-1])]
            is_new = rng.random(len(drawn)) < 0.05
            drawn[is_new] += rng.choice(words, is_new.sum())
            stream.writelines(f"{' '.join(line)}\n".encode() for line in np.split(drawn, ends[:-1]))
            records += len(ends)
    return records


def run_prepare(file: Path, tokenizer_source: str) -> Cost:
    """The whole command with an empty cache: start-up, hashing, tokenizing, the holdout and the index."""
    with tempfile.TemporaryDirectory(dir=file.parent) as folder, tempfile.TemporaryFile("w+") as log:
        overrides = [f"data.train={file}", f"tokenizer.source={tokenizer_source}"]
        overrides += [f"data.cache_dir={folder}/cache", f"output_dir={folder}/run"]
        command = [sys.executable, "-m", "mlm_tpu", "prepare", "bert-base", *overrides]
        peak_bytes = 0
        began = time.perf_counter()
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in family))
                time.sleep(0.1)
        seconds = time.perf_counter() - began
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return Cost(seconds, peak_bytes / 1e9)


def peer_bytes_per_second(file: Path, backend: tokenizers.Tokenizer) -> float:
    """Only the calls of `encode_batch` are timed. Nothing is read, converted or written in that time."""
    seconds = 0.0
    size = 0
    with file.open("rb") as stream:
        while seconds < PEER_SECONDS:
            lines = stream.readlines(PEER_BATCH_BYTES)
            if not lines:
                break
            texts = [line.decode().rstrip() for line in lines]
            began = time.perf_counter()
            backend.encode_batch(texts, add_special_tokens=False)
            seconds += time.perf_counter() - began
            size += sum(map(len, lines))
    return size / seconds


def compare(folder: Path, kind: str, megabytes: float) -> None:
    if kind == "residues":
        source = "protein"
    else:
        source = str(folder / "tokenizer")
        lines = wikitext().read_text().splitlines()
        training.train(lines, training.TokenizerRecipe("bert", "bpe", 32_000)).save(Path(source))

    file = folder / "corpus.txt"
    for size in (megabytes / 10, megabytes):
        records = write_residues(file, size) if kind == "residues" else write_text(file, size)
        cost = run_prepare(file, source)
        records_per_second = records / cost.seconds
        print(
            f"{kind}, {size:,.0f} MB, {records:,} records: {cost.seconds:.1f} s, {cost.gigabytes:.2f} GB, "
            f"{records_per_second:,.0f} records/s, {size / cost.seconds:.1f} MB/s",
            flush=True,
        )

    peer = peer_bytes_per_second(file, load_tokenizer(source).backend)
    ratio = file.stat().st_size / cost.seconds / peer
    target = f"{RECORDS_PER_SECOND_TARGET:,} records/s" if kind == "residues" else f"{SHARE_OF_PEER_TARGET}x"
    print(
        f"  encode_batch alone: {peer / 1e6:.1f} MB/s. prepare is {ratio:.2f}x as fast (target: {target})", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=float, nargs="?", default=1000, help="of text; the residues get half as many")
    parser.add_argument("--only", choices=["residues", "text"])
    arguments = parser.parse_args()
    print(f"On {len(os.sched_getaffinity(0))} cores", flush=True)
    for corpus_kind, share in {"residues": 0.5, "text": 1}.items():
        if arguments.only in (None, corpus_kind):
            with tempfile.TemporaryDirectory() as scratch:
                compare(Path(scratch), corpus_kind, share * arguments.megabytes)
