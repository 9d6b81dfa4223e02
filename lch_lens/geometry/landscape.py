"""Each feature's logit over a plane of activations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import contourpy
import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy import ndimage

from lch_lens.calls import public
from lch_lens.errors import CentroidError, check_count
from lch_lens.geometry.arrays import Points, as_labels, as_points, principal_axes
from lch_lens.geometry.tail import Tail

MOST_GRID = 1024


@dataclass(frozen=True)
class Landscape:
    """The plane of the activations' first two principal axes, through their mean."""

    x: Float[np.ndarray, " grid"]
    y: Float[np.ndarray, " grid"]
    points: Points
    """The activations, projected."""
    scores: dict[str, Float[np.ndarray, "y x"]]
    contours: dict[str, list[Points]]
    """The lines on which each score is zero."""
    table: pd.DataFrame
    """For each feature: the contour's `segments`, which measure its length in grid cells; its connected `components`;
    the `regions` into which it cuts the plane; and with labels, the distance between the classes' projected means."""


def zero_lines(x: np.ndarray, y: np.ndarray, values: Float[np.ndarray, "y x"]) -> list[Points]:
    """Return the connected lines on which values on a grid are zero."""
    lines: Any = contourpy.contour_generator(x, y, values, line_type="Separate").lines(0)
    return lines


@public
def score_landscape(tail: Tail, labels: Any = None, *, grid: int = 80) -> Landscape:
    """Evaluate the tail on a square grid that reaches 5% beyond its activations on every side.

    Args:
        tail: A layer's activations, and the rest of the model.
        labels: The activations' labels, for the distance between the classes' means.
        grid: How many points each side has.

    Returns:
        The grid, each feature's `scores` and zero `contours` on it, and a `table`.

    Example:
        >>> landscape = lch.geometry.score_landscape(tail, {"basin": labels}, grid=20)
    """
    check_count("grid", grid, least=2)
    if grid > MOST_GRID:
        raise CentroidError(f"grid is at most {MOST_GRID} points a side, not {grid}.")
    rows = as_points(tail.activations, "The tail's activations")
    truths = None if labels is None else as_labels(labels, len(rows), tail.names)
    axes, centre = principal_axes(rows, 2), rows.mean(axis=0)
    if len(axes) < 2:
        raise CentroidError(f"These activations vary along {len(axes)} axes, and a landscape needs a plane.")
    points = (rows - centre) @ axes.T
    margin = 0.05 * np.ptp(points, axis=0)
    x, y = np.linspace(points.min(axis=0) - margin, points.max(axis=0) + margin, grid).T
    plane = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
    parts = np.array_split(plane, max(1, plane.size * len(centre) // 2**24))
    logits = torch.cat([tail.logits_at(torch.from_numpy(centre + part @ axes)) for part in parts])
    scores = dict(zip(tail.names, logits.T.double().reshape(-1, grid, grid).numpy(), strict=True))
    contours, table = {name: zero_lines(x, y, score) for name, score in scores.items()}, {}
    for name, lines in contours.items():
        # Counted with corners, since a thin diagonal band is one region.
        regions = sum(ndimage.label(side, np.ones((3, 3)))[1] for side in (scores[name] > 0, scores[name] <= 0))
        table[name] = {"segments": sum(len(line) - 1 for line in lines), "components": len(lines), "regions": regions}
        if truths is not None:
            gap = points[truths[name]].mean(axis=0) - points[~truths[name]].mean(axis=0)
            table[name]["class_mean_distance"] = np.linalg.norm(gap)
    return Landscape(x, y, points, scores, contours, pd.DataFrame.from_dict(table, orient="index"))
