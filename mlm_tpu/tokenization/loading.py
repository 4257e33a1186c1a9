"""Loading the tokenizer that `tokenizer.source` names: a built-in one, a file, a folder or a Hub model."""

import json
import os
from pathlib import Path
from typing import Any

import tokenizers

from mlm_tpu import storage
from mlm_tpu.errors import UserError, first_line
from mlm_tpu.tokenization import residues, sentencepiece_models, special_tokens, vocabularies
from mlm_tpu.tokenization.tokenizer import SPECIAL_TOKEN_KEYS, Tokenizer

# For special tokens that no tokenizer_config.json names. The first spelling that the vocabulary has is taken.
_USUAL_SPELLINGS = {
    "pad_token": ("[PAD]", "<pad>", "<|pad|>"),
    "unk_token": ("[UNK]", "<unk>"),
    "bos_token": ("<s>", "<bos>"),
    "eos_token": ("</s>", "<eos>", "<|endoftext|>"),
    "cls_token": ("[CLS]", "<cls>", "<s>"),
    "sep_token": ("[SEP]", "<sep>", "</s>", "<eos>"),
    "mask_token": ("[MASK]", "<mask>"),
}
_TRANSFORMERS_CONFIGS = ("config.json", "tokenizer_config.json")
_TOKENIZER_FILE_PATTERNS = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt")  # in order of preference
_MIN_TEXT_TOKENS = 2


def load_tokenizer(source: str, key: str = "tokenizer.source", lowercase: bool | None = None) -> Tokenizer:
    """Load a tokenizer. Errors name `key`, the config key that gave `source`. `lowercase` applies to a vocab.txt."""
    if source in residues.KINDS:
        return _from_bare_backend(residues.build_backend(source), {})

    expanded = os.path.expanduser(source)
    try:
        file = _find_tokenizer_file(Path(expanded))
        tokenizer = _from_file(file, lowercase) if file else _from_transformers(expanded)
    except UserError:
        raise
    except Exception as error:  # These libraries raise most kinds, plain Exception among them.
        raise UserError(
            f"{key}: no tokenizer loads from {source} ({first_line(error)})\n"
            "Give a Hub name, a folder, tokenizer.json, a SentencePiece model, vocab.txt, vocab.json, protein or dna."
        ) from None

    # From a folder without a vocabulary, Transformers makes an empty tokenizer and raises nothing.
    if tokenizer.is_text_token.sum() < _MIN_TEXT_TOKENS:
        raise UserError(f"{key}: {source} holds no vocabulary.\nSet tokenizer.source to the model's tokenizer.")
    tokenizer.backend.no_padding()
    tokenizer.backend.no_truncation()
    return tokenizer


def _find_tokenizer_file(path: Path) -> Path | None:
    """The tokenizer file that `path` is or holds. None leaves the source to Transformers."""
    if path.is_file():
        return path
    if not path.is_dir():
        return None
    if any((path / name).exists() for name in _TRANSFORMERS_CONFIGS):
        return None
    for pattern in _TOKENIZER_FILE_PATTERNS:
        matches = sorted(path.glob(pattern))
        if matches:
            return matches[0] if matches[0].is_file() else None
    return None


def _from_transformers(source: str) -> Tokenizer:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    special_tokens_map = {key: str(getattr(loaded, key)) for key in SPECIAL_TOKEN_KEYS if getattr(loaded, key, None)}
    if type(loaded).__name__ == "EsmTokenizer":  # It is written in Python, and has no pipeline to copy.
        return _from_bare_backend(vocabularies.esm_backend(loaded.get_vocab()), special_tokens_map)
    backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    return Tokenizer(backend, special_tokens_map)


def _from_file(path: Path, lowercase: bool | None) -> Tokenizer:
    """Load a vocab.txt, a SentencePiece model, a tokenizer.json, or a vocab.json with its merges.txt."""
    config_file = path.with_name("tokenizer_config.json")
    config = storage.read_json(config_file) if config_file.exists() else {}
    declared = {key: _token_text(config[key]) for key in SPECIAL_TOKEN_KEYS if config.get(key)}
    if path.name == "merges.txt":
        path = path.with_name("vocab.json")

    if path.suffix == ".txt":
        if lowercase is None:
            lowercase = config.get("do_lower_case")
        return _from_bare_backend(vocabularies.from_vocab_txt(path, lowercase), declared)

    if path.suffix != ".json":
        backend, declared_by_model = sentencepiece_models.convert(path)
        return _from_bare_backend(backend, declared_by_model | declared)

    content = storage.read_json(path)
    is_tokenizer_json = isinstance(content.get("model"), dict)  # In a vocab.json, "model" may be a token.
    if is_tokenizer_json:
        backend = tokenizers.Tokenizer.from_str(json.dumps(content))
        special_tokens_map = _register_special_tokens(backend, declared)
        return Tokenizer(backend, special_tokens_map)

    backend = vocabularies.from_vocab_json(path, config.get("add_prefix_space", False))
    return _from_bare_backend(backend, declared)


def _token_text(token: str | dict[str, Any]) -> str:
    """The text of a token in tokenizer_config.json, which is a string or a serialized `AddedToken`."""
    return token["content"] if isinstance(token, dict) else token


def _from_bare_backend(backend: tokenizers.Tokenizer, declared: dict[str, str]) -> Tokenizer:
    """Complete a pipeline that has no template of its own: with its special tokens, and BERT's template."""
    special_tokens_map = _register_special_tokens(backend, declared)
    if "sep_token" in special_tokens_map:
        first = special_tokens_map.get("cls_token")
        last = special_tokens_map["sep_token"]
        special_tokens.set_template(backend, first, last, token_types=True)
    return Tokenizer(backend, special_tokens_map)


def _register_special_tokens(backend: tokenizers.Tokenizer, declared: dict[str, str]) -> dict[str, str]:
    """Find the special tokens in the vocabulary, register them with `backend`, and return the `special_tokens_map`."""
    special_tokens_map = _find_special_tokens(backend.get_vocab(), declared)
    registered = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in special_tokens_map.values():
        if token not in registered:
            special_tokens.register(backend, token, is_mask=token == special_tokens_map.get("mask_token"))
            registered.add(token)
    return special_tokens_map


def _find_special_tokens(vocabulary: dict[str, int], declared: dict[str, str]) -> dict[str, str]:
    """The `special_tokens_map`: the `declared` tokens that the vocabulary has, and otherwise the usual spellings."""
    special_tokens_map = {}
    for key, spellings in _USUAL_SPELLINGS.items():
        present = [token for token in spellings if token in vocabulary]
        if present:
            special_tokens_map[key] = present[0]
    for key, token in declared.items():
        if token in vocabulary:
            special_tokens_map[key] = token
    return special_tokens_map
