"""Runs in a network namespace: the real W&B client, offline. It writes what W&B's own files hold to found.json."""

import json
import os
import struct
import sys
from pathlib import Path

from tests.isolation import require_loopback_only

_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # a checksum, a length, and which part of a record it is
_WHOLE, _LAST = 1, 4


def records(file):
    """A .wandb file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()
    position = _FILE_HEADER_BYTES
    message = b""
    while position + _CHUNK_HEADER.size <= len(data):
        left_in_block = _BLOCK_BYTES - position % _BLOCK_BYTES
        if left_in_block < _CHUNK_HEADER.size:
            position += left_in_block
            continue
        _, length, part = _CHUNK_HEADER.unpack_from(data, position)
        position += _CHUNK_HEADER.size + length
        message += data[position - length : position]
        if part in (_WHOLE, _LAST):
            yield Record.FromString(message)
            message = b""


def described(file):
    def as_dict(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    found = {"config": {}, "lines": [], "is_finished": False}
    for record in records(file):
        if record.HasField("run"):
            found |= {"id": record.run.run_id, "project": record.run.project, "name": record.run.display_name}
        if record.HasField("config"):
            found["config"] |= as_dict(record.config.update)
        if record.HasField("history"):
            found["lines"].append(as_dict(record.history.item))
        found["is_finished"] |= record.HasField("exit")
    return found


def main(corpus, folder):
    import wandb

    import mlm_tpu
    from tests.pod.processes import run
    from tests.support import ONE_BUCKET, tiny, tiny_arguments

    def start(name):
        """The client reads its variables once, so each start gets a client and a folder of its own."""
        wandb.teardown()
        os.environ["WANDB_DIR"] = str(folder / name)

    overrides = ONE_BUCKET, "train.report_to=wandb", "launch.env={WANDB_API_KEY: hunter2}"
    config = tiny(corpus, folder / "run", *overrides)
    start("first")
    mlm_tpu.train(config, callbacks=[lambda line: line["step"] == 4])
    start("resumed by two hosts")
    run(tiny_arguments(corpus, folder / "run", *overrides), hosts=2)
    start("restarted")
    mlm_tpu.train(config, restart=True, callbacks=[lambda line: True])
    start("the caller's")
    with wandb.init(id="mine") as callers_run:
        mlm_tpu.train(config, callbacks=[lambda line: True])
        callers_run.log({"afterwards": 1})
    wandb.teardown()

    files = folder.glob("*/wandb/offline-run-*/*.wandb")
    (folder / "found.json").write_text(json.dumps([[file.parents[2].name, described(file)] for file in files]))


if __name__ == "__main__":
    require_loopback_only()
    main(sys.argv[1], Path(sys.argv[2]))
