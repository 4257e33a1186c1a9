"""Keeping paths and secrets out of what an export passes on from a loaded model or tokenizer."""

import re
from typing import Any

from sentencepiece import sentencepiece_model_pb2

_PRIVATE_KEY = re.compile(
    r"""(^|_)(paths?|dirs?|directory|folders?|files?|filenames?|secret|password|api_?key|credentials)$
      | ^((use_)?auth_|access_|api_|hf_|hub_|push_to_hub_)?token$""",
    re.VERBOSE | re.IGNORECASE,
)
_PRIVATE_TEXT = re.compile(
    r"""://  # a bucket or a URL
      | (^|[\s=])(~|\.{1,2})?/[\w.]  # /data, ~/data or ./data
      | ^[A-Za-z]:[\\/]  # a drive of Windows
      | ^[\w.@=-]+(/[\w.@=*-]*)+$  # a relative path
      | \.(txt|jsonl?|csv|tsv|parquet|arrow|fasta|gz|zst|model|bin|pt|ckpt|safetensors|py|ya?ml)$
      | \bhf_[A-Za-z0-9]{20}  # a token of the Hub""",
    re.VERBOSE,
)
_CREDENTIAL = re.compile(r"[\w.-]{20,}")  # Under a key such as wandb_token, this is no special token.
# Their values are text for the model, which may well look like a path.
_MODEL_TEXT_KEY = re.compile(r"(_tokens?|vocab_list|chat_template)$")


def without_private_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a config.json or tokenizer_config.json that name no file and hold no secret, at any depth."""
    kept = {}
    for key, value in fields.items():
        if isinstance(value, dict) and not _PRIVATE_KEY.search(key) and not _MODEL_TEXT_KEY.search(key):
            value = without_private_fields(value)
        if not _is_private(key, value):
            kept[key] = value
    return kept


def without_training_files(sentencepiece_model: bytes) -> bytes:
    """SentencePiece stores its trainer's arguments, paths included, and older versions may add sample sentences."""
    original = sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model)
    parts = {field.name: value for field, value in original.ListFields() if field.name != "self_test_data"}
    model = sentencepiece_model_pb2.ModelProto(**parts)
    for field in ("input", "model_prefix", "seed_sentencepieces_file"):
        model.trainer_spec.ClearField(field)
    for rules in (model.normalizer_spec, model.denormalizer_spec):
        if rules.HasField("normalization_rule_tsv"):  # The rules themselves are stored compiled.
            rules.ClearField("normalization_rule_tsv")
    return model.SerializeToString()


def _is_private(key: str, value: Any) -> bool:
    if _PRIVATE_KEY.search(key):
        return isinstance(value, str | list | dict)
    if key.endswith(("_token", "_key")) and isinstance(value, str) and _CREDENTIAL.fullmatch(value):
        return True
    if _MODEL_TEXT_KEY.search(key):
        return False
    if isinstance(value, dict):
        return any(_is_private(inner_key, inner) for inner_key, inner in value.items())
    if isinstance(value, list):
        return any(_is_private(key, item) for item in value)
    return any(isinstance(text, str) and _PRIVATE_TEXT.search(text) for text in (key, value))
