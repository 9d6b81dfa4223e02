"""The shape of a set of centroids, or of any other rows."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from jaxtyping import Float
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors

from lch_lens.calls import public
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.geometry.arrays import Points, as_points, principal_axes

MOST_TSNE = 20_000


@public
def embed(centroids: Any, method: Literal["pca", "tsne"] = "pca", *, dims: int = 2, seed: int = 0) -> Points:
    """Return the rows in two or three dimensions, for `plots.cloud`. t-SNE takes at most 20,000.

    Args:
        centroids: Any rows, as a tensor or an array. The first axis counts them, and the others are flattened.
        method: "pca" or "tsne".
        dims: 2 or 3.
        seed: Seeds all that is random. The global generator is left alone.

    Returns:
        An array, `[row, dims]`.

    Example:
        >>> points = lch.geometry.embed(rows, "pca")
    """
    check_choice("method", method, ("pca", "tsne"))
    check_choice("dims", dims, (2, 3))
    points = as_points(centroids, "centroids", least=dims + 2)
    if method == "tsne" and len(points) > MOST_TSNE:
        raise CentroidError(f"t-SNE takes at most {MOST_TSNE:,} rows here, not {len(points):,}. Pass a sample.")
    axes = principal_axes(points, dims if method == "pca" else 50)
    projected = np.pad((points - points.mean(axis=0)) @ axes.T, [(0, 0), (0, max(0, dims - len(axes)))])
    if method == "pca" or not len(axes):
        return projected
    return TSNE(dims, perplexity=min(30, (len(points) - 1) / 3), random_state=seed).fit_transform(projected)


def _variances(centroids: Any) -> Float[np.ndarray, " axis"]:
    """Return the sums of squares along the principal axes, largest first; none if the rows are one point."""
    points = as_points(centroids, "centroids")
    centred = points - points.mean(axis=0)
    values = np.linalg.eigvalsh(centred @ centred.T if len(points) < points.shape[1] else centred.T @ centred)[::-1]
    return values.clip(min=0) if values.sum() > 1e-12 * np.square(points).sum() else values[:0]


@public
def flatness(centroids: Any, dims: int = 1) -> float:
    """Return the share of the rows' variance within their best affine subspace. With `dims=1`, 1 is a straight line.

    Args:
        centroids: Any rows, as a tensor or an array. The first axis counts them, and the others are flattened.
        dims: The subspace's dimension.

    Returns:
        A share, from 0 to 1.

    Example:
        >>> lch.geometry.flatness(rows, dims=2)
    """
    check_count("dims", dims)
    variances = _variances(centroids)
    return float(variances[:dims].sum() / variances.sum()) if len(variances) else 1.0


@public
def effective_dimension(centroids: Any) -> float:
    """Return the participation ratio of the covariance's eigenvalues, `(Σλ)² / Σλ²`; 0 if the rows are one point.

    Args:
        centroids: Any rows, as a tensor or an array. The first axis counts them, and the others are flattened.

    Returns:
        A number below the count of the rows.

    Example:
        >>> lch.geometry.effective_dimension(rows)
    """
    variances = _variances(centroids)
    return float(variances.sum() ** 2 / np.square(variances).sum()) if len(variances) else 0.0


@public
def alignment(centroids: Any, other: Any, *, k: int = 10, centre: bool = True) -> float:
    """Return the mean share of a row's `k` nearest neighbours, by cosine, that its pair in the other set has too.

    The two may differ in width. Unrelated sets give about `k / (rows - 1)`.

    Args:
        centroids: Any rows, as a tensor or an array. The first axis counts them, and the others are flattened.
        other: As many rows, of the same examples in the same order.
        k: How many neighbours each row has.
        centre: Subtract each set's mean first. Most of a centroid's length is often a constant.

    Returns:
        A share, from 0 to 1.

    Example:
        >>> lch.geometry.alignment(rows, rows.tanh(), k=5)
    """
    check_count("k", k)
    sets = [as_points(rows, name, least=k + 2) for rows, name in ((centroids, "centroids"), (other, "other"))]
    if len(sets[0]) != len(sets[1]):
        raise CentroidError(
            f"The sets have {len(sets[0])} and {len(sets[1])} rows. Give a row of each for every input."
        )
    if any(len(np.unique(rows, axis=0)) <= k + 1 for rows in sets):
        raise CentroidError(f"One set has no more than {k + 1} different rows, so its neighbours are ties. Lower k.")
    search = NearestNeighbors(n_neighbors=k, metric="cosine")
    first, second = (search.fit(rows - centre * rows.mean(axis=0)).kneighbors_graph() for rows in sets)
    return float(first.multiply(second).sum() / first.sum())
