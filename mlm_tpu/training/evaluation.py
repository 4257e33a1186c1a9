"""Loss and accuracy over a whole split."""

import math
from dataclasses import dataclass, field

import jax
import numpy as np

from mlm_tpu import console
from mlm_tpu.batching.loader import Arrays
from mlm_tpu.models.network import Weights
from mlm_tpu.training.programs import Programs


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float
    targets: int
    guesses: np.ndarray  # [rows, targets], for the first batch
    by_source: dict[str, float] = field(default_factory=dict)  # losses

    def figures(self) -> dict[str, float]:
        perplexity = math.exp(min(self.loss, 700))
        figures = {"loss": self.loss, "accuracy": self.accuracy, "perplexity": perplexity, "targets": self.targets}
        return figures | {f"loss/{name}": loss for name, loss in self.by_source.items()}

    def __str__(self) -> str:
        whole = "loss {loss:.4f}  accuracy {accuracy:.1%}  perplexity {perplexity:,.2f}".format(**self.figures())
        return whole + "".join(f"  {name} {loss:.4f}" for name, loss in self.by_source.items())


class Evaluation:
    """Every example counts once, and its corruption is the same each time."""

    def __init__(self, split: str, programs: Programs, sources: list[str]) -> None:
        self._split, self._programs, self._is_mixed = split, programs, len(sources) > 1
        parts = map(programs.loader.of_source, range(len(sources))) if self._is_mixed else [programs.loader]
        self._loaders = {name: loader for name, loader in zip(sources, parts, strict=True) if loader}

    def first_batch(self) -> Arrays:
        return next(iter(self._loaders.values())).batch(0)

    def run(self, weights: Weights) -> Score:
        sums, guesses = {name: np.zeros(3) for name in self._loaders}, None
        steps = sum(loader.schedule.epoch_steps for loader in self._loaders.values())
        with console.progress_bar(f"Evaluating the {self._split} split", steps) as bar:
            for name, loader in self._loaders.items():
                for batch in self._programs.batches(loader, range(loader.schedule.epoch_steps)):
                    result = jax.device_get(self._programs(weights, batch))
                    sums[name] += result["loss"], result["correct"], result["targets"]
                    guesses = result["guesses"] if guesses is None else guesses
                    bar.done += 1
        assert guesses is not None, "a split has a batch"
        loss, correct, targets = np.sum(list(sums.values()), axis=0).tolist()
        by_source = {name: float(own[0] / max(own[2], 1)) for name, own in sums.items() if self._is_mixed}
        first = guesses.reshape(-1, guesses.shape[-1])
        return Score(loss / max(targets, 1), correct / max(targets, 1), int(targets), first, by_source)
