"""What the shell offers for a config and for an override. Where there is nothing to offer, it completes file names."""

import glob
import os

import typer

from mlm_tpu.config.presets import PRESETS
from mlm_tpu.config.schema import KEYS


def complete_config(incomplete: str) -> list[str]:
    """A preset's name would hide the files and folders that begin like it, so those are offered with it."""
    presets = [name for name in PRESETS if name.startswith(incomplete)]
    paths = sorted(glob.glob(f"{glob.escape(incomplete)}*")) if presets else []
    return presets + [path for path in paths if path.endswith((".yaml", ".yml")) or os.path.isdir(path)]


def complete_override(context: typer.Context, incomplete: str) -> list[str]:
    is_value = "=" in [*context.args, *(context.params.get("overrides") or ())][-1:]  # Bash splits a word at its =.
    if is_value:
        return []
    return [f"{key}=" for key in KEYS if key.startswith(incomplete)]
