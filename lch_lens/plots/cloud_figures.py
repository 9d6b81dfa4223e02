"""Figures of point clouds, paths and linear regions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import qualitative

from lch_lens.calls import public
from lch_lens.errors import CentroidError
from lch_lens.geometry.relu import Regions
from lch_lens.plots.page import BLUE, ORANGE, label, styled
from lch_lens.probes.estimators import as_numbers

_COLOURS = [BLUE, ORANGE, *qualitative.Dark2[:1], *qualitative.Dark2[2:], *qualitative.Set2]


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
    names = np.asarray([""] * len(rows) if labels is None else getattr(labels, "tolist", lambda: labels)())
    if rows.ndim != 2 or rows.shape[1] not in (2, 3) or names.shape != (len(rows),):
        raise CentroidError("A cloud has rows of 2 or 3 numbers, as geometry.embed gives, and one label for each.")
    figure, kind = go.Figure(), go.Scatter if rows.shape[1] == 2 else go.Scatter3d
    for index, name in enumerate(np.unique(names)):
        marker = {"size": 4 if rows.shape[1] == 2 else 2.5, "color": _COLOURS[index % len(_COLOURS)], "opacity": 0.75}
        coordinates = dict(zip("xyz", rows[names == name].T, strict=False))
        figure.add_trace(kind(**coordinates, mode="markers", name=label(name), marker=marker))
    return styled(figure, title, "", "").update_layout(legend_itemsizing="constant")


def lines(parts: Sequence[np.ndarray], name: str, colour: str) -> go.Scatter:
    """Return several lines as one trace."""
    x, y = np.concatenate([np.empty((0, 2)), *(np.vstack([part, [np.nan] * 2]) for part in parts)]).T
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
    figure = go.Figure()
    for index, (name, table) in enumerate((paths if isinstance(paths, Mapping) else {"": paths}).items()):
        for kind, dash in (("centroids", "solid"), ("activations", "dot")):
            line = {"color": _COLOURS[index % len(_COLOURS)], "dash": dash}
            figure.add_scatter(
                x=table["t"], y=table[kind], name=label(f"{name} {kind}".strip()), mode="lines", line=line
            )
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
    shades = np.random.default_rng(0).random(regions.labels.max() + 1)[regions.labels]
    greys = [[0, "#fff"], [1, "#b8c0cc"]]
    figure = go.Figure(
        go.Heatmap(x=regions.x, y=regions.y, z=shades, colorscale=greys, showscale=False, hoverinfo="x+y")
    )
    for index, neurons in enumerate(regions.boundaries):
        parts = [line for own in neurons.values() for line in own]
        figure.add_trace(lines(parts, f"layer {index}", _COLOURS[index % len(_COLOURS)]))
    figure.update_xaxes(range=regions.x[[0, -1]], constrain="domain")
    figure.update_yaxes(range=regions.y[[0, -1]], constrain="domain", scaleanchor="x")
    return styled(figure, f"{regions.labels.max() + 1:,} regions on this grid", "", "")
