"""Whether a feature's local gradients share one direction, as they do if the model reads the feature linearly."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float

from lch_lens.calls import public, warn
from lch_lens.errors import CentroidError
from lch_lens.geometry.arrays import Points, Rows, as_points, principal_axes, unit_rows


@public
def gradient_consistency(centroids: Rows) -> float:
    """Return the mean cosine over all pairs of different rows. Zero rows have no direction, and are left out.

    Args:
        centroids: Any rows, as a tensor or an array. The first axis counts them, and the others are flattened.

    Returns:
        A cosine, which is 1 for the gradients of a linear feature.

    Example:
        >>> lch.geometry.gradient_consistency(tail.gradients()["basin"])
    """
    points = as_points(centroids, "centroids")
    directions = unit_rows(points)
    count = len(directions)
    if count < 2:
        raise CentroidError(f"Only {count} of these {len(points)} rows aren't zero, so no pair has a cosine.")
    if count < len(points):
        warn(f"{len(points) - count} of {len(points)} rows are zero, and were left out.")
    # The squared length of the sum is the sum of all pairs' cosines, which includes a 1 for each row with itself.
    cosine_sum = np.square(directions.sum(axis=0)).sum() - count
    return float(cosine_sum / (count * (count - 1)))


@dataclass(frozen=True)
class GradientPca:
    """Every feature's unit gradients, projected on one plane. A linear feature's gradients fall on a single point."""

    points: Mapping[str, Points]
    """Each feature's gradients in the plane, without those that are zero."""
    table: pd.DataFrame
    """A row for each feature. `mean_radius` and `radius_95` are the mean and the 95th percentile of its points'
    distance from their centre. `zero_gradients` counts the gradients that were left out."""


@public
def gradient_pca(gradients: Mapping[str, Rows]) -> GradientPca:
    """Fit one centred 2D PCA to the unit gradients of all features, to show how widely each feature's are spread.

    Args:
        gradients: Each feature's gradients, `[example, d]`, by name, as `Tail.gradients` gives them.

    Returns:
        Each feature's `points` in the plane, and a `table` of their spread.

    Example:
        >>> pca = lch.geometry.gradient_pca(tail.gradients())
    """
    directions = {}
    n_zero = {}
    for name, feature_gradients in gradients.items():
        rows = as_points(feature_gradients, f"The gradient of {name!r}")
        directions[name] = unit_rows(rows)
        n_zero[name] = len(rows) - len(directions[name])
    all_directions = np.concatenate(list(directions.values()))
    centre = _mean_or_origin(all_directions)
    axes = principal_axes(all_directions, 2)
    axes = np.pad(axes, [(0, 2 - len(axes)), (0, 0)])  # Along a missing axis, every point is at zero.

    points = {name: (rows - centre) @ axes.T for name, rows in directions.items()}
    table = {}
    for name, cloud in points.items():
        radii = pd.Series(np.linalg.norm(cloud - _mean_or_origin(cloud), axis=1))
        table[name] = {"mean_radius": radii.mean(), "radius_95": radii.quantile(0.95), "zero_gradients": n_zero[name]}
    return GradientPca(points, pd.DataFrame.from_dict(table, orient="index"))


def _mean_or_origin(points: Points) -> Float[np.ndarray, " d"]:
    """Return the rows' mean. With no rows, as when all of a feature's gradients are zero, return zeros and not NaN."""
    return points.sum(axis=0) / max(1, len(points))
