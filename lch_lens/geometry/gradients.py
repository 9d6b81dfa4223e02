"""Whether a feature's local gradients share one direction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lch_lens.calls import public, warn
from lch_lens.errors import CentroidError
from lch_lens.geometry.arrays import Points, as_points, principal_axes, unit_rows


@public
def gradient_consistency(centroids: Any) -> float:
    """Return the mean cosine over all pairs of different rows. Zero rows have no direction, and are left out.

    Args:
        centroids: Any rows, as a tensor or an array. The first axis counts them, and the others are flattened.

    Returns:
        A cosine, which is 1 for a linear feature.

    Example:
        >>> lch.geometry.gradient_consistency(tail.gradients()["basin"])
    """
    points = as_points(centroids, "centroids")
    units = unit_rows(points)
    if (count := len(units)) < 2:
        raise CentroidError(f"Only {count} of these {len(points)} rows aren't zero, so no pair has a cosine.")
    if count < len(points):
        warn(f"{len(points) - count} of {len(points)} rows are zero, and were left out.")
    # The squared length of the sum is the sum over all pairs, each row's 1 with itself included.
    return float((np.square(units.sum(axis=0)).sum() - count) / (count * (count - 1)))


@dataclass(frozen=True)
class GradientPca:
    """Every feature's unit gradients in one plane."""

    points: Mapping[str, Points]
    table: pd.DataFrame
    """For each feature: the mean and 95th percentile of the distance from its cloud's centre; its zero gradients."""


@public
def gradient_pca(gradients: Mapping[str, Any]) -> GradientPca:
    """Fit one centred 2D PCA to the unit gradients of all features, as `Tail.gradients` gives them.

    Args:
        gradients: Each feature's gradients, `[example, d]`, by name.

    Returns:
        Each feature's `points` in the plane, and a `table` of their spread.

    Example:
        >>> pca = lch.geometry.gradient_pca(tail.gradients())
    """
    units = {name: unit_rows(as_points(rows, f"The gradient of {name!r}")) for name, rows in gradients.items()}
    together = np.concatenate(list(units.values()))
    axes = principal_axes(together, 2)
    axes, centre = np.pad(axes, [(0, 2 - len(axes)), (0, 0)]), together.sum(axis=0) / max(1, len(together))
    points, table = {name: (rows - centre) @ axes.T for name, rows in units.items()}, {}
    for name, cloud in points.items():
        radii = pd.Series(np.linalg.norm(cloud - cloud.sum(axis=0) / max(1, len(cloud)), axis=1))
        zeros = len(gradients[name]) - len(cloud)
        table[name] = {"mean_radius": radii.mean(), "radius_95": radii.quantile(0.95), "zero_gradients": zeros}
    return GradientPca(points, pd.DataFrame.from_dict(table, orient="index"))
