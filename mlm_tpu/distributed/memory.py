"""How much memory a device has, and what to say when it is not enough."""

import math
import re
from typing import Any

import jax
import psutil

REMEDY = (
    "For activations, set batch.accumulate=auto or model.remat=full (the result stays the same), or lower "
    "batch.max_length. For weights and optimizer state, raise mesh.fsdp or mesh.tensor, or use "
    "optimizer.name=adafactor."
)
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def device_limit() -> int:
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    return psutil.virtual_memory().total // jax.local_device_count()


def comfortable(limit: int, platform: str) -> float:
    """What a program may plan to use. A CPU shares its memory with everything else on the machine."""
    return limit * (0.5 if platform == "cpu" else 0.95)


def bytes_per_device(shapes: Any) -> int:
    return sum(math.prod(s.sharding.shard_shape(s.shape)) * s.dtype.itemsize for s in jax.tree.leaves(shapes))


def shortage(needed: int, limit: int) -> str:
    return f"The run needs {needed / 2**30:,.2f} GiB on each device, which has {limit / 2**30:,.2f}.\n{REMEDY}"


def asked_for(error: Exception) -> int | None:
    """The bytes that the TPU compiler says a refused program needs."""
    if used := re.search(r"Used ([\d.]+)([KMGT]) of", str(error)):
        return int(float(used[1]) * _UNITS[used[2]])
    return None


def ran_out(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
