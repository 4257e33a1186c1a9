"""`evaluations`: downstream scores of a model, beside its validation loss."""

from typing import Literal

from mlm_tpu.config.sources import ReadingOptions, Sources
from mlm_tpu.config.values import Text


class Evaluation(ReadingOptions):
    name: Text
    kind: Literal["minimal_pairs", "variants", "similarity", "linear_probe"]
    path: Sources
    train: Sources | None = None  # what a linear probe is fitted on
    wild_type: Text | None = None


Evaluations = tuple[Evaluation, ...]
