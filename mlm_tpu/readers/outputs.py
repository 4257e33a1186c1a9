"""Telling what mlm-tpu wrote from data, for a run or a cache that lies inside a data folder."""

import os
import re
from collections.abc import Sequence

from mlm_tpu.cache import KINDS
from mlm_tpu.readers.patterns import BUCKET_PREFIX
from mlm_tpu.storage import Location, locate

_RUN_ENTRY = re.compile(
    r"(checkpoints|hf|tokenizer|tensorboard|block_code|earlier|cache|launch)/.*"
    r"|(metrics\.jsonl|(run|summary|overview|samples|package_versions|wandb_run)\.json|report\.html|config\.yaml)"
    r"(\.damaged.*)?"
)
# A folder with all the files of one of these is a run, or an exported model.
_MARKERS = (("run.json", "config.yaml"), ("config.json", "model.safetensors"))


class Outputs:
    """This run's folder and caches, which count even before they exist, and the folders of other runs."""

    def __init__(self, output_dir: Location | None = None, caches: Sequence[Location] = ()) -> None:
        self._output_dir = _real_path(str(output_dir)) if output_dir else None
        self._cache_folders = {_real_path(str(cache / kind)) for cache in caches for kind in KINDS}
        self._kinds: dict[str, str | None] = {}
        self._was_launched: dict[str, bool] = {}

    def holding(self, file: str, root: str, *, only_entries: bool = False) -> str | None:
        """The output that a file under the data folder `root` belongs to, or None.

        A run's folder counts whole. If it is `root` itself, or with `only_entries`, only what a run writes does.
        """
        names = file.removeprefix(root).split("/")[1:]
        folder = root
        for depth, name in enumerate(names):
            kind = self._kind(folder)
            is_whole = depth > 0 and (kind == "cache" or not only_entries)
            if kind and is_whole:
                return f"{folder}/"
            if kind == "run" and self._is_entry(folder, "/".join(names[depth:])):
                return f"{folder}/{name}"
            folder = f"{folder}/{name}"
        return None

    def _is_entry(self, run: str, name: str) -> bool:
        """Logs can be a corpus, so they are the run's only if it was launched."""
        if not name.startswith("logs/"):
            return bool(_RUN_ENTRY.fullmatch(name))
        if run not in self._was_launched:
            self._was_launched[run] = (locate(run) / "launch").exists()
        return self._was_launched[run]

    def _kind(self, folder: str) -> str | None:
        if folder not in self._kinds:
            self._kinds[folder] = self._look_at(folder or "/")
        return self._kinds[folder]

    def _look_at(self, folder: str) -> str | None:
        real_path = _real_path(folder)
        if real_path in self._cache_folders:
            return "cache"
        has_markers = any(all((locate(folder) / name).exists() for name in names) for names in _MARKERS)
        return "run" if real_path == self._output_dir or has_markers else None


def _real_path(path: str) -> str:
    return path.rstrip("/") if path.startswith(BUCKET_PREFIX) else os.path.realpath(path)
