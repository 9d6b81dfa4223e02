"""A feature's activations in the directions along which its decoder varies, and whether they form a basin there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from lch_lens.calls import public, warn
from lch_lens.errors import CentroidError, check_count
from lch_lens.geometry.arrays import Points, as_labels, as_points, principal_axes, unit_rows
from lch_lens.probes import logistic_probe, quadratic_probe

_RIDGE = 1e-4


@dataclass(frozen=True)
class Subspace:
    """Axes through the training activations' mean."""

    axes: Float[np.ndarray, "axis d"]
    centre: Float[np.ndarray, " d"]

    def project(self, activations: Any) -> Points:
        """Return the activations' coordinates."""
        return (as_points(activations, "activations", least=1) - self.centre) @ self.axes.T


@public
def decoder_subspace(activations: Any, gradients: Any, dims: int = 3) -> Subspace:
    """Fit the principal axes of one feature's unit gradients, on training data.

    They are centred, so a direction that all gradients share isn't among them. There are fewer than `dims` if the
    gradients vary in fewer directions, and none if the tail is linear.

    Args:
        activations: Training activations, whose mean becomes the centre.
        gradients: One feature's gradients at those.
        dims: How many axes to keep.

    Returns:
        The subspace, with `axes`, `centre` and `project`.

    Example:
        >>> subspace = lch.geometry.decoder_subspace(tail.activations, tail.gradients()["basin"])
    """
    check_count("dims", dims)
    points, slopes = as_points(activations, "activations"), as_points(gradients, "gradients")
    if points.shape != slopes.shape:
        raise CentroidError(f"The activations are {points.shape}, and the gradients {slopes.shape}. Pass one tail's.")
    return Subspace(principal_axes(unit_rows(slopes), dims), points.mean(axis=0))


@public
def basin_scores(train: Any, labels: Any, test: Any) -> pd.DataFrame:
    """Score test points in four ways, each fitted on training points of the same subspace and their labels.

    Args:
        train: Training points, as `decoder_subspace(...).project` gives them.
        labels: Their labels, of two classes.
        test: The points to score.

    Returns:
        For each test point, higher where it seems positive: `radius`, minus its length; `mahalanobis`, minus its
        distance from the positives in the first two dimensions; and a `linear` and a `quadratic` probe's scores.

    Example:
        >>> lch.geometry.basin_scores(rows[:, :3], labels, rows[:10, :3])
    """
    z, points = as_points(train, "train"), as_points(test, "test", least=1)
    truth = as_labels(labels, len(z), ["feature"])["feature"].to_numpy()
    inside = z[truth, :2]
    covariance = np.atleast_2d(np.cov(inside, rowvar=False, ddof=min(1, len(inside) - 1)))
    if np.linalg.eigvalsh(covariance)[0] < _RIDGE:
        warn(
            f"The positives' covariance is singular, or smaller than the {_RIDGE} that is added to it, so the "
            "Mahalanobis score rests on that constant."
        )
    offsets = points[:, :2] - inside.mean(axis=0)
    squares = (offsets * np.linalg.solve(covariance + _RIDGE * np.eye(len(covariance)), offsets.T).T).sum(axis=1)
    probes = {"linear": logistic_probe(), "quadratic": quadratic_probe()}
    scores = {name: probe.fit(z, truth).decision_function(points) for name, probe in probes.items()}
    return pd.DataFrame({"radius": -np.linalg.norm(points, axis=1), "mahalanobis": -np.sqrt(squares), **scores})
