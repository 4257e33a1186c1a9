"""A tokenizer from whatever `tokenizer.source` names."""

import json
import os
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from mlm_tpu import storage
from mlm_tpu.errors import UserError, first_line
from mlm_tpu.tokenization import residues, sentencepiece_models
from mlm_tpu.tokenization.tokenizer import SPECIAL_TOKEN_KEYS, Tokenizer

# How the roles are usually spelt, where no tokenizer_config.json says.
_SPELLINGS = {
    "pad_token": ("[PAD]", "<pad>", "<|pad|>"),
    "unk_token": ("[UNK]", "<unk>"),
    "bos_token": ("<s>", "<bos>"),
    "eos_token": ("</s>", "<eos>", "<|endoftext|>"),
    "cls_token": ("[CLS]", "<cls>", "<s>"),
    "sep_token": ("[SEP]", "<sep>", "</s>", "<eos>"),
    "mask_token": ("[MASK]", "<mask>"),
}
_IN_A_FOLDER = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt")


def load_tokenizer(source: str, key: str = "tokenizer.source", lowercase: bool | None = None) -> Tokenizer:
    if source in residues.KINDS:
        return _with_roles(residues.backend(source), {})
    path = Path(os.path.expanduser(source))
    try:
        if path.is_dir() and not any((path / name).exists() for name in ("config.json", "tokenizer_config.json")):
            path = next((file for name in _IN_A_FOLDER for file in sorted(path.glob(name))), path)
        tokenizer = _from_file(path, lowercase) if path.is_file() else _from_transformers(os.path.expanduser(source))
    except UserError:
        raise
    except Exception as error:  # These libraries raise most kinds, plain Exception among them.
        raise UserError(
            f"{key}: no tokenizer loads from {source} ({first_line(error)})\n"
            "Give a Hub name, a folder, tokenizer.json, a SentencePiece model, vocab.txt, vocab.json, protein or dna."
        ) from None
    if tokenizer.is_text_token.sum() < 2:  # From a folder without a vocabulary, Transformers makes an empty one.
        raise UserError(f"{key}: {source} holds no vocabulary.\nSet tokenizer.source to the model's tokenizer.")
    tokenizer.backend.no_padding()
    tokenizer.backend.no_truncation()
    return tokenizer


def _from_transformers(source: str) -> Tokenizer:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    roles = {role: str(getattr(loaded, role)) for role in SPECIAL_TOKEN_KEYS if getattr(loaded, role, None)}
    if type(loaded).__name__ == "EsmTokenizer":  # It is written in Python, and has no pipeline to copy.
        return _with_roles(_letters(loaded.get_vocab()), roles)
    return Tokenizer(tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str()), roles)


def _from_file(path: Path, lowercase: bool | None) -> Tokenizer:
    beside = path.with_name("tokenizer_config.json")
    settings = storage.read_json(beside) if beside.exists() else {}
    roles = {role: _content(settings[role]) for role in SPECIAL_TOKEN_KEYS if settings.get(role)}
    if path.name == "merges.txt":
        path = path.with_name("vocab.json")
    if path.suffix == ".txt":
        tokens = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        vocabulary = {token: index for index, token in enumerate(tokens)}
        if "[UNK]" not in vocabulary and "<cls>" in vocabulary:
            return _with_roles(_letters(vocabulary), roles)
        lowercase = settings.get("do_lower_case") if lowercase is None else lowercase
        return _with_roles(_wordpiece(vocabulary, lowercase), roles)
    if path.suffix != ".json":
        backend, named = sentencepiece_models.convert(path)
        return _with_roles(backend, named | roles)
    content = storage.read_json(path)
    if isinstance(content.get("model"), dict):
        return _with_roles(tokenizers.Tokenizer.from_str(json.dumps(content)), roles, frame=False)
    merges = path.with_name(path.name.replace("vocab", "merges")).with_suffix(".txt")
    if not merges.exists():
        raise UserError(f"tokenizer.source: {path} needs {merges.name} beside it.\nCopy that there too.")
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(path), str(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.get("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()
    return _with_roles(backend, roles)


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _wordpiece(vocabulary: dict[str, int], lowercase: bool | None) -> tokenizers.Tokenizer:
    if "[UNK]" not in vocabulary:
        raise UserError("tokenizer.source: this vocab.txt has no [UNK], which WordPiece needs.\nAdd it as a last line.")
    if lowercase is None:
        lowercase = not any(re.search("[A-Z]", token) for token in vocabulary if not token.startswith(("[", "<")))
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return backend


def _letters(vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    """ESM's: each letter of the vocabulary is a token, and any other run of characters is one unknown token."""
    known = "".join(re.escape(token) for token in vocabulary if len(token) == 1)
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split(Regex(f"[{known}]"), "isolated")]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.Fuse()
    backend.add_special_tokens([token for token in vocabulary if re.fullmatch("<.+>", token)])
    return backend


def _with_roles(backend: tokenizers.Tokenizer, given: dict[str, str], *, frame: bool = True) -> Tokenizer:
    """`frame` is for a bare vocabulary, which does not say what stands around a text."""
    vocabulary = backend.get_vocab()
    usual = {role: token for role, tokens in _SPELLINGS.items() for token in reversed(tokens) if token in vocabulary}
    roles = usual | {role: token for role, token in given.items() if token in vocabulary}
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in dict.fromkeys(token for token in roles.values() if token not in added):
        is_blank = token == roles.get("mask_token")
        backend.add_special_tokens([tokenizers.AddedToken(token, lstrip=is_blank, normalized=False)])
    if frame and "sep_token" in roles:
        first, last = roles.get("cls_token", ""), roles["sep_token"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{first} $A {last}".split(),
            pair=f"{first} $A {last} $B:1 {last}:1".split(),
            special_tokens=[(token, vocabulary[token]) for token in (first, last) if token],
        )
    return Tokenizer(backend, roles)
