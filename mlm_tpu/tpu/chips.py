"""The TPU generations, and what a slice's name means. Figures are Google's published ones."""

import math
import re
from dataclasses import dataclass

from mlm_tpu.errors import UserError

_GIB = 2**30


@dataclass(frozen=True)
class Chip:
    kinds: tuple[str, ...]  # as JAX names its devices
    peak_flops: float  # in bfloat16
    memory: int
    axes: int  # of the network between chips
    most_chips: int
    cores: int = 1  # A slice's name counts these.
    devices: int = 1
    runtime: str | None = None  # the TPU VM image, where queued resources offer the chip


CHIPS = {
    "v4": Chip(("TPU v4",), 275e12, 32 * _GIB, 3, 4096, cores=2, runtime="tpu-ubuntu2204-base"),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), 197e12, 16 * _GIB, 2, 256, runtime="v2-alpha-tpuv5-lite"),
    "v5p": Chip(("TPU v5", "TPU v5p"), 459e12, 95 * _GIB, 3, 4096, cores=2, runtime="v2-alpha-tpuv5"),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), 918e12, 32 * _GIB, 2, 256, runtime="v2-alpha-tpuv6e"),
    "v7": Chip(("TPU7x",), 2307e12, 192 * _GIB, 3, 4096, cores=2, devices=2),
}
_SPELLINGS = {"v5litepod": "v5e", "v7x": "v7", "tpu7x": "v7"}
# Dense bfloat16, by a part of the name that JAX reports.
_GPU_FLOPS = {"A100": 312e12, "H100 80GB HBM3": 989e12, "H200": 989e12}


@dataclass(frozen=True)
class Slice:
    generation: str
    chips: int

    @classmethod
    def named(cls, name: str) -> "Slice":
        """Such as v5e-16. For v4, v5p and v7 the number counts cores, two to a chip, as Google's names do."""
        match = re.fullmatch(r"(\w+)-(\d{1,6})", name.lower())
        generation = _SPELLINGS.get(match[1], match[1]) if match else None
        if not match or generation not in CHIPS:
            raise UserError(f"{name} is not a TPU slice.\nName one such as v5e-16, of {', '.join(CHIPS)}.")
        chip = CHIPS[generation]
        counts = [1] * (chip.axes == 2) + [2**power for power in range(2, int(math.log2(chip.most_chips)) + 1)]
        by_size = {count * chip.cores: count for count in counts}
        if int(match[2]) not in by_size:
            sizes = ", ".join(map(str, by_size))
            raise UserError(f"{name} is not a size of slice that is known here.\nFor {generation}, use one of {sizes}.")
        return cls(generation, by_size[int(match[2])])

    def __str__(self) -> str:
        return f"{self.generation}-{self.chips * self.chip.cores}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def device_memory(self) -> int:
        return self.chip.memory // self.chip.devices

    @property
    def topology(self) -> str:
        """The squarest grid of its chips, such as 4x8."""
        if (self.chip.axes, self.chips) == (3, 4):
            return "2x2x1"
        doublings = int(math.log2(self.chips))
        return "x".join(str(2 ** ((doublings + axis) // self.chip.axes)) for axis in range(self.chip.axes))


def device_flops(kind: str) -> float | None:
    """The peak of one JAX device, where it is known."""
    tpus = (chip.peak_flops / chip.devices for chip in CHIPS.values() if kind in chip.kinds)
    return next(tpus, None) or next((flops for name, flops in _GPU_FLOPS.items() if name in kind), None)
