"""Tokenizers with one token a residue, and what a corpus's letters say about it."""

import json
import string
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers

# The proteins' ids are ESM-2's, so that its weights fit. A dot can stand between two chains.
_TOKENS = {
    "protein": [*"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>"],
    "dna": [*"ACGTN"],
}
KINDS = tuple(_TOKENS)
# What becomes of the letters that have no token of their own.
_STANDS_FOR = {"protein": {"J": "X"}, "dna": {"U": "T"} | dict.fromkeys("RYSWKMBDHV", "N")}
_RARE = {"protein": "XBUZOJ", "dna": "NRYSWKMBDHV"}
_NUCLEOTIDES = "ACGTUN"


def backend(kind: str) -> tokenizers.Tokenizer:
    vocabulary = {token: n for n, token in enumerate(["<cls>", "<pad>", "<eos>", "<unk>", *_TOKENS[kind], "<mask>"])}
    built = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    capitals = [normalizers.Replace(letter, letter.upper()) for letter in string.ascii_lowercase]
    others = [normalizers.Replace(letter, token) for letter, token in _STANDS_FOR[kind].items()]
    built.normalizer = normalizers.Sequence([normalizers.Replace(Regex(r"[\s*]"), ""), *capitals, *others])
    built.decoder = decoders.Fuse()
    built.add_special_tokens([token for token in vocabulary if len(token) > 1])
    return built


def is_ours(definition: Mapping[str, Any]) -> bool:
    """Whether this tokenizer.json came from `backend`, and so treats each letter by itself."""
    own = [json.loads(backend(kind).to_str()) for kind in KINDS]
    return any(all(definition[part] == one[part] for part in ("normalizer", "pre_tokenizer", "model")) for one in own)


def _count(tally: Mapping[str, int], letters: str) -> int:
    return sum(tally.get(letter, 0) for letter in {*letters.upper(), *letters.lower()})


def are_sequences(tally: Mapping[str, int]) -> bool:
    """From a store's counts of characters: capital letters, and next to nothing else."""
    return sum(tally.get(letter, 0) for letter in string.ascii_uppercase) >= 0.98 * tally["bytes"] > 0


def look_like_dna(tally: Mapping[str, int]) -> bool:
    bases = sum(_count(tally, letter) > 0 for letter in _NUCLEOTIDES)
    return bases >= 3 and _count(tally, _NUCLEOTIDES) >= 0.9 * _count(tally, string.ascii_letters)


def policy(kind: str, tally: Mapping[str, int]) -> Iterator[str]:
    yield f"{sum(tally.get(letter, 0) for letter in string.ascii_lowercase):,} lower-case letters read as capitals"
    yield f"{_count(tally, string.whitespace):,} spaces and {_count(tally, '*'):,} stops dropped"
    yield f"{_count(tally, _RARE[kind]):,} rare letters ({_RARE[kind]})"
