"""What the geometry analyses take, as NumPy and pandas hold it: rows of numbers, and labels of two classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.decomposition import PCA
from torch import Tensor

from lch_lens.errors import CentroidError, DataError
from lch_lens.probes.estimators import as_array, as_numbers
from lch_lens.probes.labels import Classes

Rows: TypeAlias = Tensor | ArrayLike | Sequence[Any]
"""Rows as a user gives them. The first axis counts them."""
Labels: TypeAlias = pd.DataFrame | Mapping[Any, Rows] | Rows
"""Labels as a user gives them: a column for each feature, by name or in order."""
Points = Float[np.ndarray, "row d"]
"""Rows that have been checked and flattened, in float64."""

_MOST_FOR_EXACT_SVD = 1024
"""If both sides of a matrix are longer than this, its principal axes come from a randomised SVD, which is faster."""
_LEAST_VARIANCE = 1e-11
"""An axis whose variance is below this share of the rows' mean squared length shows only float32's rounding."""


def as_points(values: Rows, name: str, *, least: int = 2) -> Points:
    """Return a user's rows in float64, each flattened. Refuse NaN, infinity, and fewer than `least` rows.

    `name` is what error messages call the values.
    """
    points = as_numbers(values, name)
    if points.ndim < 2 or len(points) < least or not points.size:
        raise CentroidError(f"{name} must have at least {least} rows, as [rows, ...], not shape {points.shape}.")
    if not np.isfinite(points).all():
        raise CentroidError(f"{name} holds NaN or infinity. Leave out those rows.")
    return points.reshape(len(points), -1)


def unit_rows(points: Points) -> Points:
    """Return the rows scaled to length one. Rows of zeros have no direction, and are left out."""
    lengths = np.linalg.norm(points, axis=1)
    is_nonzero = lengths > 0
    return points[is_nonzero] / lengths[is_nonzero, None]


def principal_axes(points: Points, count: int) -> Float[np.ndarray, "axis d"]:
    """Return the first `count` principal axes of the centred rows, less any along which they vary only by rounding.

    So there may be fewer than `count`, and there are none if the rows are all the same.
    """
    if len(points) < 2 or not np.ptp(points, axis=0).any():
        return points[:0]
    solver = "full" if min(points.shape) <= _MOST_FOR_EXACT_SVD else "randomized"
    pca = PCA(min(count, *points.shape), svd_solver=solver, random_state=0).fit(points)
    mean_squared_length = np.square(points).sum(axis=1).mean()
    return pca.components_[pca.explained_variance_ > _LEAST_VARIANCE * mean_squared_length]


def as_labels(labels: Labels, n_rows: int, names: Sequence[str] | None = None) -> pd.DataFrame:
    """Return a table with a column for each feature, which is True for the feature's positive class.

    Args:
        labels: A table, a mapping, or an array of `[rows]` or `[rows, features]`. Each feature must have two classes.
        n_rows: How many inputs there are. Each feature must have a label for each.
        names: The features. They pick the columns of a table, and name those of an array.
    """
    columns = _label_columns(labels, names)
    table = {}
    for name in names or columns:
        if name not in columns or len(columns[name]) != n_rows:
            raise DataError(f"There are {n_rows} inputs, and {len(columns.get(name, ()))} labels for {name!r}.")
        values = columns[name].tolist()
        where = f"the feature {name!r}"
        table[name] = Classes.of(values, where).is_positive(values, where)
    return pd.DataFrame(table)


def _label_columns(labels: Labels, names: Sequence[str] | None) -> dict[str, np.ndarray]:
    """Split labels into a column for each feature. An array's columns get `names` in order, or else their numbers."""
    if isinstance(labels, Mapping | pd.DataFrame):
        return {str(name): np.asarray(as_array(column), dtype=object) for name, column in labels.items()}
    array = np.asarray(as_array(labels), dtype=object)
    columns = list(array.reshape(len(array), -1).T)
    if names is None:
        return {str(number): column for number, column in enumerate(columns)}
    if len(names) != len(columns):
        raise DataError(f"There are labels for {len(columns)} features, but logits for {len(names)}: {list(names)}.")
    return dict(zip(names, columns, strict=True))
