"""Figures of point clouds, paths and linear regions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.colors import qualitative

from lch_lens.calls import public
from lch_lens.errors import CentroidError
from lch_lens.geometry.relu import Regions
from lch_lens.plots.page import BLUE, ORANGE, label, styled
from lch_lens.probes.estimators import as_numbers

_COLOURS = [BLUE, ORANGE, *qualitative.Dark2[:1], *qualitative.Dark2[2:], *qualitative.Set2]
"""Dark2's second colour is left out, being too like our orange."""


def series_colour(number: int) -> str:
    """Return the colour of a figure's nth series. The colours repeat once they run out."""
    return _COLOURS[number % len(_COLOURS)]


@public
def cloud(points: Any, labels: Any = None, *, title: str = "") -> go.Figure:
    """Plot rows of two or three numbers, as `geometry.embed` gives them, with a colour for each label.

    Args:
        points: `[row, 2]` or `[row, 3]`.
        labels: One for each row.
        title: The figure's title.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.cloud(lch.geometry.embed(rows), labels)
    """
    rows = np.atleast_1d(as_numbers(points, "points"))
    if labels is None:
        labels = [""] * len(rows)
    row_labels = np.asarray(labels.tolist() if hasattr(labels, "tolist") else labels)  # A tensor may be on a GPU.
    if rows.ndim != 2 or rows.shape[1] not in (2, 3) or row_labels.shape != (len(rows),):
        raise CentroidError("A cloud has rows of 2 or 3 numbers, as geometry.embed gives, and one label for each.")
    is_flat = rows.shape[1] == 2
    scatter = go.Scatter if is_flat else go.Scatter3d
    figure = go.Figure()
    for number, name in enumerate(np.unique(row_labels)):
        marker = {"size": 4 if is_flat else 2.5, "color": series_colour(number), "opacity": 0.75}
        coordinates = dict(zip("xyz", rows[row_labels == name].T, strict=False))
        figure.add_trace(scatter(**coordinates, mode="markers", name=label(name), marker=marker))
    return styled(figure, title, "", "").update_layout(legend_itemsizing="constant")


def polylines_trace(polylines: Sequence[Float[np.ndarray, "point 2"]], name: str, colour: str) -> go.Scatter:
    """Return separate lines as one plotly trace, which has one entry in the legend. A row of NaN lifts the pen."""
    pen_lift = [np.nan, np.nan]
    pieces = [np.vstack([polyline, pen_lift]) for polyline in polylines]
    x, y = np.concatenate([np.empty((0, 2)), *pieces]).T
    return go.Scatter(x=x, y=y, mode="lines", name=name, line={"color": colour, "width": 1.2}, hoverinfo="name")


@public
def path_dimensions(paths: pd.DataFrame | Mapping[str, pd.DataFrame]) -> go.Figure:
    """Plot a table from `dimension_along_path`, or several by name. Activations are dotted.

    Args:
        paths: One table, or a mapping from names to tables.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.path_dimensions(lch.geometry.dimension_along_path(net, rows[0], rows[1]))
    """
    tables = paths if isinstance(paths, Mapping) else {"": paths}
    figure = go.Figure()
    for number, (name, table) in enumerate(tables.items()):
        for column, dash in (("centroids", "solid"), ("activations", "dot")):
            legend = label(f"{name} {column}".strip())
            line = {"color": series_colour(number), "dash": dash}
            figure.add_scatter(x=table["t"], y=table[column], name=legend, mode="lines", line=line)
    return styled(figure, "", "share of the way", "effective dimension")


@public
def regions(regions: Regions) -> go.Figure:
    """Plot a ReLU network's regions in shades of grey, and each layer's neuron boundaries in a colour.

    Args:
        regions: What `geometry.relu_regions` returned.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.regions(lch.geometry.relu_regions(net, plane=list(rows[:3]), grid=50))
    """
    n_regions = regions.labels.max() + 1
    # Neighbouring regions have close numbers, so random shades tell them apart better than the numbers would.
    shade_of_region = np.random.default_rng(0).random(n_regions)
    greys = [[0, "#fff"], [1, "#b8c0cc"]]
    figure = go.Figure()
    figure.add_heatmap(
        x=regions.x, y=regions.y, z=shade_of_region[regions.labels], colorscale=greys, showscale=False, hoverinfo="x+y"
    )
    for layer, boundaries_by_neuron in enumerate(regions.boundaries):
        polylines = [polyline for boundary in boundaries_by_neuron.values() for polyline in boundary]
        figure.add_trace(polylines_trace(polylines, f"layer {layer}", series_colour(layer)))
    figure.update_xaxes(range=regions.x[[0, -1]], constrain="domain")
    figure.update_yaxes(range=regions.y[[0, -1]], constrain="domain", scaleanchor="x")
    return styled(figure, f"{n_regions:,} regions on this grid", "", "")
