"""Ahead-of-time compilation for a TPU slice, with the real TPU compiler, on any Linux machine."""

import os
from importlib.util import find_spec
from typing import Any

import jax
from jax.experimental import topologies

from mlm_tpu.errors import UserError, first_line
from mlm_tpu.tpu.chips import Slice

# libtpu asks the cloud's metadata service for whatever these do not tell it. They also turn off a pod's detection, so
# a process that has described a slice must not train on one.
_OFFLINE_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_LOG_DIR": "disabled",
}


def is_installed() -> bool:
    return find_spec("libtpu") is not None


def described_devices(target: Slice) -> list[Any]:
    """The slice's devices, for compilation only: no program can run on them."""
    if not is_installed():
        raise UserError('Compiling for a TPU needs libtpu.\nOn Linux, install the tpu extra: pip install ".[tpu]".')
    os.environ.update(_OFFLINE_ENVIRONMENT)
    jax.config.update("jax_platforms", "cpu")
    try:
        topology = topologies.get_topology_desc(_topology_name(target), "tpu", **_topology_options(target))
    except RuntimeError as error:
        raise UserError(f"libtpu cannot describe {target}: {first_line(error)}\nUpgrade jax[tpu].") from None
    return topology.devices


def _topology_name(target: Slice) -> str:
    """The slice as libtpu names it, such as v5e:4x4."""
    generation = "tpu7x" if target.generation == "v7" else target.generation
    return f"{generation}:{target.topology}"


def _topology_options(target: Slice) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if target.chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    cores_share_a_device = target.chip.cores > target.chip.jax_devices
    if cores_share_a_device:
        options["chip_config_name"] = "megacore"
    return options
