"""What `mlm_tpu.load_model` returns."""

from collections.abc import Iterable

import numpy as np

from mlm_tpu import console
from mlm_tpu.errors import UserError
from mlm_tpu.inference import filling
from mlm_tpu.inference.overlong import Overlong, fitting_pieces
from mlm_tpu.inference.runner import Row, Runner
from mlm_tpu.models.network import Network, Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer

_LONGEST_FOR_T5 = 4096  # It has no limit of its own, but its attention grows by the square.


class Model:
    """Only `fill`, `embed` and `score` are public."""

    def __init__(self, spec: ModelSpec, weights: Weights, tokenizer: Tokenizer) -> None:
        blanks = (
            tokenizer.sentinels if spec.arch == "t5" else [tokenizer.special_token_id("mask_token")] * spec.max_length
        )
        if tokenizer.size > spec.vocab_size:
            raise UserError("The model has fewer embedding rows than its tokenizer has tokens.\nSave it with its own.")
        self._blanks = [blank for blank in blanks if blank is not None]
        self._spec, self._tokenizer, self._runner = spec, tokenizer, Runner(Network(spec), weights)
        self._before, self._after = tokenizer.template_ids
        self._longest = (spec.max_length or _LONGEST_FOR_T5) - len(self._before) - len(self._after)

    def fill(self, text: str, top_k: int = 5) -> list[filling.Candidates]:
        """For each blank, such as [MASK], the likeliest candidates: dicts of `text` and `probability`."""
        self._require_blanks()
        if top_k < 1:
            raise UserError(f"top_k is {top_k}.\nAsk for one candidate at least.")
        ids = filling.with_blanks(text, self._tokenizer, self._blanks)
        if (length := len(ids) - len(self._before) - len(self._after)) > self._longest:
            raise UserError(f"The text has {length:,} tokens, and the model takes {self._longest:,}.\nShorten it.")
        fill = filling.fill_spans if self._spec.arch == "t5" else filling.fill_masks
        return fill(self._runner, self._tokenizer, ids, top_k)

    def embed(self, records: Iterable[str], *, overlong: Overlong = "error") -> np.ndarray:
        """[records, width]: the last layer's mean over each record's own tokens. NaN for a record without any."""
        pieces, counts = self._pieces(records, overlong)
        start, vectors = len(self._before), np.zeros((len(counts), self._spec.width), np.float32)
        rows = (Row(self._before + ids + self._after, start, start + len(ids)) for _, ids in pieces)
        with console.progress_bar("Embedding", len(pieces)) as bar:
            for (record, ids), mean in zip(pieces, self._runner.mean_states(rows), strict=True):
                vectors[record] += mean * (len(ids) / counts[record])
                bar.done += 1
        vectors[counts == 0] = np.nan
        return vectors

    def score(self, records: Iterable[str], *, overlong: Overlong = "error") -> np.ndarray:
        """[records]: the sum of each token's log-probability with that token alone masked. NaN without a token."""
        if self._spec.arch == "t5":
            raise UserError(
                "A pseudo-log-likelihood needs a masked LM, and this is a T5.\nUse `evaluate` for its loss."
            )
        self._require_blanks()
        pieces, counts = self._pieces(records, overlong)
        rows = (
            Row(
                self._before + ids[:place] + self._blanks[:1] + ids[place + 1 :] + self._after,
                len(self._before) + place,
            )
            for _, ids in pieces
            for place in range(len(ids))
        )
        truths, scores = ((record, token) for record, ids in pieces for token in ids), np.where(counts, 0.0, np.nan)
        with console.progress_bar("Scoring", int(counts.sum())) as bar:
            for (record, token), predicted in zip(truths, self._runner.log_probabilities(rows), strict=True):
                scores[record] += predicted[token]
                bar.done += 1
        return scores

    def _pieces(self, records: Iterable[str], overlong: Overlong) -> tuple[list[tuple[int, list[int]]], np.ndarray]:
        """The records as pieces that fit a row, and the tokens in use of each record."""
        encoded = self._tokenizer.encode([records] if isinstance(records, str) else list(records))
        pieces, counts = fitting_pieces(encoded, self._longest, overlong), np.zeros(len(encoded), np.int64)
        for record, ids in pieces:
            counts[record] += len(ids)
        return pieces, counts

    def _require_blanks(self) -> None:
        if not self._blanks:
            raise UserError(
                "The model's tokenizer has no mask token or sentinel.\nSave it with the one it was trained on."
            )
