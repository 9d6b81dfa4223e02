"""`score_landscape`: each feature's logit over a plane of activations, and the decision boundary on that plane.

The plane is that of the activations' first two principal axes, through their mean. The tail is run at every point of a
grid on it. A linear feature's logit is zero along one straight line, and a nonlinear feature's along curves.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import contourpy
import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from scipy import ndimage

from lch_lens.calls import public
from lch_lens.errors import CentroidError, check_count
from lch_lens.geometry.arrays import Labels, Points, as_labels, as_points, principal_axes
from lch_lens.geometry.tail import Tail

MOST_GRID = 1024
"""How many points a grid may have on each side."""
_MARGIN = 0.05
"""How far the grid reaches beyond the activations on each side, as a share of their range."""
_VALUES_AT_ONCE = 2**24
"""The grid's points become activations in parts, so that no part has many more numbers than this."""


@dataclass(frozen=True)
class Landscape:
    """Each feature's logit on the plane of the activations' first two principal axes, through their mean."""

    x: Float[np.ndarray, " grid"]
    """The grid's coordinates along the first axis."""
    y: Float[np.ndarray, " grid"]
    """The grid's coordinates along the second axis."""
    points: Points
    """The tail's activations, projected on the plane."""
    scores: dict[str, Float[np.ndarray, "y x"]]
    """Each feature's logit at each point of the grid."""
    contours: dict[str, list[Points]]
    """For each feature, the lines on which its logit is zero."""
    table: pd.DataFrame
    """A row for each feature. `segments` measures its contour's length in grid cells, `components` counts the contour's
    separate lines, and `regions` counts the parts into which they cut the plane. With labels, `class_mean_distance` is
    the distance between the two classes' means on the plane."""


def grid_points(x: Float[np.ndarray, " x"], y: Float[np.ndarray, " y"]) -> Float[np.ndarray, "y*x 2"]:
    """Return every `(x, y)` of a grid as a row, in the order that reshapes to `[y, x]`."""
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)


def zero_lines(
    x: Float[np.ndarray, " x"], y: Float[np.ndarray, " y"], values: Float[np.ndarray, "y x"]
) -> list[Points]:
    """Return the contour on which values on a grid are zero, as the `(x, y)` vertices of each connected line."""
    return cast("list[Points]", contourpy.contour_generator(x, y, values, line_type="Separate").lines(0))


@public
def score_landscape(tail: Tail, labels: Labels | None = None, *, grid: int = 80, progress: bool = True) -> Landscape:
    """Evaluate the tail on the plane of its activations' first two principal axes, and trace where each logit is zero.

    The grid reaches 5% beyond the activations on every side.

    Args:
        tail: A layer's activations, and the rest of the model.
        labels: The labels of the tail's examples, for the distance between the classes' means.
        grid: How many points each side of the grid has.
        progress: Whether to show a progress bar.

    Returns:
        The grid, each feature's `scores` and zero `contours` on it, and a `table`.

    Example:
        >>> landscape = lch.geometry.score_landscape(tail, {"basin": labels}, grid=20)
    """
    check_count("grid", grid, least=2)
    if grid > MOST_GRID:
        raise CentroidError(f"grid is at most {MOST_GRID} points a side, not {grid}.")
    activations = as_points(tail.activations, "The tail's activations")
    label_table = None if labels is None else as_labels(labels, len(activations), tail.names)
    axes = principal_axes(activations, 2)
    if len(axes) < 2:
        raise CentroidError(f"These activations vary along {len(axes)} axes, and a landscape needs a plane.")
    centre = activations.mean(axis=0)
    points = (activations - centre) @ axes.T
    margin = _MARGIN * np.ptp(points, axis=0)
    x, y = np.linspace(points.min(axis=0) - margin, points.max(axis=0) + margin, grid).T

    coordinates = grid_points(x, y)
    parts = np.array_split(coordinates, max(1, coordinates.size * len(centre) // _VALUES_AT_ONCE))
    logits = torch.cat([tail.logits_at(torch.from_numpy(centre + part @ axes), progress=progress) for part in parts])
    scores = dict(zip(tail.names, logits.T.double().reshape(-1, grid, grid).numpy(), strict=True))
    contours = {name: zero_lines(x, y, score) for name, score in scores.items()}

    table = pd.DataFrame([_contour_counts(scores[name], contours[name]) for name in scores], index=list(scores))
    if label_table is not None:
        table["class_mean_distance"] = [_class_mean_distance(points, label_table[name].to_numpy()) for name in scores]
    return Landscape(x, y, points, scores, contours, table)


def _contour_counts(score: Float[np.ndarray, "y x"], lines: list[Points]) -> dict[str, int]:
    """Return the length of a logit's zero contour on a grid, its number of lines, and the regions it cuts off."""
    # Cells that touch only at a corner count as connected, since a thin diagonal band is one region.
    with_corners = np.ones((3, 3))
    _, n_positive_regions = ndimage.label(score > 0, with_corners)
    _, n_negative_regions = ndimage.label(score <= 0, with_corners)
    return {
        "segments": sum(len(line) - 1 for line in lines),
        "components": len(lines),
        "regions": n_positive_regions + n_negative_regions,
    }


def _class_mean_distance(points: Points, is_positive: Bool[np.ndarray, " row"]) -> float:
    """Return the distance between the mean of the positive points and the mean of the negative ones."""
    return float(np.linalg.norm(points[is_positive].mean(axis=0) - points[~is_positive].mean(axis=0)))
