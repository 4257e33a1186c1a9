"""Pseudo-log-likelihood (Salazar et al. 2020): the sum of each token's log-probability with that token alone masked."""

from collections.abc import Iterator

import numpy as np

from mlm_tpu.console import ProgressBar
from mlm_tpu.inference.masked_lm import require_masked_lm
from mlm_tpu.inference.overlong import RecordPiece, TokenizedRecords
from mlm_tpu.inference.queries import Query
from mlm_tpu.inference.runner import Runner
from mlm_tpu.models.network import Weights
from mlm_tpu.tokenization.tokenizer import Tokenizer


class PseudoLikelihood:
    def __init__(self, runner: Runner, weights: Weights, tokenizer: Tokenizer) -> None:
        remedy = "Use the pretrained model if it is an encoder. For a T5, `evaluate` gives the loss."
        self._runner = runner
        self._weights = weights
        self._mask_id = require_masked_lm(runner.spec, tokenizer, "A pseudo-log-likelihood", remedy)

    def __call__(self, records: TokenizedRecords, bar: ProgressBar) -> np.ndarray:
        """[records], with NaN for one without tokens. The bar counts tokens."""
        pieces, token_counts = records
        token_records = (piece.record for piece in pieces for _ in piece.own_tokens)
        log_probabilities = self._runner.label_log_probabilities(self._weights, self._mask_each_token(pieces))
        scores = np.where(token_counts, 0.0, np.nan)
        for record, log_probability in zip(token_records, log_probabilities, strict=True):
            scores[record] += log_probability
            bar.done += 1
        return scores

    def _mask_each_token(self, pieces: list[RecordPiece]) -> Iterator[Query]:
        for piece in pieces:
            for position in piece.own_tokens:
                masked = piece.ids.copy()
                masked[position] = self._mask_id
                yield Query(masked, masked_position=position, label=piece.ids[position])
