"""The built-in protein and DNA tokenizers, with one token per residue, and tests for whether a corpus is sequences.

`counts` is always a token store's: it has the count of each ASCII character, and of all "bytes".
"""

import json
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers


@dataclass(frozen=True)
class _Alphabet:
    tokens: list[str]  # in the order of their ids
    substitutions: dict[str, str]  # what a letter without a token of its own is read as
    rare_letters: str  # those whose count is reported


_DNA_AMBIGUITY_CODES = "RYSWKMBDHV"
_ALPHABETS = {
    # The ids are ESM-2's, so that its weights fit. A dot can stand between two chains.
    "protein": _Alphabet(
        tokens=[*"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>"],
        substitutions={"J": "X"},
        rare_letters="XBUZOJ",
    ),
    "dna": _Alphabet(
        tokens=[*"ACGTN"],
        substitutions={"U": "T"} | dict.fromkeys(_DNA_AMBIGUITY_CODES, "N"),
        rare_letters="N" + _DNA_AMBIGUITY_CODES,
    ),
}
KINDS = tuple(_ALPHABETS)

_NUCLEOTIDES = "ACGTUN"
_MIN_DISTINCT_NUCLEOTIDES = 3
_MIN_NUCLEOTIDE_SHARE = 0.9  # of the letters, in DNA
_MIN_CAPITAL_SHARE = 0.98  # of the bytes, in sequences


def build_backend(kind: str) -> tokenizers.Tokenizer:
    """The pipeline of the built-in "protein" or "dna" tokenizer."""
    alphabet = _ALPHABETS[kind]
    tokens = ["<cls>", "<pad>", "<eos>", "<unk>", *alphabet.tokens, "<mask>"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    # BPE without merges makes each character a token.
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))

    drop_spaces_and_stops = normalizers.Replace(Regex(r"[\s*]"), "")
    capitalize = [normalizers.Replace(letter, letter.upper()) for letter in string.ascii_lowercase]
    substitute = [normalizers.Replace(letter, token) for letter, token in alphabet.substitutions.items()]
    backend.normalizer = normalizers.Sequence([drop_spaces_and_stops, *capitalize, *substitute])
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([token for token in tokens if len(token) > 1])
    return backend


def is_built_in(definition: Mapping[str, Any]) -> bool:
    """Whether this tokenizer.json came from `build_backend`, and so encodes each character by itself."""
    for kind in KINDS:
        built_in = json.loads(build_backend(kind).to_str())
        if all(definition[part] == built_in[part] for part in ("normalizer", "pre_tokenizer", "model")):
            return True
    return False


def are_sequences(counts: Mapping[str, int]) -> bool:
    """Whether a corpus is biological sequences: capital letters, and next to nothing else."""
    capitals = _count(counts, string.ascii_uppercase)
    return counts["bytes"] > 0 and capitals >= _MIN_CAPITAL_SHARE * counts["bytes"]


def look_like_dna(counts: Mapping[str, int]) -> bool:
    """Whether nearly all the letters of a corpus are nucleotides, of several kinds."""
    nucleotide_counts = [_count_either_case(counts, letter) for letter in _NUCLEOTIDES]
    distinct = sum(count > 0 for count in nucleotide_counts)
    letters = _count(counts, string.ascii_letters)
    return distinct >= _MIN_DISTINCT_NUCLEOTIDES and sum(nucleotide_counts) >= _MIN_NUCLEOTIDE_SHARE * letters


def policy(kind: str, counts: Mapping[str, int]) -> Iterator[str]:
    """Phrases for the user on how many characters of a corpus the built-in tokenizer changes, drops or finds rare."""
    lower_case = _count(counts, string.ascii_lowercase)
    yield f"{lower_case:,} lower-case letters read as capitals"

    spaces = _count(counts, string.whitespace)
    stops = _count(counts, "*")
    yield f"{spaces:,} spaces and {stops:,} stops dropped"

    rare_letters = _ALPHABETS[kind].rare_letters
    yield f"{_count_either_case(counts, rare_letters):,} rare letters ({rare_letters})"


def _count(counts: Mapping[str, int], characters: str) -> int:
    return sum(counts.get(character, 0) for character in characters)


def _count_either_case(counts: Mapping[str, int], capitals: str) -> int:
    return _count(counts, capitals) + _count(counts, capitals.lower())
