"""Encoding sentences word by word, so that each word's first token is known. A residue counts as a word."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from mlm_tpu.readers.rows import Cell
from mlm_tpu.store.arrays import Ints
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.special_tokens import require_special_token
from mlm_tpu.tasks.texts import EncodedTexts, TokenizedTexts, apply_template, room_for_text, tokenize
from mlm_tpu.tokenization.templates import read_template
from mlm_tpu.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class EncodedWords:
    """One input for each sentence, or several for a long one. The words keep their order throughout."""

    texts: EncodedTexts  # Its `truncated` counts single words that are longer than a row.
    words: Ragged  # which words are in which input
    first_tokens: Ints  # [words]: each word's position in its input
    split: int  # how many sentences have several inputs


def as_words(cell: Cell, tokenizer: Tokenizer) -> list[str]:
    """A list as it is, a sequence as its residues, and other text cut at white space."""
    if isinstance(cell, list):
        return cell
    return list("".join(cell.split())) if tokenizer.residues else cell.split()


def encode_words(tokenizer: Tokenizer, sentences: Sequence[Sequence[str]], max_length: int) -> EncodedWords:
    """A sentence that is too long is split between words. One without words has no input."""
    template = read_template(tokenizer.backend, pair=False)
    room = room_for_text(template, max_length)
    whole_words = _tokenize_words(tokenizer, list(chain.from_iterable(sentences)))
    tokens = whole_words.truncated(np.minimum(whole_words.layout.lengths, room))

    by_sentence = Ragged(np.array([len(sentence) for sentence in sentences], np.int64))
    words = _split_between_words(by_sentence, tokens.layout, room)
    by_input = Ragged(words.sums(tokens.layout.lengths))
    prefix, _ = tokenizer.template_ids
    truncated = int(np.count_nonzero(whole_words.layout.lengths > room))
    return EncodedWords(
        texts=apply_template(template, [TokenizedTexts(tokens.ids, by_input)], truncated),
        words=words,
        first_tokens=tokens.layout.starts - words.repeat(by_input.starts) + len(prefix),
        split=int(np.count_nonzero(by_sentence.sums(tokens.layout.lengths) > room)),
    )


def _tokenize_words(tokenizer: Tokenizer, words: list[str]) -> TokenizedTexts:
    """Every word gets a token, so that it has a tag: one that the tokenizer drops gets the unknown token."""
    if tokenizer.is_byte_level:  # Its words begin with their space, as with `add_prefix_space=True`.
        words = [f" {word}" for word in words]
    tokens = tokenize(tokenizer, words)
    is_dropped = tokens.layout.lengths == 0
    if not is_dropped.any():
        return tokens
    unknown_id = require_special_token(tokenizer, "unk_token", needed_by="tagging a word that it drops")
    ids = np.insert(tokens.ids, tokens.layout.starts[is_dropped], unknown_id)
    return TokenizedTexts(ids, Ragged(tokens.layout.lengths + is_dropped))


def _split_between_words(sentences: Ragged, tokens: Ragged, room: int) -> Ragged:
    """Which words are in which input. Each takes as many of its sentence's as fit."""
    counts = []
    for start, sentence_end in zip(sentences.starts.tolist(), sentences.ends.tolist(), strict=True):
        while start < sentence_end:
            end = min(int(np.searchsorted(tokens.ends, tokens.starts[start] + room, side="right")), sentence_end)
            counts.append(end - start)
            start = end
    return Ragged(np.array(counts, np.int64))
