"""Rounding in whole numbers. In floats, the number of targets would depend on their precision."""

from fractions import Fraction

import numpy as np

from mlm_tpu.store.arrays import Ints


def as_fraction(value: float) -> Fraction:
    """The fraction that a user means by a decimal such as 0.15."""
    return Fraction(value).limit_denominator(1_000_000)


def round_product(values: Ints, factor: Fraction) -> Ints:
    """round(values * factor), with ties to even."""
    quotient, remainder = np.divmod(values * factor.numerator, factor.denominator)
    rounds_up = 2 * remainder + quotient % 2 > factor.denominator
    return quotient + rounds_up
