"""What `mlm_tpu.load_model` returns."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal, overload

import numpy as np

from mlm_tpu import console
from mlm_tpu.errors import UserError
from mlm_tpu.inference.choices import Overlong, Pooling, require_matching_score_options
from mlm_tpu.inference.embedding import Embedder
from mlm_tpu.inference.fill_mask import Candidates, encode_with_masks, fill_masks, fill_spans, mask_ids
from mlm_tpu.inference.overlong import RecordTokenizer, TokenizedRecords, max_own_tokens
from mlm_tpu.inference.prediction import Prediction, Predictor
from mlm_tpu.inference.python_inputs import as_texts, as_texts_or_words
from mlm_tpu.inference.runner import Runner
from mlm_tpu.inference.scoring import PseudoLikelihood
from mlm_tpu.inference.variants import VariantScorer, mutated_positions, parse_variants
from mlm_tpu.models.network import Weights
from mlm_tpu.readers.rows import Cell
from mlm_tpu.tokenization.masks import with_typed_masks
from mlm_tpu.tokenization.tokenizer import Tokenizer


class LoadedModel:
    """Only `fill`, `embed`, `score` and `predict` are public. It is cheap to make: the runner has the programs."""

    def __init__(self, runner: Runner, weights: Weights, tokenizer: Tokenizer) -> None:
        self._spec = runner.spec
        self._runner = runner
        self._weights = weights
        self._tokenizer = tokenizer

    def fill(self, text: str, top_k: int = 5) -> list[Candidates]:
        """For each mask, such as [MASK], the likeliest candidates: dicts of `text` and `probability`."""
        masks = mask_ids(self._spec, self._tokenizer)
        if top_k < 1:
            raise UserError(f"top_k is {top_k}.\nAsk for one candidate at least.")
        ids = encode_with_masks(text, self._mask_tokenizer, masks)
        length = len(ids) - sum(map(len, self._tokenizer.template_ids))
        max_tokens = max_own_tokens(self._spec, self._tokenizer)
        if length > max_tokens:
            raise UserError(f"The text has {length:,} tokens, and the model takes {max_tokens:,}.\nShorten it.")
        fill = fill_spans if self._spec.traits.has_decoder else fill_masks
        return fill(self._runner, self._weights, self._tokenizer, ids, top_k)

    @overload
    def embed(
        self,
        records: Iterable[str],
        *,
        overlong: Overlong = ...,
        pooling: Literal["mean", "cls"] = ...,
        layer: int = ...,
    ) -> np.ndarray: ...

    @overload
    def embed(
        self, records: Iterable[str], *, overlong: Overlong = ..., pooling: Literal["none"], layer: int = ...
    ) -> list[np.ndarray]: ...

    def embed(
        self, records: Iterable[str], *, overlong: Overlong = "error", pooling: Pooling = "mean", layer: int = -1
    ) -> np.ndarray | list[np.ndarray]:
        """[records, width]: the mean over each record's own tokens, or the state of [CLS]. NaN for an empty record.

        With `pooling="none"`, a list of [tokens, width]. `layer` indexes Transformers' `hidden_states`.
        """
        embedder = Embedder(self._runner, self._weights, self._tokenizer, pooling, layer)
        tokenized = self._tokenize(records, overlong)
        with console.progress_bar("Embedding", int(tokenized.token_counts.sum())) as bar:
            return embedder.per_token(tokenized, bar) if pooling == "none" else embedder.per_record(tokenized, bar)

    def score(
        self, records: Iterable[str], *, overlong: Overlong = "error", wild_type: str | None = None, offset: int = 0
    ) -> np.ndarray:
        """[records]: the pseudo-log-likelihood, with one token masked at a time. NaN for an empty record.

        With a `wild_type` sequence, the records are variants such as H24C:A40G, and get their masked marginals.
        `offset` is subtracted from their positions.
        """
        require_matching_score_options(wild_type is not None, overlong, offset)
        if wild_type is not None:
            return self._score_variants(as_texts(records), wild_type.strip(), offset)
        scorer = PseudoLikelihood(self._runner, self._weights, self._tokenizer)
        tokenized = self._tokenize(records, overlong)
        with console.progress_bar("Scoring", int(tokenized.token_counts.sum())) as bar:
            return scorer(tokenized, bar)

    def predict(
        self,
        texts: Iterable[Cell],
        pairs: Iterable[Cell] | None = None,
        *,
        max_length: int | None = None,
        num_beams: int | None = None,
        max_new_tokens: int | None = None,
    ) -> list[Prediction]:
        """For each text, a dict with its `prediction`, and `probabilities` for classes or `words` for tags.

        For tagging, a text may be a list of words. An empty text gets None in each field.
        """
        first_texts = as_texts_or_words(texts)
        second_texts = None if pairs is None else as_texts_or_words(pairs)
        if second_texts is not None and len(second_texts) != len(first_texts):
            raise UserError(
                f"There are {len(first_texts):,} text(s), but {len(second_texts):,} in pairs.\nGive one for each text."
            )
        predictor = Predictor(
            self._runner,
            self._weights,
            self._tokenizer,
            has_pairs=pairs is not None,
            max_length=max_length,
            num_beams=num_beams,
            max_new_tokens=max_new_tokens,
        )
        with console.progress_bar("Predicting", len(first_texts)) as bar:
            predictions = predictor(first_texts, second_texts, bar)
        predictor.report_truncation()
        return predictions

    @cached_property
    def _mask_tokenizer(self) -> Tokenizer:
        return with_typed_masks(self._tokenizer)

    def _tokenize(self, records: Iterable[str], overlong: Overlong) -> TokenizedRecords:
        return RecordTokenizer(self._spec, self._tokenizer, overlong)(as_texts(records))

    def _score_variants(self, texts: list[str], wild_type: str, offset: int) -> np.ndarray:
        scorer = VariantScorer(self._runner, self._weights, self._tokenizer, wild_type)
        filled = [index for index, text in enumerate(texts) if text.strip()]
        variants = parse_variants(
            [texts[index] for index in filled], wild_type, lambda number: f"Variant {filled[number] + 1:,}", offset
        )
        scores = np.full(len(texts), np.nan)
        with console.progress_bar("Scoring", len(mutated_positions(variants))) as bar:
            scores[filled] = scorer(variants, bar)
        return scores
