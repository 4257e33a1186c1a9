"""How a config differs from that of the run which it would carry on."""

import json

from mlm_tpu.config.schema import Config

# A run is its data, tokenizer, model and batches. These keys decide them; the files are compared by content.
DEFINING = (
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


def changes(before: Config, now: Config, prefixes: tuple[str, ...]) -> list[str]:
    old, new = before.flat(), now.flat()
    return [
        f"{key} was {json.dumps(old[key])}, and is now {json.dumps(new[key])}"
        for key in new
        if key.startswith(prefixes) and key not in _NOT_COMPARED and old[key] != new[key]
    ]
