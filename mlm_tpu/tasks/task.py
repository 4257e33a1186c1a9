"""What the packer and the loader ask of an objective."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mlm_tpu.store.token_store import Ints
from mlm_tpu.tasks.hashing import Keys
from mlm_tpu.tasks.ragged import Ragged

IGNORED = -100  # the label of an unused target slot
Tokens = NDArray[np.int32]


@dataclass(frozen=True)
class Corrupted:
    """Records end to end, as the model sees them. Targets point at inputs, or have a decoder's inputs."""

    inputs: Ragged
    input_ids: Tokens
    targets: Ragged
    labels: Tokens
    target_positions: Ints | None = None  # counted from the record's own start
    decoder_input_ids: Tokens | None = None


class Objective(Protocol):
    @property
    def pad_id(self) -> int: ...

    @property
    def separator(self) -> int | None:
        """What stands between records in an unbroken stream."""

    def sizes(self, lengths: Ints) -> tuple[Ints, Ints]:
        """The input slots that records of these lengths take, and the most target slots."""

    def corrupt(self, tokens: Tokens, records: Ragged, keys: Keys) -> Corrupted:
        """A record's result depends on its own tokens and key alone."""


def exact(value: float) -> Fraction:
    """The fraction that a user means by a decimal such as 0.15."""
    return Fraction(value).limit_denominator(1_000_000)


def scaled(values: Ints, factor: Fraction) -> Ints:
    """round(values * factor), ties to even. In floats the result would depend on their precision."""
    quotient, remainder = np.divmod(values * factor.numerator, factor.denominator)
    return quotient + (2 * remainder + quotient % 2 > factor.denominator)
