"""Evaluation over a whole split. Every example counts once, and has the same masks each time."""

from collections import Counter
from dataclasses import dataclass

import jax
import numpy as np

from mlm_tpu import console
from mlm_tpu.batching.loader import Arrays, Loader
from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.models.network import Weights
from mlm_tpu.models.objective import Objective, Scores
from mlm_tpu.training.compiling import CompiledStep
from mlm_tpu.training.feeding import device_batches

NO_TARGETS_REMEDY = "See what is masked with `mlm-tpu inspect`, and check the tokenizer and objective.collate."


@dataclass(frozen=True)
class EvalResult:
    scores: Scores  # For a split of several sources, it has "loss/NAME" for each.
    predictions: list[np.ndarray]  # [rows, targets] for the first batch, or for each


@dataclass(frozen=True)
class Evaluator:
    split: str
    loaders: dict[str, Loader]  # by the name of each source that has examples
    has_several_sources: bool
    step: CompiledStep
    objective: Objective
    placement: Placement

    def first_batch(self) -> Arrays:
        return next(iter(self.loaders.values())).batch(0)

    def __call__(self, weights: Weights, *, keep_all_predictions: bool = False) -> EvalResult:
        totals = Counter[str]()
        source_losses = {}
        kept: list[np.ndarray] = []
        batch_numbers = {source: loader.planner.first_epoch() for source, loader in self.loaders.items()}
        steps = sum(map(len, batch_numbers.values()))
        with console.progress_bar(f"Evaluating the {self.split} split", steps) as bar:
            for source, loader in self.loaders.items():
                source_totals = Counter[str]()
                for batch in device_batches(loader, batch_numbers[source], self.step.row_grids, self.placement):
                    sums, predictions = jax.device_get(self.step(weights, batch))
                    source_totals.update(jax.tree.map(float, sums))
                    if keep_all_predictions or not kept:
                        kept.append(np.concatenate(predictions))  # its microbatches
                    bar.done += 1
                totals.update(source_totals)
                source_losses[f"loss/{source}"] = self.objective.scores(source_totals)["loss"]

        scores = self.objective.scores(totals)
        if scores["loss"] is None:
            console.warn(f"The {self.split} split has no targets, so it has no score. {NO_TARGETS_REMEDY}")
        return EvalResult(scores | source_losses if self.has_several_sources else scores, kept)


def loaders_by_source(loader: Loader, source_names: list[str]) -> dict[str, Loader]:
    if len(source_names) == 1:
        return {source_names[0]: loader}
    loaders = {name: loader.for_source(source) for source, name in enumerate(source_names)}
    return {name: source_loader for name, source_loader in loaders.items() if source_loader}
