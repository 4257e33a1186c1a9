"""What a model card says of how the weights came about. All of it may be published."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class HubData(NamedTuple):
    """A split of a data set on the Hub."""

    repository: str
    subset: str | None
    split: str


class SplitScores(NamedTuple):
    split: str  # validation or test
    scores: Mapping[str, float]
    data: HubData | None = None  # None for the user's own files


class EvaluationScore(NamedTuple):
    name: str
    kind: str
    score: float


class TrainingRecord(NamedTuple):
    steps: int
    tokens: int  # with padding, in all those steps
    splits: Sequence[SplitScores] = ()
    evaluations: Sequence[EvaluationScore] = ()
    averaged_steps: Sequence[int] = ()
    base_model: str | None = None  # its name on the Hub
    datasets: Sequence[str] = ()  # the names of those on the Hub that it was trained on

    def of_generator(self) -> "TrainingRecord":
        """With only the scores of ELECTRA's generator."""
        splits = []
        for split in self.splits:
            scores = {name: score for name, score in split.scores.items() if name.startswith("generator_")}
            if scores:
                splits.append(split._replace(scores=scores))
        return self._replace(splits=splits, evaluations=())
