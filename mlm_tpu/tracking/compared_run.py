"""What the comparison knows of each run, and which runs' scores can be compared."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from mlm_tpu.tracking.curves import StepConverter
from mlm_tpu.tracking.jsonl import MetricsLine

# What a score depends on besides the model, such as "tokenizers", each with a fingerprint. None where that is unknown.
Conditions = dict[str, str | None]
Status = Literal["finished", "unfinished", "unknown"]


class ScoreKey(NamedTuple):
    split: str  # or the name of an evaluation
    name: str


class Reason(NamedTuple):
    """Why a score cannot be compared."""

    cause: str  # such as "different tokenizers"
    groups: tuple[tuple[str, ...], ...]  # the names of the runs that agree with each other


@dataclass(frozen=True, eq=False)
class ComparedRun:
    name: str
    location: str
    status: Status
    parameters: int | None
    lines: list[MetricsLine]
    step_converter: StepConverter
    branch_step: int | None
    scored_step: int | None  # the exported step, or else the latest that has scores
    scores: dict[ScoreKey, float]  # of that step
    conditions: dict[ScoreKey, Conditions]  # of every score that it has logged, and of the train loss
    settings: dict[str, Any] | None  # by dotted key, with a later phase's under phases.NAME. None if they are unknown.
    inherited_settings: frozenset[str]  # the keys that a later phase has from the one before


def why_not_comparable(runs: list[ComparedRun], key: ScoreKey) -> list[Reason]:
    """The reasons why this score cannot be compared between these runs, which all have it."""
    if len(runs) < 2:
        return []
    reasons = []
    for condition in dict.fromkeys(condition for run in runs for condition in run.conditions[key]):
        names_by_value: dict[str | None, list[str]] = {}
        for run in runs:
            if condition in run.conditions[key]:
                names_by_value.setdefault(run.conditions[key][condition], []).append(run.name)
        unknown = names_by_value.pop(None, None)
        if len(names_by_value) > 1:
            reasons.append(Reason(f"different {condition}", tuple(map(tuple, names_by_value.values()))))
        if unknown:
            reasons.append(Reason(f"unknown {condition}", (tuple(unknown),)))
    return reasons
