"""Hidden states as embeddings: pooled over a record, or one for each token."""

import numpy as np

from mlm_tpu.console import ProgressBar
from mlm_tpu.errors import UserError
from mlm_tpu.inference.choices import Pooling, require_choice
from mlm_tpu.inference.overlong import TokenizedRecords
from mlm_tpu.inference.queries import Query
from mlm_tpu.inference.runner import Runner
from mlm_tpu.models.network import Weights
from mlm_tpu.tokenization.tokenizer import Tokenizer


class Embedder:
    """`layer` indexes Transformers' `hidden_states`, of which 0 is the embeddings. A bar counts tokens."""

    def __init__(self, runner: Runner, weights: Weights, tokenizer: Tokenizer, pooling: Pooling, layer: int) -> None:
        require_choice("pooling", pooling, Pooling)
        prefix, _ = tokenizer.template_ids
        if pooling == "cls" and not prefix:
            raise UserError(
                "This model's tokenizer puts no token such as [CLS] before a text.\nSet pooling (--pooling) to mean."
            )
        layers = runner.spec.layers
        if not -layers - 1 <= layer <= layers:
            raise UserError(
                f"There is no layer {layer}: the model has {layers}.\n"
                f"Set layer (--layer) from 0, the embeddings, to {layers}, or from -1, the last, to {-layers - 1}."
            )
        self._runner = runner
        self._weights = weights
        self._pooling = pooling
        self._layer = layer % (layers + 1)

    def per_record(self, records: TokenizedRecords, bar: ProgressBar) -> np.ndarray:
        """[records, width]. A record's pieces are weighted by their tokens, and one without any gets NaN."""
        pieces, token_counts = records
        queries = (
            Query(piece.ids, pooled=range(1) if self._pooling == "cls" else piece.own_tokens) for piece in pieces
        )
        means = self._runner.mean_states(self._weights, queries, self._layer)
        embeddings = np.zeros((len(token_counts), self._runner.spec.width), np.float32)
        for piece, mean in zip(pieces, means, strict=True):
            embeddings[piece.record] += mean * (len(piece.own_tokens) / token_counts[piece.record])
            bar.done += len(piece.own_tokens)
        embeddings[token_counts == 0] = np.nan
        return embeddings

    def per_token(self, records: TokenizedRecords, bar: ProgressBar) -> list[np.ndarray]:
        """[tokens, width] for each record, without special tokens."""
        pieces, token_counts = records
        states = self._runner.token_states(self._weights, (Query(piece.ids) for piece in pieces), self._layer)
        embeddings = [np.empty((count, self._runner.spec.width), np.float32) for count in token_counts]
        for piece, row in zip(pieces, states, strict=True):
            own = piece.own_tokens
            embeddings[piece.record][piece.start : piece.start + len(own)] = row[own.start : own.stop]
            bar.done += len(own)
        return embeddings
