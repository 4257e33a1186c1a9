"""Loading a tokenizer through its Transformers class, which alone knows what each of its settings does."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from mlm_tpu import storage
from mlm_tpu.errors import UserError
from mlm_tpu.tokenization import esm, special_tokens
from mlm_tpu.tokenization.origin import Origin, OriginKind
from mlm_tpu.tokenization.tokenizer import GENERIC_CLASS, SPECIAL_TOKEN_KEYS, Tokenizer

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_GENERIC_CLASSES = (GENERIC_CLASS, "TokenizersBackend")  # Transformers 4's name, and 5's

# Keys of tokenizer_config.json that an export writes from the pipeline, or that concern one machine or one version.
_UNKEPT_SETTINGS = {
    "added_tokens_decoder",
    "additional_special_tokens",
    "auto_map",
    "backend",
    "extra_special_tokens",
    "is_local",
    "local_files_only",
    "model_specific_special_tokens",
    "name_or_path",
    "tokenizer_class",
}


def load_pretrained(source: str) -> Tokenizer:
    """What `AutoTokenizer` loads from a folder or a Hub name."""
    from transformers import AutoTokenizer
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    loaded = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    return _convert(loaded, get_tokenizer_config(source), "pipeline")


def load_vocabulary(files: dict[str, bytes], folder: Path, default_class: str, overrides: dict[str, Any]) -> Tokenizer:
    """Load vocabulary `files`, given by their usual names, with the settings in `folder` and nothing else of it."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    config_file = folder / "tokenizer_config.json"
    config = (storage.read_json(config_file) if config_file.exists() else {}) | overrides
    class_name = config.get("tokenizer_class")
    if not class_name or class_name in _GENERIC_CLASSES:
        class_name = default_class
    tokenizer_class = tokenizer_class_from_name(class_name.removesuffix("Fast"))
    if tokenizer_class is None:
        raise _unsupported(class_name)

    with tempfile.TemporaryDirectory() as copy:
        for name, content in files.items():
            Path(copy, name).write_bytes(content)
        for name in SETTINGS_FILES:
            if (folder / name).exists():
                shutil.copy(folder / name, copy)
        loaded = tokenizer_class.from_pretrained(copy, **overrides)
        return _convert(loaded, config, "vocabulary")


def kept_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a tokenizer_config.json that an export passes on."""
    return {
        key: value
        for key, value in config.items()
        if key not in _UNKEPT_SETTINGS
        and not key.startswith("_")
        and not key.endswith("_file")
        and (key not in SPECIAL_TOKEN_KEYS or value is None)  # A null keeps a class from adding its default.
    }


def _convert(loaded: Any, config: dict[str, Any], kind: OriginKind) -> Tokenizer:
    class_name = type(loaded).__name__
    special_tokens_map = {key: str(getattr(loaded, key)) for key in SPECIAL_TOKEN_KEYS if getattr(loaded, key, None)}
    settings = kept_settings(config)
    settings["tokenizer_class"] = GENERIC_CLASS if class_name in _GENERIC_CLASSES else class_name
    other_special_tokens = [str(token) for token in loaded.extra_special_tokens]
    if other_special_tokens:
        settings["additional_special_tokens"] = other_special_tokens

    if class_name == "EsmTokenizer":
        return _convert_esm(loaded, special_tokens_map, Origin("vocabulary", settings))
    if not hasattr(loaded, "backend_tokenizer"):
        raise _unsupported(class_name)

    origin = Origin(kind, settings)
    model_file = Path(getattr(loaded, "vocab_file", None) or "")
    if model_file.suffix == ".model" and model_file.is_file():
        origin = Origin(kind, settings, model_file.name, model_file.read_bytes())
    backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    return Tokenizer(backend, special_tokens_map, origin)


def _convert_esm(loaded: Any, special_tokens_map: dict[str, str], origin: Origin) -> Tokenizer:
    marked = [token.content for token in loaded.added_tokens_decoder.values() if token.special]
    special = {*marked, *special_tokens_map.values()}
    backend = esm.build_backend(loaded.get_vocab(), special_tokens_map["unk_token"], special)
    # The Nucleotide Transformer has no EOS.
    eos = special_tokens_map.get("eos_token")
    special_tokens.set_template(backend, special_tokens_map.get("cls_token"), eos, token_types=False)
    if eos:
        special_tokens_map = {"sep_token": eos} | special_tokens_map
    return Tokenizer(backend, special_tokens_map, origin)


def _unsupported(class_name: str) -> UserError:
    return UserError(
        f"it is a {class_name}, which splits text with Python code that no pipeline reproduces.\n"
        "Use a fast tokenizer. Or split the text with data.transform, and give the vocabulary file alone in a folder."
    )
