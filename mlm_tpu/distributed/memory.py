"""How much memory a device has, and what to say when it is not enough."""

import math
import re
from typing import Any

import jax
import psutil

from mlm_tpu.distributed import cluster

REMEDY = (
    "For activations, set batch.accumulate=auto or model.remat=full (the result stays the same), or lower "
    "batch.max_length. For weights and optimizer state, raise mesh.fsdp or mesh.tensor, or use "
    "optimizer.name=adafactor."
)
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def device_limit() -> int:
    """The bytes of each of this host's devices."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    return psutil.virtual_memory().total // jax.local_device_count()


def cluster_limit() -> int:
    """The smallest limit of any host. With one figure, all hosts compile the same programs."""
    return min(cluster.gather(device_limit))


def usable_bytes(limit: int, platform: str) -> float:
    """What a program may plan to use. A CPU shares its memory with everything else on the machine."""
    return limit * (0.5 if platform == "cpu" else 0.95)


def bytes_per_device(shapes: Any) -> int:
    """For a tree of shapes with shardings."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def describe_shortage(needed: int, limit: int) -> str:
    return f"The run needs {needed / 2**30:,.2f} GiB on each device, which has {limit / 2**30:,.2f}.\n{REMEDY}"


def bytes_asked_for(error: Exception) -> int | None:
    """What the TPU compiler says that a refused program needs."""
    used = re.search(r"Used ([\d.]+)([KMGT]) of", str(error))
    return int(float(used[1]) * _UNITS[used[2]]) if used else None


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
