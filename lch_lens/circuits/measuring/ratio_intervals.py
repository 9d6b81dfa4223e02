"""Confidence intervals for a circuit's figures, each of which is a ratio of two means over the same pairs."""

from __future__ import annotations

import math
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

    mean_denominator = group_denominators.mean()
    residuals = group_numerators - ratio * group_denominators
    half_width = half_width_of_ratio(residuals.std(ddof=1), mean_denominator, n_groups)
    if is_nonnegative and ratio > 0:
        return on_log_scale(ratio, half_width)
    denominator_may_be_zero = half_width_of_ratio(group_denominators.std(ddof=1), mean_denominator, n_groups) >= 1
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
