"""Choosing whole words as targets. In text without spaces, where a "word" is a sentence, tokens make up the rest."""

import re

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.store.arrays import Ints
from mlm_tpu.tasks.hashing import Keys, choose, priorities
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import Examples
from mlm_tpu.tokenization.tokenizer import Tokenizer

# A longer run without a space is no word, in any script. With a tiny vocabulary, real words take some 25 tokens.
_MAX_WORD_TOKENS = 32
# An example without any space may be the last word of a split record. Past either bound, it is a sequence.
_MAX_LONE_WORD_TOKENS = 16
_MAX_ACRONYM_LETTERS = 5
_UNSPACED_SCRIPT = re.compile(
    "["
    "\u0e00-\u109f"  # Thai, Lao, Tibetan, Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3040-\u30ff"  # kana
    "\u3400-\u9fff\U00020000-\U0003ffff"  # Chinese characters
    "]"
)
_CAPITALS = re.compile(" ?(##)?[A-Z]*")


class WholeWords:
    def __init__(self, tokenizer: Tokenizer, separator: int | None) -> None:
        self._separator = separator
        self._starts_word = tokenizer.word_starts()
        texts = tokenizer.backend.decode_batch([[token_id] for token_id in range(tokenizer.size)])
        self._in_unspaced_script = np.array([_UNSPACED_SCRIPT.search(text) is not None for text in texts])
        self._is_all_capitals = np.array([_CAPITALS.fullmatch(text) is not None for text in texts])
        self._letters = np.array([len(text.strip(" #")) for text in texts])

    def choose(self, examples: Examples, is_text: NDArray[np.bool_], budgets: Ints, keys: Keys) -> Ints:
        """The sorted indices in `examples.text` of the targets, of which an example has at most its budget."""
        layout = examples.layout
        # A separator ends a word, even where the next record begins without a space.
        follows_separator = np.roll(examples.text == self._separator, 1)
        starts_word = self._starts_word[examples.text] | (layout.offsets == 0) | follows_separator
        words = _tokens_by_word(starts_word)

        # Only an example that is mostly such runs is treated so. A URL among words stays one word.
        in_run = self._in_unspaced_run(examples, words) & is_text
        lacks_spaces = 2 * layout.sums(in_run) > layout.sums(is_text)
        in_run &= layout.repeat(lacks_spaces)

        # A run that could never be chosen whole is taken token by token.
        is_over_budget = words.repeat(words.sums(is_text)) > layout.repeat(budgets)
        starts_word |= in_run & is_over_budget
        words = _tokens_by_word(starts_word)
        is_word_chosen = _choose_whole_words(Ragged(layout.sums(starts_word)), words.sums(is_text), budgets, keys)
        is_target = words.repeat(is_word_chosen) & is_text

        # Runs that fit are long too, and may leave much of the budget.
        if lacks_spaces.any():
            remaining = budgets - layout.sums(is_target)
            is_target[choose(layout, remaining, keys, allowed=in_run & ~is_target)] = True
        return np.flatnonzero(is_target)

    def _in_unspaced_run(self, examples: Examples, words: Ragged) -> NDArray[np.bool_]:
        """[tokens]: whether a token's "word" is overlong, in a script without spaces, or a whole sequence."""
        is_overlong = words.lengths > _MAX_WORD_TOKENS
        is_unspaced = words.sums(self._in_unspaced_script[examples.text]) > 0

        is_alone = words.lengths == examples.layout.lengths[examples.layout.owners[words.starts]]
        is_all_capitals = words.sums(self._is_all_capitals[examples.text]) == words.lengths
        is_peptide = is_all_capitals & (words.sums(self._letters[examples.text]) > _MAX_ACRONYM_LETTERS)
        is_sequence = is_alone & (is_peptide | (words.lengths > _MAX_LONE_WORD_TOKENS))
        return words.repeat((words.lengths > 1) & (is_overlong | is_unspaced | is_sequence))


def _tokens_by_word(starts_word: NDArray[np.bool_]) -> Ragged:
    return Ragged(np.diff(np.flatnonzero(starts_word), append=len(starts_word)))


def _choose_whole_words(words: Ragged, word_sizes: Ints, budgets: Ints, keys: Keys) -> NDArray[np.bool_]:
    """[words]: as BERT does, go through an example's words in random order, and take each that still fits its budget.

    Each round takes, for all examples at once, the words up to the first that does not fit.
    """
    is_chosen = np.zeros(words.size, bool)
    candidates = np.argsort(priorities(words, keys))
    while True:
        remaining = budgets - words.sums(word_sizes * is_chosen)
        candidates = candidates[word_sizes[candidates] <= remaining[words.owners[candidates]]]
        if not len(candidates):
            return is_chosen
        owners = words.owners[candidates]
        running_size = np.cumsum(word_sizes[candidates])
        first_of_owner = np.searchsorted(owners, owners)
        size_before_owner = (running_size - word_sizes[candidates])[first_of_owner]
        fits = running_size - size_before_owner <= remaining[owners]
        is_chosen[candidates[fits]] = True
        candidates = candidates[~fits]
