"""Pipelines for bare vocabularies, which list tokens but do not say how a text is split: vocab.txt and vocab.json."""

import re
from pathlib import Path

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from mlm_tpu.errors import UserError


def from_vocab_txt(path: Path, lowercase: bool | None) -> tokenizers.Tokenizer:
    """The pipeline for a file with one token per line: ESM's if it has ESM's special tokens, and otherwise BERT's."""
    text = path.read_text(encoding="utf-8-sig")
    tokens = text.removesuffix("\n").split("\n")
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    if "[UNK]" in vocabulary:
        return _wordpiece_backend(vocabulary, lowercase)
    if "<cls>" in vocabulary:
        return esm_backend(vocabulary)
    raise UserError("tokenizer.source: this vocab.txt has no [UNK], which WordPiece needs.\nAdd it as a last line.")


def from_vocab_json(path: Path, add_prefix_space: bool) -> tokenizers.Tokenizer:
    """GPT-2's byte-level BPE pipeline, for a vocab.json and the merges.txt beside it."""
    merges = path.with_name(path.name.replace("vocab", "merges")).with_suffix(".txt")
    if not merges.exists():
        raise UserError(
            f"tokenizer.source: {path} needs {merges.name} beside it.\nCopy that file into the same folder."
        )
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(path), str(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()
    return backend


def esm_backend(vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    """ESM's pipeline: each letter of the vocabulary is a token, and any other run of characters is one <unk>."""
    letters = "".join(re.escape(token) for token in vocabulary if len(token) == 1)
    isolate_letters = pre_tokenizers.Split(Regex(f"[{letters}]"), "isolated")
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), isolate_letters])
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([token for token in vocabulary if re.fullmatch("<.+>", token)])
    return backend


def _wordpiece_backend(vocabulary: dict[str, int], lowercase: bool | None) -> tokenizers.Tokenizer:
    """BERT's pipeline. If `lowercase` is None, it lowercases unless the vocabulary has capitals."""
    if lowercase is None:
        lowercase = not _has_capitals(vocabulary)
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _has_capitals(vocabulary: dict[str, int]) -> bool:
    """Whether any token has a capital letter, apart from special tokens such as [CLS]."""
    text_tokens = (token for token in vocabulary if not token.startswith(("[", "<")))
    return any(re.search("[A-Z]", token) for token in text_tokens)
