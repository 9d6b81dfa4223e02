"""What the analyses take: rows of numbers, and binary labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.decomposition import PCA

from lch_lens.errors import CentroidError, DataError
from lch_lens.probes.estimators import as_array, as_numbers
from lch_lens.probes.labels import Classes

Points = Float[np.ndarray, "row d"]


def as_points(values: Any, name: str, *, least: int = 2) -> Points:
    """Return a tensor or array in float64, with each row flattened."""
    points = as_numbers(values, name)
    if points.ndim < 2 or len(points) < least or not points.size:
        raise CentroidError(f"{name} must have at least {least} rows, as [rows, ...], not shape {points.shape}.")
    if not np.isfinite(points).all():
        raise CentroidError(f"{name} holds NaN or infinity. Leave out those rows.")
    return points.reshape(len(points), -1)


def unit_rows(points: Points) -> Points:
    """Return the rows that aren't zero, at length one."""
    lengths = np.linalg.norm(points, axis=1)
    return points[lengths > 0] / lengths[lengths > 0, None]


def principal_axes(points: Points, count: int) -> Float[np.ndarray, "axis d"]:
    """Return up to `count` principal axes: those along which the rows vary by more than float32's rounding."""
    if len(points) < 2 or not np.ptp(points, axis=0).any():
        return points[:0]
    is_small = min(points.shape) <= 1024
    pca = PCA(min(count, *points.shape), svd_solver="full" if is_small else "randomized", random_state=0).fit(points)
    return pca.components_[pca.explained_variance_ > 1e-11 * np.square(points).sum(axis=1).mean()]


def as_labels(labels: Any, count: int, names: Sequence[str] | None = None) -> pd.DataFrame:
    """Return a column of booleans for each feature, from a table, a mapping, or a `[rows]` or `[rows, features]` array.

    Args:
        names: The features. They pick the columns of a table, and name those of an array.
    """
    if isinstance(labels, Mapping | pd.DataFrame):
        columns = {str(name): np.asarray(as_array(column), dtype=object) for name, column in labels.items()}
    else:
        array = np.asarray(as_array(labels), dtype=object)
        listed = list(array.reshape(len(array), -1).T)
        if names is not None and len(names) != len(listed):
            raise DataError(f"There are labels for {len(listed)} features, but logits for {len(names)}: {list(names)}.")
        columns = dict(zip(names or map(str, range(len(listed))), listed, strict=True))
    table = {}
    for name in names or columns:
        if name not in columns or len(columns[name]) != count:
            raise DataError(f"There are {count} inputs, and {len(columns.get(name, ()))} labels for {name!r}.")
        where, values = f"the feature {name!r}", columns[name].tolist()
        table[name] = Classes.of(values, where).codes(values, where)
    return pd.DataFrame(table)
