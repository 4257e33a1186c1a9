"""`objective.collate`: a user's function that may change each row of a batch."""

from collections.abc import Mapping, Sequence

import numpy as np

from mlm_tpu.readers.hooks import Hook
from mlm_tpu.store.arrays import Ints
from mlm_tpu.tasks.task import ArraySpec, Content
from mlm_tpu.tokenization.tokenizer import Tokenizer


class CollateHook:
    def __init__(self, hook: Hook, tokenizer: Tokenizer) -> None:
        self._hook = hook
        self._tokenizer = tokenizer.for_transformers()
        self._vocab_size = tokenizer.size

    def apply(
        self, batch: Mapping[str, np.ndarray], specs: Sequence[ArraySpec], *, seed: int, step: int, rows: Ints
    ) -> None:
        """Change the batch in place. `rows` are its rows' numbers in the global batch, so any host draws alike."""
        length = batch["input_ids"].shape[1]
        for index in np.flatnonzero(batch["segment_ids"].any(axis=1)):
            where = f"step {step}, row {rows[index]}"
            row = {name: array[index].copy() for name, array in batch.items()}
            result = self._call(row, np.random.default_rng([seed, step, rows[index]]), where)
            for spec in specs:
                values = np.asarray(result[spec.name])
                self._check_shape(values, batch[spec.name][index], spec.name, where)
                self._check_range(values, spec, length, where)
                batch[spec.name][index] = values

    def _call(self, row: dict[str, np.ndarray], rng: np.random.Generator, where: str) -> Mapping[str, np.ndarray]:
        names = list(row)
        result = self._hook(row, rng, self._tokenizer, where=lambda: where)
        if not isinstance(result, Mapping) or result.keys() != set(names):
            raise self._hook.error("returned other keys, or no dict", where, f"a dict of {', '.join(names)}")
        return result

    def _check_shape(self, values: np.ndarray, original: np.ndarray, name: str, where: str) -> None:
        needs_integers = original.dtype.kind in "iu"
        if values.shape != original.shape or values.dtype.kind not in ("iu" if needs_integers else "iuf"):
            expected = f"{'whole numbers' if needs_integers else 'numbers'} of the shape {original.shape}"
            raise self._hook.error(f"gave {name} the shape {values.shape} and the type {values.dtype}", where, expected)

    def _check_range(self, values: np.ndarray, spec: ArraySpec, length: int, where: str) -> None:
        """A JAX gather never raises, so an index out of range would train on garbage."""
        limits = {
            Content.TOKEN_IDS: self._vocab_size,
            Content.INPUT_INDICES: length,
            Content.POSITIONS: length,
            Content.SEGMENT_IDS: length + 1,
        }
        if spec.content not in limits:
            return
        limit = limits[spec.content]
        out_of_range = values[((values < 0) | (values >= limit)) & (values != spec.padding)]
        if out_of_range.size:
            raise self._hook.error(
                f"put {out_of_range[0]} in {spec.name}", where, f"values from 0 to {limit - 1} there"
            )
