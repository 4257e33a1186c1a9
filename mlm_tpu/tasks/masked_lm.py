"""BERT's objective, with new masks each epoch."""

import numpy as np

from mlm_tpu.config.schema import ObjectiveConfig
from mlm_tpu.errors import UserError
from mlm_tpu.store.token_store import Ints
from mlm_tpu.tasks.hashing import Keys, Use, below, choose, hashed, priorities
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import Corrupted, Tokens, exact, scaled
from mlm_tpu.tokenization.tokenizer import Tokenizer


class MaskedLM:
    def __init__(self, tokenizer: Tokenizer, settings: ObjectiveConfig) -> None:
        mask_id, pad_id = tokenizer.special_token_id("mask_token"), tokenizer.special_token_id("pad_token")
        if mask_id is None or pad_id is None:
            raise UserError(
                f"The tokenizer has no {'mask' if mask_id is None else 'pad'} token, which a masked LM needs.\n"
                "Set tokenizer.add_missing=true to add it, or remove tokenizer.source to train one."
            )
        self.mask_id, self.pad_id = mask_id, pad_id
        self.before, self.after = tokenizer.template_ids
        self.separator = self.after[-1] if self.after else None
        self.rate = exact(settings.rate)
        self.mask_share, self.random_share = settings.mask_replace_prob, settings.random_replace_prob
        self.is_ordinary = tokenizer.is_text_token
        self.ordinary_ids = np.flatnonzero(tokenizer.is_text_token)
        self.word_starts = tokenizer.word_starts() if settings.whole_word else None

    def sizes(self, lengths: Ints) -> tuple[Ints, Ints]:
        return lengths + len(self.before) + len(self.after), np.maximum(scaled(lengths, self.rate), 1)

    def corrupt(self, tokens: Tokens, records: Ragged, keys: Keys) -> Corrupted:
        input_lengths, budgets = self.sizes(records.lengths)
        chosen = self._choose(tokens, records, budgets, hashed(Use.TARGETS, keys))
        owners = np.searchsorted(records.ends, chosen, side="right")
        positions = chosen - records.starts[owners] + len(self.before)

        draws = hashed(Use.REPLACEMENT, keys[owners], positions)
        fate = (draws >> np.uint64(40)) / 2.0**24
        random_ids = self.ordinary_ids[below(draws, len(self.ordinary_ids))]
        labels = tokens[chosen]
        shown = np.where(fate < self.mask_share + self.random_share, random_ids, labels)

        inputs = Ragged(input_lengths)
        input_ids = np.empty(inputs.size, np.int32)
        input_ids[records.ranges(inputs.starts + len(self.before))] = tokens
        input_ids[inputs.starts[:, None] + np.arange(len(self.before))] = self.before
        input_ids[inputs.ends[:, None] + np.arange(-len(self.after), 0)] = self.after
        input_ids[inputs.starts[owners] + positions] = np.where(fate < self.mask_share, self.mask_id, shown)
        targets = Ragged(np.bincount(owners, minlength=len(keys)))
        return Corrupted(inputs, input_ids, targets, labels, target_positions=positions)

    def _choose(self, tokens: Tokens, records: Ragged, budgets: Ints, keys: Keys) -> Ints:
        ordinary = self.is_ordinary[tokens]
        if self.word_starts is None:
            return choose(records, budgets, keys, allowed=ordinary)
        # A separator ends a word, even where the next record begins without a space.
        follows_separator = np.roll(tokens == self.separator, 1)
        begins = self.word_starts[tokens] | (records.offsets == 0) | follows_separator
        words = Ragged(np.diff(np.flatnonzero(begins), append=len(tokens)))
        taken = _take_words(Ragged(records.sums(begins)), words.sums(ordinary), budgets, keys)
        return np.flatnonzero(words.spread(taken) & ordinary)


def _take_words(records: Ragged, costs: Ints, budgets: Ints, keys: Keys) -> np.ndarray:
    """[words]: as BERT does, go through a record's words at random and take each that still fits its budget."""
    taken = np.zeros(records.size, bool)
    waiting, left = np.argsort(priorities(records, keys)), budgets
    while len(waiting := waiting[costs[waiting] <= left[records.owners[waiting]]]):
        owners = records.owners[waiting]
        spent = np.cumsum(costs[waiting])
        spent -= (spent - costs[waiting])[np.searchsorted(owners, owners)]
        fits = spent <= left[owners]
        taken[waiting[fits]] = True
        waiting, left = waiting[~fits], budgets - records.sums(costs * taken)
    return taken
