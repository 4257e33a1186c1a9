"""T5's objective: spans leave the input for a sentinel each, and the decoder writes them out."""

import numpy as np

from mlm_tpu.config.schema import ObjectiveConfig
from mlm_tpu.errors import UserError
from mlm_tpu.store.token_store import Ints
from mlm_tpu.tasks.hashing import Keys, Use, choose, hashed
from mlm_tpu.tasks.ragged import Ragged
from mlm_tpu.tasks.task import Corrupted, Tokens, exact, scaled
from mlm_tpu.tokenization.tokenizer import Tokenizer


def noise_and_spans(lengths: Ints, settings: ObjectiveConfig) -> tuple[Ints, Ints]:
    """How many tokens of each record are noise, and in how many spans."""
    noise = np.maximum(np.minimum(scaled(lengths, exact(settings.rate)), lengths - 1), 1)
    spans = np.maximum(scaled(noise, 1 / exact(settings.mean_noise_span_length)), 1)
    return noise, np.minimum(spans, lengths - noise + 1)  # A kept token stands between any two spans.


def sentinels_needed(max_length: int, settings: ObjectiveConfig) -> int:
    """The most spans in a record whose input fits `max_length`."""
    lengths = np.arange(1, int(max_length / (1 - settings.rate)) + 2)
    noise, spans = noise_and_spans(lengths, settings)
    return int(spans[lengths - noise + spans + 1 <= max_length].max())


class SpanCorruption:
    separator = None

    def __init__(self, tokenizer: Tokenizer, settings: ObjectiveConfig, max_length: int) -> None:
        needed, found = sentinels_needed(max_length, settings), len(tokenizer.sentinels)
        if found < needed:
            raise UserError(
                f"Span corruption at batch.max_length {max_length} needs {needed} sentinels (<extra_id_0> and on), "
                f"but the tokenizer has {found}.\n"
                f"Set tokenizer.extra_ids={needed} to add the rest" + (", or lower batch.max_length." if found else ".")
            )
        eos_id, pad_id = tokenizer.special_token_id("eos_token"), tokenizer.special_token_id("pad_token")
        if eos_id is None or pad_id is None:
            raise UserError(
                f"The tokenizer has no {'eos' if eos_id is None else 'pad'} token, which T5 needs.\n"
                "Set tokenizer.add_missing=true to add it, or remove tokenizer.source to train one."
            )
        self.eos_id, self.pad_id = eos_id, pad_id
        self.sentinels = np.array(tokenizer.sentinels, np.int32)
        self.settings = settings

    def sizes(self, lengths: Ints) -> tuple[Ints, Ints]:
        noise, spans = noise_and_spans(lengths, self.settings)
        return lengths - noise + spans + 1, noise + spans + 1

    def corrupt(self, tokens: Tokens, records: Ragged, keys: Keys) -> Corrupted:
        noise_counts, span_counts = noise_and_spans(records.lengths, self.settings)
        noise, spans = Ragged(noise_counts), Ragged(span_counts)

        # Span lengths: a record's first noise token opens a span, and so do some others, at random.
        opens = noise.offsets == 0
        opens[choose(noise, span_counts - 1, hashed(Use.SPAN_LENGTHS, keys), allowed=~opens)] = True
        firsts = np.flatnonzero(opens)
        span_lengths = Ragged(np.diff(firsts, append=noise.size))

        # Span places: distinct gaps among the kept tokens, those before the first and after the last included.
        gaps = Ragged(records.lengths - noise_counts + 1)
        kept_before = choose(gaps, span_counts, hashed(Use.SPAN_PLACES, keys)) - spans.spread(gaps.starts)
        span_starts = spans.spread(records.starts) + kept_before + noise.offsets[firsts]
        is_noise = np.zeros(records.size, bool)
        is_noise[span_lengths.ranges(span_starts)] = True

        inputs, targets = map(Ragged, self.sizes(records.lengths))
        input_ids = self._weave(inputs, tokens[~is_noise], spans, kept_before)
        labels = self._weave(targets, tokens[is_noise], spans, noise.offsets[firsts])
        decoder_input_ids = np.roll(labels, 1)
        decoder_input_ids[targets.starts] = self.pad_id
        return Corrupted(inputs, input_ids, targets, labels, decoder_input_ids=decoder_input_ids)

    def _weave(self, result: Ragged, text: Tokens, spans: Ragged, text_before: Ints) -> Tokens:
        """`text`, with each span's sentinel after so many of its record's tokens, and EOS at each record's end."""
        woven = np.full(result.size, -1, np.int32)
        woven[spans.ranges(result.starts) + text_before] = self.sentinels[spans.offsets]
        woven[result.ends - 1] = self.eos_id
        woven[woven < 0] = text
        return woven
