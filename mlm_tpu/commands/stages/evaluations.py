"""The stage that reads and checks `evaluations`, and running them on a model's weights."""

import re
from dataclasses import astuple

from mlm_tpu import console
from mlm_tpu.cache import digest
from mlm_tpu.commands.stages.hosts import require_alike
from mlm_tpu.config.evaluations import Evaluation, Evaluations, Kind
from mlm_tpu.config.sources import ReadingOptions
from mlm_tpu.distributed import cluster
from mlm_tpu.distributed.mesh import Placement
from mlm_tpu.errors import UserError
from mlm_tpu.evaluation.linear_probe import LinearProbe
from mlm_tpu.evaluation.minimal_pairs import MinimalPairs
from mlm_tpu.evaluation.model import EvaluatedModel
from mlm_tpu.evaluation.similarity import Similarity
from mlm_tpu.evaluation.variant_effects import VariantEffects
from mlm_tpu.inference.runner import Runner
from mlm_tpu.models.network import Weights
from mlm_tpu.models.spec import ModelSpec
from mlm_tpu.tokenization.tokenizer import Tokenizer
from mlm_tpu.tracking.tracker import Tracker

LoadedEvaluation = MinimalPairs | VariantEffects | Similarity | LinearProbe
LoadedEvaluations = dict[str, LoadedEvaluation]  # by name
EvaluationScores = dict[str, float | None]  # by name

_KINDS: dict[Kind, type[LoadedEvaluation]] = {
    "minimal_pairs": MinimalPairs,
    "variants": VariantEffects,
    "similarity": Similarity,
    "linear_probe": LinearProbe,
}
# The readers' messages name the keys of the `data` section, which an entry has without that prefix.
_DATA_PREFIX = re.compile(rf"(?<![\w/.-])data\.(?=({'|'.join(ReadingOptions.model_fields)})\b)")


def load_evaluations(settings: Evaluations, spec: ModelSpec, tokenizer: Tokenizer) -> LoadedEvaluations:
    """Read and check all their files."""
    return {entry.name: _load(entry, spec, tokenizer) for entry in settings}


def load_evaluations_together(settings: Evaluations, spec: ModelSpec, tokenizer: Tokenizer) -> LoadedEvaluations:
    """On every host. They must all find the same rows, or a forward pass would hang."""
    loaded: LoadedEvaluations = {}

    def load_and_describe() -> dict[str, str]:
        loaded.update(load_evaluations(settings, spec, tokenizer))
        contents = {f"the content of the evaluation {name}": digest(astuple(item)) for name, item in loaded.items()}
        return {"evaluations": ", ".join(f"{entry.name} ({entry.kind})" for entry in settings) or "none", **contents}

    require_alike(cluster.gather(load_and_describe))
    return loaded


class EvaluationRunner:
    """Its programs are compiled once for a whole run. On a pod, every host makes the same calls."""

    def __init__(
        self, evaluations: LoadedEvaluations, spec: ModelSpec, placement: Placement, tokenizer: Tokenizer
    ) -> None:
        self._evaluations = evaluations
        self._runner = Runner(spec, placement)
        self._tokenizer = tokenizer
        self._scores_by_step: dict[int, EvaluationScores] = {}

    def scores(self, step: int, weights: Weights) -> EvaluationScores:
        """Those of a step's weights. A step is scored once."""
        if step not in self._scores_by_step:
            model = EvaluatedModel(self._runner, weights, self._tokenizer)
            self._scores_by_step[step] = {name: item.score(model) for name, item in self._evaluations.items()}
        return self._scores_by_step[step]

    def log(self, tracker: Tracker, step: int, weights: Weights) -> None:
        for name, score in self.scores(step, weights).items():
            tracker.log(step, name, {"score": score})


def _load(settings: Evaluation, spec: ModelSpec, tokenizer: Tokenizer) -> LoadedEvaluation:
    try:
        with console.progress_bar(f"Reading the evaluation {settings.name}"):
            return _KINDS[settings.kind].load(settings, spec, tokenizer)
    except UserError as error:
        raise UserError(f"Evaluation {settings.name}: {_DATA_PREFIX.sub('', str(error))}") from None
