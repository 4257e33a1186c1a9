"""What the hosts of a run settle before its first step. A difference found later would be a silent hang."""

import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from importlib.metadata import version
from typing import Any

import jax

from mlm_tpu import console, storage
from mlm_tpu.commands.claim import begin_again, claim, locked
from mlm_tpu.commands.job import Job
from mlm_tpu.config.schema import Config
from mlm_tpu.distributed import cluster, devices
from mlm_tpu.errors import UserError

# Places may differ from host to host. What lies there is compared instead.
_OWN = (
    "output_dir",
    "data.train",
    "data.validation",
    "data.test",
    "data.cache_dir",
    "cluster.",
    "launch.",
    "data.transform",
    "objective.collate",
)
_SHARING_SECONDS = 10  # A network drive may take a moment to show another host's file.


def start(config: Config) -> None:
    cluster.join(config.cluster)
    devices.require(config.train.platform)
    console.say(f"Devices: {devices.describe()}")
    settings = {key: value for key, value in config.flat().items() if not key.startswith(_OWN)}
    _require_alike(lambda: settings | {f"the version of {name}": version(name) for name in ("mlm-tpu", "jax")})


def claim_together(config: Config, held: ExitStack, *, restart: bool) -> Job:
    """The first host takes the folder, for as long as `held` is open, and makes the tokenizer. All tokenize."""
    hosts, folder = jax.process_count(), storage.locate(config.output_dir)
    cluster.on_leader(lambda: held.enter_context(locked(folder)))
    if hosts > 1:
        _require_shared(folder)

    @cache
    def draft() -> Job:
        return Job(config, hosts=hosts) if restart else claim(config, hosts=hosts)

    def contents() -> dict[str, str]:
        found = {f"the content of data.{split}": value for split, value in draft().fingerprints.items()}
        return found | {"the tokenizer": draft().tokenizer.fingerprint}

    cluster.on_leader(contents, "the first host to build the tokenizer")
    _require_alike(contents)
    job = draft()
    if hosts > 1:
        cluster.gather(lambda: job.data.tokenize_share(job.tokenizer, jax.process_index(), hosts), "the token store")
    cluster.on_leader(lambda: job.manifest.data, "the first host to finish the token store")
    cluster.gather(lambda: job.manifest.data, "the other hosts to open the token store")
    if restart:
        cluster.on_leader(lambda: begin_again(job))
    return job


def _require_alike(own: Callable[[], dict[str, Any]]) -> None:
    first, *others = cluster.gather(own)
    for host, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise UserError(
                    f"The hosts differ in {key}: host 0 has {first.get(key)}, and host {host} has {other.get(key)}.\n"
                    "Give every host the same config, data and packages."
                )


def _require_shared(folder: storage.Location) -> None:
    name = cluster.on_leader(lambda: f".shared-{uuid.uuid4().hex}")
    cluster.on_leader(lambda: storage.write_text(folder / name, "probe"))

    def sees_it() -> bool:
        deadline = time.monotonic() + _SHARING_SECONDS
        while not (seen := (folder / name).exists()) and time.monotonic() < deadline:
            time.sleep(0.5)
        return seen

    seen = cluster.gather(sees_it)
    cluster.on_leader(lambda: storage.remove(folder / name))
    if not all(seen):
        raise UserError(
            f"Host {seen.index(False)} does not see what host 0 writes to output_dir, so checkpoints would be torn.\n"
            "Set output_dir to gs://bucket/path, or to a drive that all hosts mount."
        )
