"""The checks of `launch` against the storage emulator. Writes what each case met to a JSON file."""

import json
import os
import sys
from http import HTTPStatus
from pathlib import Path
from urllib.parse import unquote

from tests.isolation import require_loopback_only
from tests.pod.bucket import CLIENT, start_emulator

os.environ.update(CLIENT)  # The clients read it as they are imported.

from gcp_storage_emulator.server import Response

from mlm_tpu import UserError, console, storage
from mlm_tpu.commands.launch_checks import check_in_cloud
from mlm_tpu.commands.prepare import prepare
from mlm_tpu.tpu.chips import Slice
from tests.support import sentences, tiny

FILES = 3
CORPUS = "gs://bucket/corpus"
RUN = "gs://bucket/runs/a"
MODEL = "gs://bucket/model"
ANONYMOUS = "Anonymous caller does not have storage.objects.create access to the Google Cloud Storage object."


class WatchedBucket:
    """Records the emulator's requests. `refusal` is the status and message for those that contain its text."""

    def __init__(self):
        self.requests = []
        self.refusal = None
        self._send = Response.close
        Response.close = lambda response: self._answer(response)

    def weight_reads(self):
        return sum(path.startswith("/download/") and ".safetensors" in path for path in self.requests)

    def corpus_reads(self):
        return sum(path.startswith("/download/") and "/o/corpus/x" in path for path in self.requests)

    def _answer(self, response):
        request = unquote(response._handler.path)
        self.requests.append(request)
        if self.refusal and self.refusal[0] in request:
            _, response.status, message = self.refusal
            response.json({"error": {"code": response.status, "message": message}})
        self._send(response)


def objects():
    root = storage.locate("gs://bucket")
    return set(root.fs.find(root.path))


def check(bucket, *overrides, corpus=CORPUS, run=RUN, refusal=None):
    outcome = {"error": None, "warnings": []}
    console.warn = outcome["warnings"].append
    before = objects()
    bucket.requests.clear()
    bucket.refusal = refusal
    try:
        check_in_cloud(tiny(corpus, run, *overrides), Slice.named("v5e-4"))
    except UserError as error:
        outcome["error"] = str(error)
    bucket.refusal = None
    outcome["corpus_reads"] = bucket.corpus_reads()
    outcome["weight_reads"] = bucket.weight_reads()
    outcome["left_behind"] = sorted(objects() ^ before)
    return outcome


def fine_tune(bucket, source, refusal=None):
    overrides = [f"model.init_from={source}", "objective.name=classification", "data.label=y", "batch.buckets=[32]"]
    return check(bucket, *overrides, run="gs://bucket/runs/tuned", refusal=refusal)


def write_corpus_file(number, seed):
    storage.write_text(storage.locate(f"{CORPUS}/x{number:02}.txt"), "\n".join(sentences(5, seed)))


def cases(bucket):
    for number in range(FILES):
        write_corpus_file(number, seed=number)
    one_file = f"{CORPUS}/x00.txt"
    yield "unprepared", check(bucket)
    yield "mistyped data", check(bucket, corpus="gs://bucket/corpsu")
    yield "mistyped test data", check(bucket, f"data.test={CORPUS}/test.txt")
    yield "no output bucket", check(bucket, run="gs://bukcet/runs/a")
    yield "no cache bucket", check(bucket, "data.cache_dir=gs://bukcet/cache")
    yield "no login", check(bucket, refusal=("/", HTTPStatus.UNAUTHORIZED, ANONYMOUS))
    yield "read-only", check(bucket, run="gs://bucket/theirs/a", refusal=("/upload/", HTTPStatus.FORBIDDEN, "Denied"))
    yield "unreadable data", check(bucket, refusal=("corpus", HTTPStatus.FORBIDDEN, "Denied"))

    bucket.requests.clear()
    prepare(tiny(CORPUS, RUN))
    yield "prepare", {"corpus_reads": bucket.corpus_reads()}
    yield "prepared", check(bucket)
    yield "prepared for another run", check(bucket, "seed=1", run="gs://bucket/runs/b")
    yield "another tokenizer", check(bucket, "tokenizer.vocab_size=331")
    yield "another holdout", check(bucket, "data.holdout=0.2")
    yield "one file, unprepared", check(bucket, corpus=one_file)
    prepare(tiny(one_file, "gs://bucket/runs/one"))
    yield "one file, prepared", check(bucket, corpus=one_file, run="gs://bucket/runs/one")

    storage.write_text(storage.locate(f"{RUN}/checkpoints/8/commit_success.txt"), "done")
    yield "resumed", check(bucket)
    yield "resumed on other data", check(bucket, corpus=one_file)
    yield "resumed past its end", check(bucket, "train.steps=7")
    write_corpus_file(1, seed=99)
    yield "resumed on a changed file", check(bucket)

    storage.copy_files(storage.locate(f"{RUN}/tokenizer"), storage.locate(MODEL))
    storage.write_json(storage.locate(f"{MODEL}/config.json"), {"model_type": "bert", "num_hidden_layers": 1})
    storage.write_text(storage.locate(f"{MODEL}/model.safetensors"), "weights")
    for name, source in {
        "a folder": MODEL,
        "a step": f"{RUN}@8",
        "no step": f"{RUN}@9",
        "nothing": f"{MODEL}s",
    }.items():
        yield f"fine-tuning {name}", fine_tune(bucket, source)
    yield "fine-tuning an unreadable folder", fine_tune(bucket, MODEL, ("model", HTTPStatus.FORBIDDEN, "Denied"))

    for entry in storage.children(storage.locate("gs://bucket/runs/mlm_tpu_cache/files")):
        storage.write_text(entry, "damaged")
    yield "damaged digests", check(bucket, corpus=one_file, run="gs://bucket/runs/one")


if __name__ == "__main__":
    require_loopback_only()
    emulator = start_emulator()
    try:
        Path(sys.argv[1]).write_text(json.dumps(dict(cases(WatchedBucket()))))
    finally:
        emulator.stop()
