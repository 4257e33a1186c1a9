"""What a slice's workers can reach. They cannot see this machine's disks, and their own are lost with them."""

import re
from pathlib import Path

from mlm_tpu.config.schema import Config
from mlm_tpu.errors import UserError
from mlm_tpu.readers.sources import DEMO
from mlm_tpu.tokenization import residues


def require_reachable(config: Config) -> None:
    places = [("output_dir", config.output_dir), ("data.cache_dir", config.data.cache_dir)]
    for split in ("train", "validation", "test"):
        paths = (path for source in config.data.sources(split) for path in source.paths)
        places += [(f"data.{split}", path) for path in paths if path != DEMO and not re.match(r"hf://\w", path)]
    for key, place in places:
        if place and not re.match(r"gs://[^/]", place):
            raise UserError(f"{key} is {place}, which the workers cannot reach.\nUse gs://bucket/path.")

    tokenizer = None if is_here(config.tokenizer.source) else config.tokenizer.source  # One that is here is sent.
    for key, source in (("model.init_from", config.model.init_from), ("tokenizer.source", tokenizer)):
        if source and source not in residues.KINDS and not _may_be_on_the_hub(source):
            raise UserError(f"{key} is {source}, which the workers cannot reach.\nCheck it, or use a name on the Hub.")


def is_here(source: str | None) -> bool:
    return source is not None and source not in residues.KINDS and Path(source).expanduser().exists()


def _may_be_on_the_hub(name: str) -> bool:
    is_a_path = name.endswith((".json", ".txt", ".model")) or Path(name.partition("/")[0]).exists()
    return not is_a_path and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))
