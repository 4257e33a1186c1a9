"""Opens a run, its step 4 and its export from a bucket. test_model_source.py runs this beside an emulator."""

import json
import sys
from pathlib import Path

from mlm_tpu import storage
from mlm_tpu.commands.stages.model_source import open_model, open_model_tokenizer
from mlm_tpu.training.checkpoint_steps import COMMIT_MARK
from tests.isolation import require_loopback_only
from tests.pod import patches

RUN = "gs://bucket/run"


def main(local_run, result):
    require_loopback_only()
    patches.flat_buckets()
    for file in Path(local_run).rglob("*"):
        name = str(file.relative_to(local_run))
        if file.is_file() and (not name.startswith("checkpoints/") or name.startswith("checkpoints/4/")):
            storage.write_bytes(storage.locate(f"{RUN}/{name}"), file.read_bytes())
    storage.write_text(storage.locate(f"{RUN}/checkpoints/4/{COMMIT_MARK}"), "")

    found = {}
    for suffix in ("", "@4", "/hf"):
        bias = open_model(RUN + suffix).read_tensor("cls.predictions.transform.dense.bias", (32,))
        found[suffix] = [bias.tolist(), open_model_tokenizer(RUN + suffix).vocabulary]
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
