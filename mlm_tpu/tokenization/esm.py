"""A pipeline that gives the ids of Transformers' `EsmTokenizer`, which is written in Python and has none to copy."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers

# Any other token stands for text, even one such as <phosphoserine>.
_RESERVED_TOKEN = re.compile(r"<(cls|pad|eos|bos|sep|unk|mask|null_\d+)>")


def build_backend(
    vocabulary: dict[str, int], unk_token: str = "<unk>", special: Collection[str] = ()
) -> tokenizers.Tokenizer:
    """At each place the longest token matches, be it a letter or a k-mer. A run of other characters is one <unk>."""
    special_tokens = [token for token in vocabulary if token in special or _RESERVED_TOKEN.fullmatch(token)]
    text_tokens = [token for token in vocabulary if token and token not in special_tokens]
    isolate_tokens = pre_tokenizers.Split(Regex(_longest_match(text_tokens)), "isolated")

    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token=unk_token))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), isolate_tokens])
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(special_tokens)
    return backend


def _longest_match(tokens: Iterable[str]) -> str:
    """A regular expression for the longest of these tokens. It is a trie: a list of 4,096 6-mers would be slow."""
    tails: dict[str, list[str]] = defaultdict(list)
    for token in tokens:
        tails[token[0]].append(token[1:])

    branches = []
    last_letters = ""
    for letter, its_tails in tails.items():
        longer = [tail for tail in its_tails if tail]
        if longer:
            optional = "?" if "" in its_tails else ""
            branches.append(f"{re.escape(letter)}(?:{_longest_match(longer)}){optional}")
        else:
            last_letters += re.escape(letter)
    if last_letters:
        branches.append(f"[{last_letters}]")
    return "|".join(branches)
