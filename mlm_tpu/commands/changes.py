"""How a config differs from that of the run which it would carry on."""

import json

from mlm_tpu.config.schema import Config
from mlm_tpu.runs.folder import Manifest

# A run is its data, tokenizer, model and batches. These keys decide them; the files are compared by content.
_DEFINING = (
    "seed",
    "data.holdout",
    "data.overlong",
    "data.deduplicate",
    "data.temperature",
    "tokenizer.",
    "model.",
    "objective.",
    "batch.",
    "optimizer.name",
)
_NOT_COMPARED = (
    "batch.accumulate",
    "tokenizer.source",
    "objective.collate",
    "model.attention",
    "model.remat",
    "model.scan",
)
_BY_CONTENT = {
    "train": "data.train holds other records than it did",
    "validation": "data.validation holds other records than it did",
    "collate": "objective.collate has other code than it had",
}


def run_changes(before: Manifest, now: Config, fingerprints: dict[str, str]) -> list[str]:
    found = changes(before.config, now, _DEFINING)
    found += [change for name, change in _BY_CONTENT.items() if before.data.get(name) != fingerprints.get(name)]
    old, new = ([source.weight for source in config.data.sources("train")] for config in (before.config, now))
    return found + ([f"the weights of data.train were {old}"] if old != new else [])


def changes(before: Config, now: Config, prefixes: tuple[str, ...]) -> list[str]:
    old, new = before.flat(), now.flat()
    return [
        f"{key} was {json.dumps(old[key])}, and is now {json.dumps(new[key])}"
        for key in new
        if key.startswith(prefixes) and key not in _NOT_COMPARED and old[key] != new[key]
    ]
