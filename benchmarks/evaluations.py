"""The scores and times of `mlm-tpu evaluate` beside those of plain PyTorch. Each side is timed as a whole process."""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.corpora import FOLDER

COMMAND = Path(sys.executable).with_name("mlm-tpu")
MODELS = {
    "minimal_pairs": "google-bert/bert-base-uncased",
    "similarity": "sentence-transformers/all-MiniLM-L6-v2",
    "variants": "facebook/esm2_t6_8M_UR50D",
}
Rows = list[dict[str, object]]


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def blimp_pairs(folder: Path) -> Rows:
    lines = [json.loads(line) for file in sorted(folder.glob("*.jsonl")) for line in file.read_text().splitlines()]
    return [{"text": line["sentence_good"], "pair": line["sentence_bad"]} for line in lines]


def intent_pairs(path: Path) -> Rows:
    """Each question beside another: by turns one of the same intent, labelled 1, and one of another, labelled 0."""
    questions = defaultdict(list)
    for row in read_csv(path):
        questions[row["category"]].append(row["text"].strip())
    generator = random.Random(0)
    rows: Rows = []
    for intent, texts in questions.items():
        of_other_intents = [text for other in questions if other != intent for text in questions[other]]
        for index, text in enumerate(texts):
            is_same = index % 2
            candidates = [other for other in texts if other != text] if is_same else of_other_intents
            rows.append({"text": text, "pair": generator.choice(candidates), "label": is_same})
    return rows


def substitutions(path: Path) -> Rows:
    return [{"text": row["mutant"], "label": row["2500"]} for row in read_csv(path)]


def run_timed(command: list[object], cache: Path) -> tuple[str, float]:
    """What it prints, and its seconds. No compiled program is kept from an earlier run."""
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    began = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=variables)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, time.perf_counter() - began


def compare(kind: str, model: str, rows: Rows, wild_type: Path | None, folder: Path) -> None:
    file = folder / "rows.csv"
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)

    entry = {"name": kind, "kind": kind, "path": str(file), "column": "text"}
    entry |= {key: key for key in ("pair", "label") if key in rows[0]}
    pytorch_command = [sys.executable, "-m", "benchmarks.sides.pytorch_evaluations", kind, model, file]
    if wild_type:
        entry["wild_type"] = str(wild_type)
        pytorch_command.append(wild_type)
    config = folder / "config.yaml"
    config.write_text(json.dumps({"model": {"init_from": model}, "evaluations": [entry]}))

    ours, our_seconds = run_timed([COMMAND, "evaluate", config, f"output_dir={folder}/run", "--json"], folder)
    theirs, their_seconds = run_timed(pytorch_command, folder)
    print(
        f"{kind}, {model}, {len(rows):,} rows: mlm-tpu {json.loads(ours)['evaluations'][kind]:.5f} in "
        f"{our_seconds:.0f} s; PyTorch {float(theirs):.5f} in {their_seconds:.0f} s",
        flush=True,
    )


def main() -> None:
    data = FOLDER / "labelled"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blimp", type=Path, default=data / "blimp", help="a folder of BLiMP's .jsonl files")
    parser.add_argument("--banking77", type=Path, default=data / "banking77" / "test.csv")
    parser.add_argument("--blat", type=Path, default=data / "blat_ecolx" / "BLAT_ECOLX_Ranganathan2015.csv")
    parser.add_argument("--wild-type", type=Path, default=data / "blat_ecolx" / "wild_type.fasta")
    parser.add_argument("--only", choices=list(MODELS))
    parser.add_argument("--model", help="in place of each kind's own")
    parser.add_argument("--rows", type=int, help="score a random sample of this many")
    arguments = parser.parse_args()

    readers = {
        "minimal_pairs": (blimp_pairs, arguments.blimp),
        "similarity": (intent_pairs, arguments.banking77),
        "variants": (substitutions, arguments.blat),
    }
    print(f"On {len(os.sched_getaffinity(0))} cores", flush=True)
    for kind in [arguments.only] if arguments.only else MODELS:
        read, path = readers[kind]
        if not path.exists():
            sys.exit(f"{path} is missing.\nGive its place as an argument; see --help.")
        rows = read(path)
        if arguments.rows:
            rows = random.Random(0).sample(rows, min(arguments.rows, len(rows)))
        wild_type = arguments.wild_type if kind == "variants" else None
        with tempfile.TemporaryDirectory() as scratch:
            compare(kind, arguments.model or MODELS[kind], rows, wild_type, Path(scratch))


if __name__ == "__main__":
    main()
