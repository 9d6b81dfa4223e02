"""`steer`: what the logits do as activations are pushed along the difference of a feature's two class means.

If a feature is linear, its logit rises steadily along that direction, and the other features' logits hardly move. If it
is nonlinear, the direction means little: its logit doesn't rise steadily, and others may move more.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float

from lch_lens.calls import public, warn
from lch_lens.data.distributed import Processes
from lch_lens.errors import CentroidError, check_count
from lch_lens.geometry.arrays import Labels, Points, Rows, as_labels, as_points
from lch_lens.geometry.tail import Tail
from lch_lens.targets.mean_difference import ClassSums, mean_difference

_LEAST_MEAN_DIFFERENCE = 1e-12
"""Two class means that are closer than this share of an activation's typical length differ only by rounding."""


@dataclass(frozen=True)
class Steering:
    """Each feature's steering curves, and a summary of them."""

    curves: dict[str, pd.DataFrame]
    """For each steered feature, a table with a row for each strength and a column for every feature's mean logit."""
    table: pd.DataFrame
    """A row for each feature. `monotonicity` is the share of steps at which its logit rises. `target_delta` is that
    logit's change from the lowest strength to the highest, and `off_target_delta` is the size of the largest such
    change in another feature's logit. `specificity` is the first change divided by the second."""


@public
def steer(
    tail: Tail, activations: Rows, labels: Labels, *, strength: float = 5.0, steps: int = 50, progress: bool = True
) -> Steering:
    """Add each feature's unit direction, times `-strength` to `strength`, to the tail's activations.

    Args:
        tail: A layer's activations, and the rest of the model.
        activations: Training activations. A feature's direction is the difference of its two classes' means in them.
        labels: The training activations' labels: a table, a mapping or an array, with a column for each feature.
        strength: The longest step, in the activations' units.
        steps: How many strengths to try.
        progress: Whether to show a progress bar.

    Returns:
        The logits' `curves`, and a `table` that sums them up.

    Example:
        >>> steering = lch.geometry.steer(tail, tail.activations, {"basin": labels})
    """
    check_count("steps", steps, least=2)
    if not 0 < strength < math.inf:
        raise CentroidError(f"strength must be above 0, not {strength!r}.")
    points = as_points(activations, "activations")
    label_table = as_labels(labels, len(points), tail.names)
    strengths = np.linspace(-strength, strength, steps)
    curves = {}
    with Processes().bar(steps * len(tail.names), "Steer", shown=progress, delay=2, unit=" steps") as bar:
        for name, is_positive in label_table.items():
            direction = _class_mean_direction(points, is_positive.to_numpy())
            if direction is None:
                warn(f"The two classes of {name!r} have one mean, so it can't be steered.")
                continue
            unit_step = torch.from_numpy(direction).to(tail.activations)
            mean_logits = []
            for multiple in strengths:
                logits = tail.logits(tail.activations + multiple * unit_step, progress=False)
                mean_logits.append(logits.double().mean(dim=0).numpy())
                bar.update()
            curves[name] = pd.DataFrame(mean_logits, index=pd.Index(strengths, name="strength"), columns=tail.names)
    summaries = {name: list(_summarise(curve, name)) for name, curve in curves.items()}
    table = pd.DataFrame.from_dict(summaries, orient="index", dtype=float, columns=list(_CurveSummary._fields))
    return Steering(curves, table.reindex(tail.names))


def _class_mean_direction(points: Points, is_positive: Bool[np.ndarray, " row"]) -> Float[np.ndarray, " d"] | None:
    """Return the direction to steer along: the unit vector from the negatives' mean to the positives', or None.

    None means that the two differ only by rounding.
    """
    positive, negative = (ClassSums.of(torch.from_numpy(points[rows])) for rows in (is_positive, ~is_positive))
    difference = mean_difference(positive, negative, _LEAST_MEAN_DIFFERENCE).numpy()
    return difference / np.linalg.norm(difference) if difference.any() else None


class _CurveSummary(NamedTuple):
    """One row of `Steering.table`, which describes the fields."""

    monotonicity: float
    target_delta: float
    off_target_delta: float
    specificity: float


def _summarise(curve: pd.DataFrame, steered: str) -> _CurveSummary:
    """Summarise mean logits by steering strength: how steadily and far the steered one rose, beside the others."""
    deltas = curve.iloc[-1] - curve.iloc[0]
    off_target_delta = deltas.drop(steered).abs().max()
    return _CurveSummary(
        monotonicity=(np.diff(curve[steered]) > 0).mean(),
        target_delta=deltas[steered],
        off_target_delta=off_target_delta,
        specificity=deltas[steered] / off_target_delta if off_target_delta else math.nan,
    )
