"""Whether a feature's positive examples form a *basin*: one compact region, with the negatives all around it.

No hyperplane separates such a feature, so a linear probe misses it, though the rest of the model (its *decoder*) reads
it well. The decoder's gradient points toward the basin from every side, so the directions in which the gradients vary
are those in which the basin lies. `decoder_subspace` finds them by PCA of the unit gradients. In that subspace,
`basin_scores` then tries whether a mere distance from the centre tells the classes apart.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float

from lch_lens.calls import public, warn
from lch_lens.errors import CentroidError, check_count
from lch_lens.geometry.arrays import Labels, Points, Rows, as_labels, as_points, principal_axes, unit_rows
from lch_lens.probes import logistic_probe, quadratic_probe

_RIDGE = 1e-4
"""What is added to the diagonal of the positives' covariance, so that it can always be inverted."""
_MAHALANOBIS_DIMS = 2


@dataclass(frozen=True)
class Subspace:
    """An affine subspace of a layer's activations."""

    axes: Float[np.ndarray, "axis d"]
    """Its orthonormal axes."""
    centre: Float[np.ndarray, " d"]
    """Its origin, which is the training activations' mean."""

    def project(self, activations: Rows) -> Points:
        """Return the activations' coordinates along the subspace's axes, measured from its centre."""
        return (as_points(activations, "activations", least=1) - self.centre) @ self.axes.T


@public
def decoder_subspace(activations: Rows, gradients: Rows, dims: int = 3) -> Subspace:
    """Find the directions in which one feature's gradients vary: the principal axes of its unit gradients.

    The gradients are centred first, so a direction that they all share isn't among the axes. There are fewer than
    `dims` axes if the gradients vary in fewer directions, and none if the tail is linear.

    Args:
        activations: The training activations, whose mean becomes the subspace's centre.
        gradients: One feature's gradient at each of those activations.
        dims: How many axes to keep.

    Returns:
        The subspace, with `axes`, `centre` and `project`.

    Example:
        >>> subspace = lch.geometry.decoder_subspace(tail.activations, tail.gradients()["basin"])
    """
    check_count("dims", dims)
    activation_rows = as_points(activations, "activations")
    gradient_rows = as_points(gradients, "gradients")
    if activation_rows.shape != gradient_rows.shape:
        raise CentroidError(
            f"The activations are {activation_rows.shape}, and the gradients {gradient_rows.shape}. Pass one tail's."
        )
    return Subspace(principal_axes(unit_rows(gradient_rows), dims), activation_rows.mean(axis=0))


@public
def basin_scores(train: Rows, labels: Labels, test: Rows) -> pd.DataFrame:
    """Score test points in four ways. If the distances tell the classes apart and a linear probe can't, it is a basin.

    Args:
        train: Training points, as `decoder_subspace(...).project` gives them.
        labels: The training points' labels, of two classes.
        test: The points to score, in the same subspace.

    Returns:
        A row for each test point, with scores that are higher where it seems positive. `radius` is minus its distance
        from the origin. `mahalanobis` is minus its distance from the positives, in the first two dimensions. `linear`
        and `quadratic` are the scores of two probes that are fitted on the training points.

    Example:
        >>> lch.geometry.basin_scores(rows[:, :3], labels, rows[:10, :3])
    """
    train_points = as_points(train, "train")
    test_points = as_points(test, "test", least=1)
    is_positive = as_labels(labels, len(train_points), ["feature"])["feature"].to_numpy()
    positives = train_points[is_positive, :_MAHALANOBIS_DIMS]
    scores = {
        "radius": -np.linalg.norm(test_points, axis=1),
        "mahalanobis": -_mahalanobis_distances(test_points[:, :_MAHALANOBIS_DIMS], positives),
        "linear": logistic_probe().fit(train_points, is_positive).decision_function(test_points),
        "quadratic": quadratic_probe().fit(train_points, is_positive).decision_function(test_points),
    }
    return pd.DataFrame(scores)


def _mahalanobis_distances(points: Points, positives: Points) -> Float[np.ndarray, " row"]:
    """Return each point's Mahalanobis distance from the positive class. Warn if that class has almost no spread."""
    ddof = 1 if len(positives) > 1 else 0  # One positive has a covariance of zero, and not of NaN.
    covariance = np.atleast_2d(np.cov(positives, rowvar=False, ddof=ddof))
    smallest_variance = np.linalg.eigvalsh(covariance)[0]
    if smallest_variance < _RIDGE:
        warn(
            f"The positives' covariance is singular, or smaller than the {_RIDGE} that is added to it, so the "
            "Mahalanobis score rests on that constant."
        )
    offsets = points - positives.mean(axis=0)
    scaled_offsets = np.linalg.solve(covariance + _RIDGE * np.eye(len(covariance)), offsets.T).T
    return np.sqrt((offsets * scaled_offsets).sum(axis=1))
