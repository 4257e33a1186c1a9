"""Transformers 4.57 in Flax, on rows that are padded to 512 or cut from concatenated text."""

import time
from collections.abc import Callable
from itertools import count, islice
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.sides.work import LENGTH, T5_RAW_LENGTH, Work, collator, serve

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))


def model_of(work: Work, vocab_size: int, **options: Any) -> Any:
    import transformers

    kind = transformers.FlaxT5ForConditionalGeneration if work.arch == "t5" else transformers.FlaxBertForMaskedLM
    return kind(work.transformers_config(vocab_size), dtype=jax.numpy.dtype(work.precision), **options)


def step_of(model: Any) -> Callable[..., Any]:
    def loss(weights: Any, batch: dict[str, jax.Array]) -> jax.Array:
        labels, inputs = batch["labels"], {name: array for name, array in batch.items() if name != "labels"}
        logits = model(**inputs, params=weights).logits.astype("float32")
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))
        return losses.sum() / (labels >= 0).sum()

    def step(state: Any, batch: dict[str, jax.Array]) -> Any:
        weights, opt_state = state
        updates, opt_state = OPTIMIZER.update(jax.grad(loss)(weights, batch), opt_state, weights)
        return optax.apply_updates(weights, updates), opt_state

    return step


def run(work: Work) -> dict[str, float]:
    tokenizer, rows, rng = work.tokenizer(), work.records(), np.random.default_rng(0)
    if work.variant == "concatenated":
        stream, length = np.concatenate(rows), T5_RAW_LENGTH if work.arch == "t5" else LENGTH - 2
        rows = list(stream[: len(stream) // length * length].reshape(-1, length))
    collate, model = collator(work, tokenizer, LENGTH), model_of(work, len(tokenizer))
    # Every step costs the same, so the share of real tokens is that of the whole corpus, not of the few rows drawn.
    fill = 1.0 if work.variant == "concatenated" else (np.mean([len(row) for row in rows]) + 2) / LENGTH

    def draw(_: int) -> dict[str, np.ndarray]:
        batch = collate([rows[index] for index in rng.choice(len(rows), work.tokens // LENGTH)])
        return batch | ({"decoder_input_ids": np.roll(batch["labels"], 1, axis=1)} if work.arch == "t5" else {})

    batches, state = map(draw, count()), (model.params, OPTIMIZER.init(model.params))
    lowered = jax.jit(step_of(model), donate_argnums=0).lower(state, next(batches))
    began = time.perf_counter()
    step = lowered.compile()
    compile_seconds = time.perf_counter() - began
    state = jax.block_until_ready(step(state, next(batches)))
    began, steps = time.perf_counter(), work.steps // 2
    for batch in islice(batches, steps):
        state = step(state, batch)
    jax.block_until_ready(state)
    rate = steps * work.tokens * fill / (time.perf_counter() - began)
    return {"tokens_per_second": rate, "compile_seconds": compile_seconds}


if __name__ == "__main__":
    serve(run)
