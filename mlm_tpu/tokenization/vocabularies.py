"""Pipelines for bare vocabularies, which list tokens but do not say how a text is split: vocab.txt and vocab.json."""

import re
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from mlm_tpu.errors import UserError

_BRACKETED = re.compile(r"\[.+\]|<.+>")  # such as [CLS]


def read_vocab_txt(path: Path) -> list[str]:
    """The tokens of a file with one per line, in the order of their ids."""
    lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    return [line.rstrip() or line for line in lines]


def is_esm(tokens: list[str]) -> bool:
    return "<cls>" in tokens and "[UNK]" not in tokens


def guess_casing(tokens: list[str]) -> dict[str, bool]:
    """BERT's settings for a vocabulary that states none: what its own tokens show was not done to its corpus."""
    text = " ".join(token for token in tokens if not _BRACKETED.fullmatch(token))
    # Not `isupper`: mathematical capitals have no lower case, and so occur in uncased vocabularies too.
    if text != text.lower():
        return {"do_lower_case": False}
    # BERT's uncased pipeline takes for accents the vowel signs of Thai and Hindi too, and decomposes Hangul.
    strip_accents = normalizers.BertNormalizer(False, False, strip_accents=True, lowercase=False)
    if text != strip_accents.normalize_str(text):
        return {"do_lower_case": True, "strip_accents": False}
    return {"do_lower_case": True}


def wordpiece_backend(
    vocabulary: dict[str, int], do_lower_case: bool, strip_accents: bool | None = None
) -> tokenizers.Tokenizer:
    """BERT's pipeline."""
    if "[UNK]" not in vocabulary:
        raise UserError("it has no [UNK], which WordPiece needs.\nAdd it as a last line.")
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=do_lower_case, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def merges_file(vocab_json: Path) -> Path:
    merges = vocab_json.with_name(vocab_json.name.replace("vocab", "merges")).with_suffix(".txt")
    if not merges.exists():
        raise UserError(f"it needs {merges.name} beside it.\nCopy that file into the same folder.")
    return merges


def byte_level_backend(vocab_json: Path) -> tokenizers.Tokenizer:
    """GPT-2's byte-level BPE pipeline, for a vocab.json and the merges.txt beside it."""
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocab_json), str(merges_file(vocab_json))))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend
