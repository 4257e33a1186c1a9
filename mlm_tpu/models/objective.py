"""The model half of a task: all that the train step and the loop know of it. `tasks/task.py` has the data half."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import jax
from flax import nnx

from mlm_tpu.models.dropout import Dropout
from mlm_tpu.models.layers import LayerFactory

Batch = Mapping[str, jax.Array]  # the arrays that the task declares
Sums = dict[str, jax.Array]  # scalars, which add up over microbatches, devices and batches
Scores = dict[str, float | None]  # None where there was no target to score


def is_token(batch: Batch) -> jax.Array:
    """[rows, length]: false for padding."""
    return batch["segment_ids"] > 0


def count_tokens(batch: Batch) -> jax.Array:
    return is_token(batch).sum()


class Model(nnx.Module):
    """A backbone and a head. The head calls the backbone, since it knows which hidden states it needs."""

    def __init__(self, backbone: Any, head: Any) -> None:
        self.backbone = backbone
        self.head = head

    def __call__(self, batch: Batch, dropout: Dropout) -> Any:
        return self.head(self.backbone, batch, dropout)


@dataclass(frozen=True)
class LossTerm:
    """It adds `weight * sum / count` to the loss. The count is the whole step's, so it comes from the batch alone."""

    name: str
    count: Callable[[Batch], jax.Array]
    weight: float = 1.0


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool

    def cost(self, score: float) -> float:
        """The score, with the sign by which lower is better."""
        return -score if self.higher_is_better else score


class Objective(Protocol):
    """`row_shards` is the number of devices that divide a batch's rows, for a loss that bounds its memory on each."""

    @property
    def loss_terms(self) -> tuple[LossTerm, ...]: ...

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The scores that go into a run's summary. The first chooses the best checkpoint."""

    def make_head(self, factory: LayerFactory) -> nnx.Module:
        """It is called as `head(backbone, batch, dropout)`. Its attributes' names are its weights' names."""

    def loss_sums(self, model: Model, batch: Batch, dropout: Dropout, row_shards: int) -> Sums:
        """The sum of each loss term over one microbatch."""

    def evaluate(self, model: Model, batch: Batch, row_shards: int) -> tuple[Sums, jax.Array]:
        """What `scores` needs of one microbatch, and its predictions [rows, targets]."""

    def scores(self, totals: Mapping[str, float]) -> Scores:
        """What is logged for a split, from the totals of its sums. `loss` and the metrics are among them."""
