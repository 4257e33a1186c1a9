"""`objective.collate`: the user's last word on each row."""

from collections.abc import Mapping

import numpy as np

from mlm_tpu.readers.hooks import Hook
from mlm_tpu.tasks.task import IGNORED
from mlm_tpu.tokenization.tokenizer import Tokenizer


class Collate:
    def __init__(self, hook: Hook, tokenizer: Tokenizer) -> None:
        self.hook, self._tokenizer, self._vocab_size = hook, tokenizer.for_transformers(), tokenizer.size

    def __call__(self, batch: Mapping[str, np.ndarray], seed: int, step: int, rows: np.ndarray) -> None:
        """In place. `rows` are their numbers in the global batch, so the result is the same on any hosts."""
        length = batch["input_ids"].shape[1]
        for index in np.flatnonzero(batch["segment_ids"].any(axis=1)):
            row, where = {name: array[index].copy() for name, array in batch.items()}, f"step {step}, row {rows[index]}"
            rng = np.random.default_rng([seed, step, rows[index]])
            result = self.hook(row, rng, self._tokenizer, where=where.__str__)
            if not isinstance(result, Mapping) or result.keys() != batch.keys():
                raise self.hook.error("returned other keys, or no dict", where, f"a dict of {', '.join(batch)}")
            for name, array in batch.items():
                array[index] = self._checked(name, np.asarray(result[name]), array.shape[1], length, where)

    def _checked(self, name: str, values: np.ndarray, size: int, length: int, where: str) -> np.ndarray:
        if values.shape != (size,) or values.dtype.kind not in "iu":
            deed = f"gave {name} the shape {values.shape} and the type {values.dtype}"
            raise self.hook.error(deed, where, f"whole numbers of the shape {(size,)}")
        # A JAX gather never raises, so a wrong id would train on garbage.
        limit = length if "positions" in name else length + 1 if "segment" in name else self._vocab_size
        if (wrong := values[((values < 0) | (values >= limit)) & ((values != IGNORED) | (name != "labels"))]).size:
            raise self.hook.error(f"put {wrong[0]} in {name}", where, f"values from 0 to {limit - 1} there")
        return values
