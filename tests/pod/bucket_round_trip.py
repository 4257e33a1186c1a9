"""Train, stop, resume and export with all files in a bucket. test_bucket.py runs this beside an emulator."""

import json
import sys
from pathlib import Path

from mlm_tpu import storage
from tests.isolation import require_loopback_only
from tests.pod import patches
from tests.pod.processes import Pod, run

PATCHES = [patches.flat_buckets]


def main(corpus, result, *arguments):
    require_loopback_only()
    storage.write_text(storage.locate("gs://bucket/data/part-0.txt"), Path(corpus).read_text())
    arguments, folder = (
        [*arguments, "data.train=gs://bucket/data/part-*.txt"],
        storage.locate("gs://bucket/runs/one[1]"),
    )

    with Pod(arguments, hosts=2, patches=[*PATCHES, patches.slow_steps]) as pod:
        pod.wait_for("step 12 ")
        pod.processes[0].terminate()
        first = pod.end(75, 75)
    storage.write_text(folder / "checkpoints" / "30" / "weights" / "half", "as a kill in a save leaves it")
    storage.write_text(storage.locate("gs://bucket/runs/one1/checkpoints/30/kept"), "its name matches the pattern")
    [second] = run(arguments, patches=PATCHES)  # on a new host, whose disk is empty
    run([str(folder), f"{result}/exported"], patches=PATCHES, command="export")

    storage.copy_files(folder / "hf", Path(result) / "hf")
    (Path(result) / "metrics.jsonl").write_bytes((folder / "metrics.jsonl").read_bytes())
    report = {"outputs": [*first, second], "objects": folder.fs.find("bucket")}
    if "model.arch=t5" not in arguments:
        run([*arguments, "train.steps=2", "--restart"], patches=PATCHES)
    (Path(result) / "report.json").write_text(json.dumps(report | {"after_restart": folder.fs.find("bucket")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
