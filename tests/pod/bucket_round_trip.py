"""Train, stop, resume and export with all files in a bucket. test_bucket.py runs this beside an emulator."""

import json
import subprocess
import sys
from pathlib import Path

from mlm_tpu import storage
from tests.isolation import require_loopback_only
from tests.pod.processes import Pod, train
from tests.pod.test_preemption import SLOWED

# Orbax asks a gRPC service, which the emulator lacks, whether a bucket has real folders.
PROGRAM = [
    *SLOWED[:2],
    "from orbax.checkpoint._src.path import gcs_utils; gcs_utils.is_hierarchical_namespace_enabled = lambda _: False"
    + SLOWED[2],
]


def main(corpus, result, *arguments):
    require_loopback_only()
    storage.write_text(storage.locate("gs://bucket/data/part-0.txt"), Path(corpus).read_text())
    arguments, run = [*arguments, "data.train=gs://bucket/data/part-*.txt"], storage.locate("gs://bucket/runs/one")

    with Pod(arguments, hosts=2, program=PROGRAM) as pod:
        pod.wait_for("step 12 ")
        pod.processes[0].terminate()
        first = pod.end(75, 75)
    storage.write_text(run / "checkpoints" / "30" / "weights" / "half", "as a kill in a save leaves it")
    [second] = train(arguments, program=PROGRAM)  # on a new host, whose disk is empty
    subprocess.run([*PROGRAM, "export", str(run), f"{result}/exported"], check=True)

    storage.copy_files(run / "hf", Path(result) / "hf")
    (Path(result) / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes())
    report = {"outputs": [*first, second], "objects": run.fs.find("bucket")}
    if "model.arch=bert" in arguments:
        train([*arguments, "train.steps=2", "--restart"], program=PROGRAM)
    (Path(result) / "report.json").write_text(json.dumps(report | {"after_restart": run.fs.find("bucket")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
