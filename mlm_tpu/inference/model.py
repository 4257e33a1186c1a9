"""What `mlm_tpu.load_model` returns."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from mlm_tpu import console
from mlm_tpu.errors import UserError
from mlm_tpu.inference.fill_mask import Candidates, encode_with_masks, fill_masks, fill_spans
from mlm_tpu.inference.overlong import Chunk, Overlong, cut_into_chunks
from mlm_tpu.inference.queries import Query
from mlm_tpu.inference.runner import Runner
from mlm_tpu.models.network import Weights
from mlm_tpu.tokenization.masks import with_typed_masks
from mlm_tpu.tokenization.tokenizer import Tokenizer

_DEFAULT_MAX_LENGTH = 4096  # Relative positions set no limit, but attention's memory grows by the square.


class LoadedModel:
    """Only `fill`, `embed` and `score` are public."""

    def __init__(self, runner: Runner, weights: Weights, tokenizer: Tokenizer) -> None:
        if tokenizer.size > runner.spec.vocab_size:
            raise UserError("The model has fewer embedding rows than its tokenizer has tokens.\nSave it with its own.")
        self._spec = runner.spec
        self._tokenizer = tokenizer
        self._runner = runner
        self._weights = weights
        self._prefix, self._suffix = tokenizer.template_ids
        self._max_tokens = (self._spec.max_length or _DEFAULT_MAX_LENGTH) - len(self._prefix) - len(self._suffix)

    def fill(self, text: str, top_k: int = 5) -> list[Candidates]:
        """For each mask, such as [MASK], the likeliest candidates: dicts of `text` and `probability`."""
        mask_ids = self._mask_ids()
        if top_k < 1:
            raise UserError(f"top_k is {top_k}.\nAsk for one candidate at least.")
        ids = encode_with_masks(text, self._mask_tokenizer, mask_ids)
        length = len(ids) - len(self._prefix) - len(self._suffix)
        if length > self._max_tokens:
            raise UserError(f"The text has {length:,} tokens, and the model takes {self._max_tokens:,}.\nShorten it.")
        fill = fill_spans if self._spec.traits.has_decoder else fill_masks
        return fill(self._runner, self._weights, self._tokenizer, ids, top_k)

    def embed(self, records: Iterable[str], *, overlong: Overlong = "error") -> np.ndarray:
        """[records, width]: the last layer's mean over each record's own tokens. NaN for a record without any."""
        chunks, token_counts = self._tokenize(records, overlong)
        start = len(self._prefix)
        queries = (Query(self._with_special_tokens(ids), pooled=range(start, start + len(ids))) for _, ids in chunks)
        embeddings = np.zeros((len(token_counts), self._spec.width), np.float32)
        with console.progress_bar("Embedding", len(chunks)) as bar:
            for (record, ids), mean in zip(chunks, self._runner.mean_states(self._weights, queries), strict=True):
                embeddings[record] += mean * (len(ids) / token_counts[record])
                bar.done += 1
        embeddings[token_counts == 0] = np.nan
        return embeddings

    def score(self, records: Iterable[str], *, overlong: Overlong = "error") -> np.ndarray:
        """[records]: the pseudo-log-likelihood, with one token masked at a time. NaN for a record without tokens."""
        if self._spec.traits.has_decoder:
            raise UserError(
                f"A pseudo-log-likelihood needs a masked LM, and this is a {self._spec.model_type} model.\n"
                "Use `evaluate` for its loss."
            )
        mask_id = self._mask_ids()[0]
        chunks, token_counts = self._tokenize(records, overlong)
        token_records = (record for record, ids in chunks for _ in ids)
        predictions = self._runner.label_log_probabilities(self._weights, self._mask_each_token(chunks, mask_id))
        scores = np.where(token_counts, 0.0, np.nan)
        with console.progress_bar("Scoring", int(token_counts.sum())) as bar:
            for record, log_probability in zip(token_records, predictions, strict=True):
                scores[record] += log_probability
                bar.done += 1
        return scores

    @cached_property
    def _mask_tokenizer(self) -> Tokenizer:
        return with_typed_masks(self._tokenizer)

    def _tokenize(self, records: Iterable[str], overlong: Overlong) -> tuple[list[Chunk], np.ndarray]:
        """The records as chunks that fit a row, and how many tokens of each record are in those."""
        encoded = self._tokenizer.encode([records] if isinstance(records, str) else list(records))
        chunks = cut_into_chunks(encoded, self._max_tokens, overlong)
        token_counts = np.zeros(len(encoded), np.int64)
        for record, ids in chunks:
            token_counts[record] += len(ids)
        return chunks, token_counts

    def _mask_each_token(self, chunks: list[Chunk], mask_id: int) -> Iterator[Query]:
        for _, ids in chunks:
            for index in range(len(ids)):
                masked = [*ids[:index], mask_id, *ids[index + 1 :]]
                yield Query(
                    self._with_special_tokens(masked), masked_position=len(self._prefix) + index, label=ids[index]
                )

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        return self._prefix + ids + self._suffix

    def _mask_ids(self) -> list[int]:
        """The tokens that stand for a text's first mask, its second and so on."""
        if self._spec.traits.has_decoder:
            mask_ids = self._tokenizer.sentinels
        else:
            mask_id = self._tokenizer.special_token_id("mask_token")
            mask_ids = [] if mask_id is None else [mask_id] * self._spec.max_length
        if not mask_ids:
            raise UserError(
                "The model's tokenizer has no mask token or sentinel.\nSave it with the one it was trained on."
            )
        return mask_ids
