"""Whether a TPU VM's boot disk holds what a run writes to it. docs/large-corpus.md lists what that is."""

from dataclasses import dataclass

from mlm_tpu import console
from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError
from mlm_tpu.store.fetching.disk_cache import DEFAULT_SHARE, MAX_SHARE

_BOOT_DISK_GIB = 100
_SYSTEM_GIB = 15  # an allowance for the image and the packages; not measured
FREE_BYTES = (_BOOT_DISK_GIB - _SYSTEM_GIB) * 2**30
_DISK = f"a TPU VM's boot disk of {_BOOT_DISK_GIB} GiB has about {FREE_BYTES / 1e9:.0f} GB free"


@dataclass(frozen=True, kw_only=True)
class DiskNeeds:
    """In bytes."""

    download: int  # of model.init_from
    export: int  # staged on the disk before it is uploaded
    stores: int = 0
    copies_stores: bool = False  # A run of the first release does. Any other keeps blocks, within data.disk_limit_gb.
    is_estimate: bool = False  # The stores are not built yet.


def warn_of_disk_limit(config: Config) -> None:
    limit_gb = config.data.disk_limit_gb
    if limit_gb and limit_gb * 1e9 > FREE_BYTES and not _asks_for_a_disk(config):
        console.warn(
            f"data.disk_limit_gb is {limit_gb:g}, but {_DISK}. "
            f"A host will keep {MAX_SHARE:.0%} of that at most, and fetch the other blocks again in each epoch."
        )


def require_room(config: Config, needs: DiskNeeds) -> None:
    """It only warns where the stores' size is an estimate, or the disk may be another."""
    kept = needs.stores if needs.copies_stores else min(needs.stores, _block_limit(config.data.disk_limit_gb))
    model_bytes = needs.download + needs.export
    if kept + model_bytes <= FREE_BYTES:
        return

    parts = {
        "a whole copy of the token store" if needs.copies_stores else "blocks of the token store": kept,
        "model.init_from": needs.download,
        "the export": needs.export,
    }
    listed = ", ".join(f"{size / 1e9:,.1f} GB for {name}" for name, size in parts.items() if size)
    cause = f"A host needs {listed}, but {_DISK}."
    remedy = _remedy(needs, spare_gb=int((FREE_BYTES - model_bytes) / 1e9))
    is_certain = model_bytes > FREE_BYTES or not needs.is_estimate
    if is_certain and not _asks_for_a_disk(config):
        raise UserError(f"{cause}\n{remedy}")
    console.warn(f"The disk may fill. {cause} {remedy}")


def _block_limit(limit_gb: float | None) -> float:
    if limit_gb is None:
        return DEFAULT_SHARE * FREE_BYTES
    return min(limit_gb * 1e9, MAX_SHARE * FREE_BYTES)


def _remedy(needs: DiskNeeds, spare_gb: int) -> str:
    another_disk = "a mounted disk from launch.gcloud_flags, with XDG_CACHE_HOME and TMPDIR of launch.env on it"
    if spare_gb < 1:
        return f"Use {another_disk}."
    if needs.copies_stores:
        return f"A run of the first release copies its store. Begin a new one, which does not, or use {another_disk}."
    return f"Set data.disk_limit_gb={spare_gb} or less."


def _asks_for_a_disk(config: Config) -> bool:
    """Neither its size nor where it is mounted can be known here."""
    return any(flag.startswith(("--data-disk", "--boot-disk")) for flag in config.launch.gcloud_flags)
