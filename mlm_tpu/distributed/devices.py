"""The hardware that JAX has found."""

import ctypes
import platform

import jax
from jax.experimental.compilation_cache import compilation_cache

from mlm_tpu.errors import Interrupted, UserError, first_line
from mlm_tpu.storage import Location

# glibc's mallopt options
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

# JAX starts by exchanging the hosts' lists of devices through its key-value store.
_SIGN_OF_A_LATE_HOST = "GetKeyValue() timed out"

_REMEDIES = {
    "tpu": 'Install the tpu extra (pip install ".[tpu]") on a TPU VM, or choose a TPU runtime in Colab.',
    "gpu": "Install a CUDA build of jax on a machine with a GPU.",
    "cpu": "Set JAX_PLATFORMS=cpu in the environment.",
}


def set_up_platform(wanted: str) -> None:
    """Start JAX, and on a CPU tune the allocator. JAX falls back to the CPU in silence, so `wanted` is checked."""
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        if _SIGN_OF_A_LATE_HOST in str(error):
            raise Interrupted(f"Another host has not reported its devices ({first_line(error)}).") from None
        raise UserError(
            f"JAX cannot start: {first_line(error)}\nEnd any other program that holds the devices."
        ) from None
    if wanted not in ("auto", found):
        raise UserError(
            f"train.platform is {wanted}, but JAX finds only: {describe()}.\n"
            f"{_REMEDIES[wanted]} To train on what is here, set train.platform=auto."
        )
    if found == "cpu":
        keep_freed_memory()


def keep_freed_memory() -> None:
    """On the CPU, XLA frees a step's temporaries, and glibc would return them to be faulted in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """After a run, since the process may go on to another, or stay in a notebook."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def describe() -> str:
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{hosts}"


def enable_compilation_cache(folder: Location) -> None:
    """Keep compiled programs in `folder` for the next start, unless the user has told JAX another place.

    Several processes keep none. Each looks a program up on its own, so one may load it while another compiles it.
    JAX derives a program's launch id from its fingerprint, and on a CPU a loaded program has another fingerprint than a
    compiled one. With jax 0.12, CPU collectives with different launch ids wait for one another for ever. TPUs halt
    on different launch ids, and whether their fingerprints survive loading is up to libtpu.
    """
    if jax.process_count() > 1:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    elif jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(folder))
