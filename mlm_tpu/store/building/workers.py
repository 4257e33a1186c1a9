"""Who tokenizes: this process, other local processes, or a Ray cluster."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workers:
    processes: int | None = None  # None: one for each core
    ray_address: str | None = None


EVERY_CORE = Workers()
