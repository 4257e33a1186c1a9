"""What the hosts of a run settle before its first step. A difference that was found later would be a silent hang."""

import time
import uuid
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import jax

from mlm_tpu import console, storage
from mlm_tpu.commands.stages.inputs import inputs_for_writing, read_inputs, revisions_for_writing
from mlm_tpu.commands.stages.model import configured_block
from mlm_tpu.commands.stages.phase_inputs import PhaseInputs, read_phases
from mlm_tpu.commands.stages.run_plan import RunPlan, plan_phases
from mlm_tpu.commands.stages.stores import Stores
from mlm_tpu.config.keys import has_mark
from mlm_tpu.config.marks import Mark
from mlm_tpu.config.phases import phases_of
from mlm_tpu.config.schema import Config
from mlm_tpu.distributed import cluster, devices
from mlm_tpu.errors import UserError
from mlm_tpu.runs.lock import lock_run
from mlm_tpu.store.building.workers import EVERY_CORE, Workers

_SHARING_SECONDS = 10  # A network drive may take a moment to show another host's file.
_CODE_NAMES = {"collate": "the code of objective.collate", "extra_loss": "the code of objective.extra_loss"}


def start(config: Config) -> None:
    """Join the other hosts, find the devices, and check that all have the same config."""
    cluster.join(config.cluster)
    devices.set_up_platform(config.train.platform)
    console.say(f"Devices: {devices.describe()}")
    settings = {
        _of_phase(key, phase.name): value
        for phase in phases_of(config)
        for key, value in phase.config.flat().items()
        if not has_mark(key, Mark.PER_HOST)
    }
    versions = {f"the version of {package}": version(package) for package in ("mlm-tpu", "jax")}
    require_alike(cluster.gather(lambda: settings | versions))


def plan_together(config: Config, exit_stack: ExitStack, *, restart: bool, workers: Workers = EVERY_CORE) -> RunPlan:
    """The first host locks the folder until `exit_stack` closes, and makes the tokenizer. All hosts tokenize.

    With `restart`, the plan is of a new run, whatever the folder holds.
    """
    hosts = jax.process_count()
    folder = storage.locate(config.output_dir)
    cluster.on_leader(lambda: exit_stack.enter_context(lock_run(folder)))
    if hosts > 1:
        _require_shared(folder)

    # A push to a Hub data set must not fall between two hosts' questions.
    revisions = cluster.on_leader(lambda: revisions_for_writing(config, restart=restart))

    def read() -> PhaseInputs:
        first = read_inputs(config, None, hosts, revisions) if restart else inputs_for_writing(config, hosts, revisions)
        return read_phases(first, hosts, revisions)

    inputs = cluster.leader_first(read, "the first host to build the tokenizer")
    if hosts > 1:
        require_alike(cluster.gather(lambda: _contents(inputs)))
    if config.objective.is_fine_tuning:  # It has no token store: each host encodes all the rows, at the same time.
        return plan_phases(inputs)
    if hosts > 1:
        for phase in inputs.all:
            _tokenize_together(Stores(phase, workers))
    return cluster.leader_first(lambda: plan_phases(inputs, workers), "the first host to finish the token store")


def _tokenize_together(stores: Stores) -> None:
    cluster.on_leader(stores.cut_files, "the first host to divide the files")
    cluster.gather(lambda: stores.tokenize_share(jax.process_index(), jax.process_count()), "the token store")


def _contents(inputs: PhaseInputs) -> dict[str, Any]:
    """Paths may differ from host to host, so what lies there is compared."""
    first = inputs.own[0]
    contents = {
        _of_phase(_CODE_NAMES.get(name, f"the content of data.{name}"), phase.phase_name): value
        for phase in inputs.own
        for name, value in phase.fingerprints.items()
    }
    block = configured_block(first.config)
    return contents | {
        "the code of model.block": block and block.fingerprint,
        "the tokenizer": first.tokenizer.batch_fingerprint,
        "the step of train.branch_from (name one, as RUN@STEP)": first.parent and first.parent.step,
    }


def _of_phase(what: str, phase: str | None) -> str:
    return f"{what} of the phase {phase}" if phase else what


def require_alike(values_by_host: list[dict[str, Any]]) -> None:
    first, *others = values_by_host
    for host, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise UserError(
                    f"The hosts differ in {key}: host 0 has {first.get(key)}, and host {host} has {other.get(key)}.\n"
                    "Give every host the same config, data and packages."
                )


def _require_shared(folder: storage.Location) -> None:
    probe = folder / cluster.on_leader(lambda: f".shared-{uuid.uuid4().hex}")
    cluster.on_leader(lambda: storage.write_text(probe, "probe"))
    sees_probe = cluster.gather(lambda: _wait_for(probe))
    cluster.on_leader(lambda: storage.remove(probe))
    if not all(sees_probe):
        raise UserError(
            f"Host {sees_probe.index(False)} does not see what host 0 writes to output_dir, so checkpoints would be "
            "incomplete.\nSet output_dir to gs://bucket/path, or to a drive that all hosts mount."
        )


def _wait_for(file: storage.Location) -> bool:
    deadline = time.monotonic() + _SHARING_SECONDS
    while not file.exists():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.5)
    return True
