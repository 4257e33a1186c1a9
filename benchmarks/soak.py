"""Kill a run at random moments, and check that it ends as one that was never stopped."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

SETTINGS = [
    *("model.layers=1", "model.width=32", "model.ffn=64", "model.dropout=0.1", "optimizer.name=adamw"),
    *("batch.max_length=64", "batch.tokens=1024", "train.log_every=1", "train.save_every=50", "train.eval_every=100"),
]


def start(folder: Path, steps: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "mlm_tpu", "train", "demo", *SETTINGS, f"train.steps={steps}"]
    with folder.with_suffix(".log").open("w") as log:
        return subprocess.Popen([*command, f"output_dir={folder}"], stdout=log, stderr=log)


def kill_once(folder: Path, steps: int, rng: random.Random) -> str:
    """Returns what the run was doing. A quarter of the kills fall in the start-up, and the rest in training."""
    began = time.time()
    process, log = start(folder, steps), folder.with_suffix(".log")
    if rng.random() < 0.25:
        time.sleep(rng.uniform(0, 6))
    else:
        wait_for_training(process, log)
        time.sleep(rng.uniform(0, 1.5))
    if process.poll() is not None:
        sys.exit(f"The run ended before it was killed:\n{log.read_text()}")
    process.kill()
    process.wait()
    if "Training ..." not in log.read_text():
        return "starting"
    return "saving" if any(draft.stat().st_mtime > began for draft in folder.glob("checkpoints/*tmp")) else "training"


def wait_for_training(process: subprocess.Popen[bytes], log: Path) -> None:
    while "Training ..." not in log.read_text() and process.poll() is None:
        time.sleep(0.01)


def outcome(folder: Path) -> dict[str, object]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {
        "losses": [(line["step"], line["split"], line["loss"]) for line in lines],
        "weights": (folder / "hf" / "model.safetensors").read_bytes(),
    }


def soak(root: Path, kills: int, steps: int, seed: int) -> bool:
    whole, killed, rng = root / "whole", root / "killed", random.Random(seed)
    start(whole, steps).wait()
    activities = Counter(kill_once(killed, steps, rng) for _ in range(kills))
    start(killed, steps).wait()
    expected, found = outcome(whole), outcome(killed)
    print(f"{kills} kills: {dict(activities)}")
    for name in expected:
        print(f"{name}: {'the same, bit for bit' if found[name] == expected[name] else 'DIFFERENT'}")
    return found == expected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("kills", 20), ("steps", 2000), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not soak(Path(scratch), **vars(parser.parse_args())))
