"""Confidence intervals for figures that are a ratio of two means over the same pairs, or over the same texts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import stats
from torch import Tensor

_UPPER_QUANTILE = 0.975
"""That of a two-sided 95% interval."""


class Estimate(NamedTuple):
    """A figure, and the ends of its 95% interval."""

    value: float
    low: float
    high: float


def ratio_of_means(
    numerators: Float[Tensor, " pair"],
    denominators: Float[Tensor, " pair"],
    groups: Int[np.ndarray, " pair"],
    *,
    is_nonnegative: bool = False,
) -> Estimate:
    """Return ``mean(numerators) / mean(denominators)``, with a t interval by the delta method.

    The interval is NaN for a single group, and infinite if a signed denominator can't be told from zero.

    Args:
        groups: Each pair's group, numbered from 0. A group's pairs aren't independent, and count as one observation.
        is_nonnegative: Whether no term can be negative. The ratio is then skewed, so its interval is made on a
            logarithmic scale.
    """
    group_numerators = np.bincount(groups, numerators.numpy())
    group_denominators = np.bincount(groups, denominators.numpy())
    ratio = float(group_numerators.sum() / group_denominators.sum())
    n_groups = len(group_numerators)
    if n_groups < 2:
        return Estimate(ratio, math.nan, math.nan)

    residual_deviation = (group_numerators - ratio * group_denominators).std(ddof=1)
    spread = _Spread(n_groups, residual_deviation, group_denominators.mean(), group_denominators.std(ddof=1))
    return _with_interval(ratio, spread, is_nonnegative=is_nonnegative)


class RatioTotals:
    """Running sums of some named quantities over groups, for their `ratio_of_means` in memory that doesn't grow."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(names)
        self.n_groups = 0
        self._sums = np.zeros(len(names))
        self._products = np.zeros((len(names), len(names)))

    def add(self, groups: Float[np.ndarray, "group name"]) -> None:
        """Count some independent groups, such as texts, each with its own total of every quantity."""
        self.n_groups += len(groups)
        self._sums += groups.sum(axis=0)
        self._products += groups.T @ groups

    def sum(self, name: str) -> float:
        """Return a quantity's total."""
        return float(self._sums[self._names.index(name)])

    def sum_of_products(self, name: str, other: str) -> float:
        """Return the total, over the groups, of one quantity times another."""
        return float(self._products[self._names.index(name), self._names.index(other)])

    def ratio(
        self, numerator: str, denominator: str, *, is_nonnegative: bool = False, is_per_count: bool = False
    ) -> Estimate:
        """Return the ratio of two quantities' totals, with the interval that `ratio_of_means` would give.

        `is_per_count` says that the denominator is a count, which can't be zero however much it varies.
        """
        ratio = self.sum(numerator) / self.sum(denominator)
        n_groups = self.n_groups
        if n_groups < 2:
            return Estimate(ratio, math.nan, math.nan)

        def deviation(squares: float) -> float:
            return math.sqrt(max(squares, 0) / (n_groups - 1))

        products = self.sum_of_products
        mean_denominator = self.sum(denominator) / n_groups
        # The sum of (numerator − ratio × denominator)² over the groups, multiplied out.
        residual_squares = products(numerator, numerator) - 2 * ratio * products(numerator, denominator)
        residual_squares += ratio**2 * products(denominator, denominator)
        denominator_squares = 0 if is_per_count else products(denominator, denominator) - n_groups * mean_denominator**2
        spread = _Spread(n_groups, deviation(residual_squares), mean_denominator, deviation(denominator_squares))
        return _with_interval(ratio, spread, is_nonnegative=is_nonnegative)


class _Spread(NamedTuple):
    """How the terms of a ratio vary over the groups. The deviations are standard deviations."""

    n_groups: int
    residual_deviation: float
    """That of ``numerator − ratio × denominator``."""
    mean_denominator: float
    denominator_deviation: float


def _with_interval(ratio: float, spread: _Spread, *, is_nonnegative: bool) -> Estimate:
    """Return a ratio with its interval, given how its terms vary over two or more groups."""
    half_width = half_width_of_ratio(spread.residual_deviation, spread.mean_denominator, spread.n_groups)
    if is_nonnegative and ratio > 0:
        return on_log_scale(ratio, half_width)
    relative_doubt = half_width_of_ratio(spread.denominator_deviation, spread.mean_denominator, spread.n_groups)
    denominator_may_be_zero = relative_doubt >= 1
    if denominator_may_be_zero and not is_nonnegative:
        half_width = math.inf
    return Estimate(ratio, ratio - half_width, ratio + half_width)


def half_width_of_ratio(deviation: float, mean_denominator: float, n_groups: int) -> float:
    """Return half of a t interval, relative to the mean denominator, from a standard deviation over the groups."""
    return float(stats.t.ppf(_UPPER_QUANTILE, n_groups - 1) * deviation / (n_groups**0.5 * abs(mean_denominator)))


def on_log_scale(value: float, half_width: float) -> Estimate:
    """Return a positive value with an interval that is symmetric in its logarithm, and so can't go below zero."""
    relative_width = half_width / value
    low = value * math.exp(-relative_width)
    # Past a relative width of 1 the exponential would give an absurd bound, so it goes on as a straight line.
    high = value * math.exp(min(relative_width, 1)) * max(relative_width, 1)
    return Estimate(value, low, high)
