"""`embed`, `score` and `predict` on a file of any size.

The file is read twice. The first time refuses what is wrong before any work, and gives the progress bar its total.
The second time, each chunk of rows is sorted by length, run, and written in order.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mlm_tpu import console
from mlm_tpu.commands import predict_input
from mlm_tpu.commands.load_model import load_on_local_devices
from mlm_tpu.commands.predict_output import Results, holds_arrays, open_output, require_new_file
from mlm_tpu.console import ProgressBar
from mlm_tpu.errors import UserError
from mlm_tpu.inference.choices import Overlong, Pooling
from mlm_tpu.inference.embedding import Embedder
from mlm_tpu.inference.overlong import RecordTokenizer
from mlm_tpu.inference.prediction import Prediction, Predictor
from mlm_tpu.inference.scoring import PseudoLikelihood
from mlm_tpu.inference.variants import (
    Variant,
    VariantScorer,
    mutated_positions,
    parse_variants,
    read_wild_type,
    require_known_residues,
)
from mlm_tpu.models.spec import HeadSpec
from mlm_tpu.readers.context import ReadContext
from mlm_tpu.readers.corpus import Corpus
from mlm_tpu.readers.rows import Row, as_text
from mlm_tpu.tokenization.tokenizer import Tokenizer

# A chunk's characters, for each token of a batch. Larger chunks have less padding.
_CHUNK_BATCHES = 128
_PER_TOKEN_CHUNK_BATCHES = 16  # Their results take a vector for each token.
_SCORING_CHUNK_BATCHES = 4  # Each token takes a row.


@dataclass(frozen=True)
class _Job:
    """From the rows of a file to an output."""

    corpus: Corpus
    read: predict_input.Reader
    chunk_characters: int
    output: Path | None
    names: dict[str, Sequence[str]] = field(default_factory=dict)  # of the columns of an array

    @contextmanager
    def first_reading(self) -> Iterator[Iterator[list[Row]]]:
        """The file's chunks, which the block must use up."""
        context = ReadContext(self.corpus.options)
        with console.progress_bar("Reading", sum(self.corpus.sizes), in_bytes=True) as bar:
            chunks = predict_input.in_chunks(self.read(self.corpus, context, bar), self.chunk_characters)
            first = next(chunks, None)
            if first is None:
                raise self.corpus.empty_error(context.counts["skipped"])
            yield chain([first], chunks)
        if context.counts["skipped"]:
            console.warn(f"{context.counts['skipped']:,} bad row(s) are skipped, and have no result.")
        if context.counts["dropped"]:
            console.warn(f"data.transform drops {context.counts['dropped']:,} row(s), which get null.")

    def run(self, results_of: Callable[[list[Row], ProgressBar], Results], title: str, total: int, what: str) -> None:
        rows = self.read(self.corpus, ReadContext(self.corpus.options), None)
        written = 0
        with open_output(self.output, self.names) as write, console.progress_bar(title, total) as bar:
            for chunk in predict_input.in_chunks(rows, self.chunk_characters):
                ids = [predict_input.row_id(row, self.corpus) for row in chunk]
                fields, arrays = results_of(chunk, bar)
                lines = ({"id": row_id, **line} for row_id, line in zip(ids, fields, strict=True))
                write(Results(lines, {"ids": np.array(ids), **arrays}))
                written += len(chunk)
        if self.output:
            console.say(f"The {what} of {written:,} row(s) are in {self.output}")


def embed(
    model: str, file: str, keys: Sequence[str], output: Path | None, overlong: Overlong, pooling: Pooling, layer: int
) -> None:
    require_new_file(output)
    if pooling == "none" and output and output.suffix == ".npy":
        raise UserError("A .npy file cannot say which vectors belong to which record.\nWrite to a .npz or .jsonl file.")
    corpus = predict_input.open_corpus(file, keys)
    predict_input.check_content(corpus)
    runner, weights, tokenizer = load_on_local_devices(model)
    embedder = Embedder(runner, weights, tokenizer, pooling, layer)
    tokenize = RecordTokenizer(runner.spec, tokenizer, overlong)

    def per_record(rows: list[Row], bar: ProgressBar) -> Results:
        embeddings = embedder.per_record(tokenize(_texts(rows)), bar)
        return Results(_lines("embedding", embeddings), {"embeddings": embeddings})

    def per_token(rows: list[Row], bar: ProgressBar) -> Results:
        embeddings = embedder.per_token(tokenize(_texts(rows)), bar)
        arrays = {
            "lengths": np.array([len(vectors) for vectors in embeddings]),
            "embeddings": np.concatenate(embeddings),
        }
        return Results(_lines("embedding", embeddings), arrays)

    batches = _PER_TOKEN_CHUNK_BATCHES if pooling == "none" else _CHUNK_BATCHES
    job = _Job(corpus, predict_input.read_records, batches * runner.batch_tokens, output)
    tokens = _count_tokens(job, tokenize, overlong)
    job.run(per_token if pooling == "none" else per_record, "Embedding", tokens, "embeddings")


def score(model: str, file: str, keys: Sequence[str], output: Path | None, overlong: Overlong) -> None:
    require_new_file(output)
    corpus = predict_input.open_corpus(file, keys)
    predict_input.check_content(corpus)
    runner, weights, tokenizer = load_on_local_devices(model)
    scorer = PseudoLikelihood(runner, weights, tokenizer)
    tokenize = RecordTokenizer(runner.spec, tokenizer, overlong)

    def results_of(rows: list[Row], bar: ProgressBar) -> Results:
        scores = scorer(tokenize(_texts(rows)), bar)
        return Results(_lines("score", scores), {"scores": scores})

    job = _Job(corpus, predict_input.read_records, _SCORING_CHUNK_BATCHES * runner.batch_tokens, output)
    job.run(results_of, "Scoring", _count_tokens(job, tokenize, overlong), "scores")


def score_variants(
    model: str, file: str, keys: Sequence[str], output: Path | None, wild_type_file: str, offset: int
) -> None:
    require_new_file(output)
    wild_type = read_wild_type(wild_type_file, "--wild-type")
    corpus = predict_input.with_variant_column(predict_input.open_corpus(file, keys))
    runner, weights, tokenizer = load_on_local_devices(model)
    scorer = VariantScorer(runner, weights, tokenizer, wild_type)

    def results_of(rows: list[Row], bar: ProgressBar) -> Results:
        scores = np.full(len(rows), np.nan)
        scores[[bool(row.text) for row in rows]] = scorer(_parse_variants(rows, wild_type, offset), bar)
        lines = ({"variant": row.text, **line} for row, line in zip(rows, _lines("score", scores), strict=True))
        return Results(lines, {"variants": np.array(_texts(rows)), "scores": scores})

    job = _Job(corpus, predict_input.read_variants, _CHUNK_BATCHES * runner.batch_tokens, output)
    positions = _check_variants(job, tokenizer, wild_type, offset)
    job.run(results_of, f"Scoring variants at {len(positions):,} position(s)", len(positions), "scores")


def predict(
    model: str,
    file: str,
    keys: Sequence[str],
    output: Path | None,
    *,
    max_length: int | None,
    num_beams: int | None,
    max_new_tokens: int | None,
) -> None:
    require_new_file(output)
    corpus = predict_input.as_in_fine_tuning(predict_input.open_corpus(file, keys, takes_pairs=True), model)
    has_pairs = corpus.options.pair is not None
    runner, weights, tokenizer = load_on_local_devices(model)
    read = predict_input.read_texts_to_tag if runner.spec.task == "tagging" else predict_input.read_texts
    predict_input.describe_and_check_rows(corpus, read)
    predictor = Predictor(
        runner,
        weights,
        tokenizer,
        has_pairs=has_pairs,
        max_length=max_length,
        num_beams=num_beams,
        max_new_tokens=max_new_tokens,
    )
    if holds_arrays(output) and predictor.head.task not in ("classification", "regression"):
        raise UserError(f"{output} would hold numbers, and this model predicts tags or text.\nWrite to a .jsonl file.")

    def results_of(rows: list[Row], bar: ProgressBar) -> Results:
        pairs = [row.pair or "" for row in rows] if has_pairs else None
        predictions = predictor([row.text for row in rows], pairs, bar)
        return Results(predictions, _prediction_arrays(predictions, predictor.head) if holds_arrays(output) else {})

    job = _Job(corpus, read, _CHUNK_BATCHES * runner.batch_tokens, output, {"labels": predictor.head.labels})
    with job.first_reading() as chunks:
        rows = sum(map(len, chunks))
    job.run(results_of, "Predicting", rows, "predictions")
    predictor.report_truncation()


def _texts(rows: list[Row]) -> list[str]:
    return [as_text(row.text) for row in rows]


def _lines(name: str, values: Iterable[np.ndarray]) -> Iterator[dict[str, Any]]:
    """An empty record, which has NaN or no vector, gets null."""
    for value in values:
        yield {name: None if not value.size or math.isnan(value.sum()) else value.tolist()}


def _count_tokens(job: _Job, tokenize: RecordTokenizer, overlong: Overlong) -> int:
    with job.first_reading() as chunks:
        count = tokenize.count(map(_texts, chunks))
    if count.overlong_records and overlong == "truncate":
        console.warn(f"{count.overlong_records:,} record(s) are truncated to {tokenize.max_tokens:,} tokens.")
    return count.tokens


def _parse_variants(rows: list[Row], wild_type: str, offset: int) -> list[Variant]:
    filled = [row for row in rows if row.text]
    return parse_variants(_texts(filled), wild_type, lambda index: filled[index].where, offset)


def _check_variants(job: _Job, tokenizer: Tokenizer, wild_type: str, offset: int) -> set[int]:
    """Refuse the first bad variant, and return the mutated positions."""
    positions: set[int] = set()
    examples: list[Row] = []  # They come with each later chunk, so that an offset is offered only if it suits them too.
    with job.first_reading() as chunks:
        for chunk in chunks:
            rows = [*examples, *(row for row in chunk if row.text)]
            variants = _parse_variants(rows, wild_type, offset)
            require_known_residues(variants, tokenizer)
            for row, variant in zip(rows, variants, strict=True):
                new_positions = mutated_positions([variant]) - positions
                if new_positions:
                    positions |= new_positions
                    examples.append(row)
    return positions


def _prediction_arrays(predictions: list[Prediction], head: HeadSpec) -> dict[str, np.ndarray]:
    """The numbers, or the probabilities [rows, labels]. An empty row has NaN."""
    if head.task == "regression":
        return {"predictions": np.array([row["prediction"] for row in predictions], np.float32)}
    probabilities = np.full((len(predictions), len(head.labels)), np.nan, np.float32)
    for index, row in enumerate(predictions):
        if row["probabilities"]:
            probabilities[index] = list(row["probabilities"].values())
    return {"probabilities": probabilities}
