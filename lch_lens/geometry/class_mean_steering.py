"""What the logits do as activations are pushed along each feature's class-mean direction."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from lch_lens.calls import public, warn
from lch_lens.data.distributed import Processes
from lch_lens.errors import CentroidError, check_count
from lch_lens.geometry.arrays import as_labels, as_points
from lch_lens.geometry.tail import Tail


@dataclass(frozen=True)
class Steering:
    """Steering curves, and what they amount to."""

    curves: dict[str, pd.DataFrame]
    """For each feature that is steered: every feature's mean logit, by strength."""
    table: pd.DataFrame
    """For each feature: the share of steps at which its logit rises; that logit's change from end to end; the largest
    change of another; and the ratio of those two."""


@public
def steer(
    tail: Tail, activations: Any, labels: Any, *, strength: float = 5.0, steps: int = 50, progress: bool = True
) -> Steering:
    """Add each feature's unit direction, times `-strength` to `strength`, to the tail's own activations.

    Args:
        tail: A layer's activations, and the rest of the model.
        activations: Training activations. A direction is the difference of their two classes' means.
        labels: Theirs: a table, a mapping or an array, with a column for each of the tail's features.
        strength: The longest step, in the activations' own units.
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
    points, alphas, curves, table = (
        as_points(activations, "activations"),
        np.linspace(-strength, strength, steps),
        {},
        {},
    )
    truths = as_labels(labels, len(points), tail.names)
    with Processes().bar(steps * len(tail.names), "Steer", shown=progress, delay=2, unit=" steps") as bar:
        for name, truth in truths.items():
            difference = points[truth].mean(axis=0) - points[~truth].mean(axis=0)
            if not (length := np.linalg.norm(difference)) > 1e-12 * np.abs(points).max():
                warn(f"The two classes of {name!r} have one mean, so it can't be steered.")
                continue
            direction, means = torch.from_numpy(difference / length).to(tail.activations), []
            for alpha in alphas:
                means.append(tail.logits(tail.activations + alpha * direction).double().mean(dim=0).numpy())
                bar.update()
            curve = curves[name] = pd.DataFrame(means, pd.Index(alphas, name="strength"), tail.names)
            changes = curve.iloc[-1] - curve.iloc[0]
            other = changes.drop(name).abs().max()
            ratio = changes[name] / other if other else math.nan
            table[name] = [(np.diff(curve[name]) > 0).mean(), changes[name], other, ratio]
    columns = ["monotonicity", "target_delta", "off_target_delta", "specificity"]
    return Steering(curves, pd.DataFrame.from_dict(table, "index", float, columns).reindex(tail.names))
