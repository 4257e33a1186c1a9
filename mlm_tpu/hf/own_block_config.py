"""The config.json of a model with the user's own block.

It has a model type that Transformers refuses. Under its real one, Transformers would load other layers in silence.
"""

from typing import Any

from mlm_tpu.readers.model_code import ModelCode

_MODEL_TYPE = "mlm_tpu_own_block"
_KEY = "own_block"


def with_own_block(config_json: dict[str, Any], block: ModelCode) -> dict[str, Any]:
    """It names the class, but not where its code lies."""
    described = {"name": block.name, "fingerprint": block.fingerprint, "base_model_type": config_json["model_type"]}
    return config_json | {"model_type": _MODEL_TYPE, _KEY: described}


def split_own_block(config_json: dict[str, Any]) -> tuple[dict[str, Any], ModelCode | None]:
    """The config of the model around the block, and the block, whose code may not run."""
    described = config_json.get(_KEY)
    if config_json.get("model_type") != _MODEL_TYPE or not isinstance(described, dict):
        return config_json, None
    base = {key: value for key, value in config_json.items() if key != _KEY}
    block = ModelCode("model.block", f":{described.get('name')}", str(described.get("fingerprint")))
    return base | {"model_type": described.get("base_model_type")}, block
