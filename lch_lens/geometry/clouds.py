"""The shape of a set of centroids, or of any other rows, seen as a cloud of points."""

from __future__ import annotations

from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_matrix
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors

from lch_lens.calls import public
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.geometry.arrays import Points, Rows, as_points, principal_axes

_MOST_TSNE_ROWS = 20_000
_TSNE_INPUT_DIMS = 50
"""t-SNE is given the rows along this many principal axes, which is faster and leaves out noise."""
_TSNE_PERPLEXITY = 30
_LEAST_SPREAD = 1e-12
"""Rows whose centred sum of squares is below this share of the uncentred one are a single point, but for rounding."""


@public
def embed(centroids: Rows, method: Literal["pca", "tsne"] = "pca", *, dims: int = 2, seed: int = 0) -> Points:
    """Return the rows in two or three dimensions, for `plots.cloud`. t-SNE takes at most 20,000 rows.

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
    if method == "tsne" and len(points) > _MOST_TSNE_ROWS:
        raise CentroidError(f"t-SNE takes at most {_MOST_TSNE_ROWS:,} rows here, not {len(points):,}. Pass a sample.")
    axes = principal_axes(points, dims if method == "pca" else _TSNE_INPUT_DIMS)
    projected = (points - points.mean(axis=0)) @ axes.T
    # If the rows vary along fewer axes than `dims`, the missing coordinates are zero.
    projected = np.pad(projected, [(0, 0), (0, max(0, dims - len(axes)))])
    if method == "pca" or not len(axes):
        return projected
    perplexity = min(_TSNE_PERPLEXITY, (len(points) - 1) / 3)  # t-SNE looks at three times as many neighbours.
    return TSNE(dims, perplexity=perplexity, random_state=seed).fit_transform(projected)


def _spectrum(centroids: Rows) -> Float[np.ndarray, " axis"]:
    """Return the centred rows' sum of squares along each principal axis, largest first.

    These are the covariance's eigenvalues, up to a common factor. The result is empty if the rows are all one point.
    """
    points = as_points(centroids, "centroids")
    centred = points - points.mean(axis=0)
    # Both products have the same nonzero eigenvalues, so the smaller one is taken.
    n_rows, n_dims = points.shape
    gram = centred @ centred.T if n_rows < n_dims else centred.T @ centred
    eigenvalues = np.linalg.eigvalsh(gram)[::-1]
    if eigenvalues.sum() > _LEAST_SPREAD * np.square(points).sum():
        return eigenvalues.clip(min=0)
    return eigenvalues[:0]


@public
def flatness(centroids: Rows, dims: int = 1) -> float:
    """Return the share of the rows' variance that lies within their best affine subspace of `dims` dimensions.

    Args:
        centroids: Any rows, as a tensor or an array. The first axis counts them, and the others are flattened.
        dims: The subspace's dimension.

    Returns:
        A share, from 0 to 1. With `dims=1`, 1 means that the rows lie on a straight line.

    Example:
        >>> lch.geometry.flatness(rows, dims=2)
    """
    check_count("dims", dims)
    spectrum = _spectrum(centroids)
    if not len(spectrum):
        return 1.0
    return float(spectrum[:dims].sum() / spectrum.sum())


@public
def effective_dimension(centroids: Rows) -> float:
    """Return how many dimensions the rows fill: the participation ratio `(Σλ)² / Σλ²` of the covariance's eigenvalues.

    Args:
        centroids: Any rows, as a tensor or an array. The first axis counts them, and the others are flattened.

    Returns:
        A number below the count of the rows. It is 0 if they are all one point.

    Example:
        >>> lch.geometry.effective_dimension(rows)
    """
    spectrum = _spectrum(centroids)
    if not len(spectrum):
        return 0.0
    return float(spectrum.sum() ** 2 / np.square(spectrum).sum())


@public
def alignment(centroids: Rows, other: Rows, *, k: int = 10, centre: bool = True) -> float:
    """Return how alike two representations of the same examples are, by the neighbours that they give each example.

    That is the mean share of an example's `k` nearest neighbours, by cosine, that are the same in both sets. The two
    may differ in width. Unrelated sets give about `k / (rows - 1)`.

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
    first = as_points(centroids, "centroids", least=k + 2)
    second = as_points(other, "other", least=k + 2)
    if len(first) != len(second):
        raise CentroidError(f"The sets have {len(first)} and {len(second)} rows. Give a row of each for every input.")
    if any(len(np.unique(points, axis=0)) <= k + 1 for points in (first, second)):
        raise CentroidError(f"One set has no more than {k + 1} different rows, so its neighbours are ties. Lower k.")
    first_neighbours = _neighbour_graph(first, k, centre)
    shared_neighbours = first_neighbours.multiply(_neighbour_graph(second, k, centre))
    return float(shared_neighbours.sum() / first_neighbours.sum())


def _neighbour_graph(points: Points, k: int, centre: bool) -> csr_matrix:
    """Return a sparse matrix with a 1 at `[i, j]` if row `j` is among the `k` other rows nearest to `i`, by cosine."""
    if centre:
        points = points - points.mean(axis=0)
    return NearestNeighbors(n_neighbors=k, metric="cosine").fit(points).kneighbors_graph()
