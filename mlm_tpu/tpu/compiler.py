"""Devices that are only described. Programs compile for them with the real TPU compiler, on any Linux machine."""

import os
from importlib.util import find_spec
from typing import Any

import jax
from jax.experimental import topologies

from mlm_tpu.errors import UserError, first_line
from mlm_tpu.tpu.chips import Slice

# libtpu asks the cloud's metadata service for whatever these do not tell it. They also turn off a pod's detection, so
# a process that has described a slice must not train on one.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_LOG_DIR": "disabled",
}


def described_devices(target: Slice) -> list[Any]:
    if not find_spec("libtpu"):
        raise UserError('Compiling for a TPU needs libtpu.\nOn Linux, install the tpu extra: pip install ".[tpu]".')
    os.environ.update(_OFFLINE)
    jax.config.update("jax_platforms", "cpu")
    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if target.chips == 1 else {}
    if target.chip.cores > target.chip.devices:
        options["chip_config_name"] = "megacore"
    family = "tpu7x" if target.generation == "v7" else target.generation
    try:
        return topologies.get_topology_desc(f"{family}:{target.topology}", "tpu", **options).devices
    except RuntimeError as error:
        raise UserError(f"libtpu cannot describe {target}: {first_line(error)}\nUpgrade jax[tpu].") from None
