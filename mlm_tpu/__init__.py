"""Pretrain masked language models and T5 with JAX.

`__all__` and `__version__` are the whole public API. Everything else is internal and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlm_tpu.commands.batches import batches
    from mlm_tpu.commands.load_model import load_model
    from mlm_tpu.commands.train import train
    from mlm_tpu.config.loading import load_config
    from mlm_tpu.errors import Interrupted, UserError
    from mlm_tpu.models.own_block import BlockContext, BlockParts

__all__ = ["BlockContext", "BlockParts", "Interrupted", "UserError", "batches", "load_config", "load_model", "train"]

# Imported on first use, so that reading a config or its batches does not start JAX.
_MODULES = {
    "BlockContext": "models.own_block",
    "BlockParts": "models.own_block",
    "Interrupted": "errors",
    "UserError": "errors",
    "batches": "commands.batches",
    "load_config": "config.loading",
    "load_model": "commands.load_model",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("mlm-tpu")
    if name not in _MODULES:
        raise AttributeError(f"module 'mlm_tpu' has no attribute {name!r}")
    return getattr(import_module(f"mlm_tpu.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
