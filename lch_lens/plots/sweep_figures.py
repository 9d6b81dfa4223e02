"""Figures of a neuron sweep."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from lch_lens.attribution import Attribution
from lch_lens.attribution.sweep_summary import aim_phrase
from lch_lens.calls import public
from lch_lens.errors import CentroidError
from lch_lens.plots.page import BLUE, ORANGE, label, styled

_MOST_LABELLED_POSITIONS = 80


@public
def layer_scatter(result: Attribution, layer: int | None = None, *, n_labelled: int = 5) -> go.Figure:
    """Plot each neuron's score in one layer. A hollow marker is an estimate, and a filled one is exact.

    Args:
        result: What `neuron_attribution` returned.
        layer: The layer's number. Defaults to the layer with the highest score.
        n_labelled: How many of the top neurons to name.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.layer_scatter(sweep, 6)
    """
    if layer is None:
        layer = int(result.top(1)["layer"][0])
    table = result.to_frame(layer)
    is_top = table["rank"].rank(method="first") <= n_labelled
    figure = go.Figure([_neuron_markers(table[~is_top], BLUE), _neuron_markers(table[is_top], ORANGE, labelled=True)])
    return styled(figure, f"Layer {table['layer'][0]}", "neuron", "score")


def _neuron_markers(neurons: pd.DataFrame, colour: str, *, labelled: bool = False) -> go.Scatter:
    """Return a marker for each row of a sweep's table. `labelled` markers are larger, and show the neuron's number."""
    symbols = neurons["exact"].map({True: "circle", False: "circle-open"})
    notes = [_hover_note(neuron) for neuron in neurons.to_dict("records")]
    return go.Scatter(
        x=neurons["neuron"],
        y=neurons["score"],
        mode="markers+text" if labelled else "markers",
        text=neurons["neuron"].astype(str) if labelled else None,
        textposition="middle right",
        cliponaxis=False,
        marker={"color": colour, "size": 8 if labelled else 4, "symbol": symbols},
        customdata=list(zip(neurons["rank"], notes, strict=True)),
        hovertemplate="neuron %{x}<br>score %{y:.4g}<br>rank %{customdata[0]}%{customdata[1]}<extra></extra>",
        showlegend=False,
    )


def _hover_note(neuron: Mapping[str, Any]) -> str:
    """Return the last lines of a neuron's tooltip: whether its score is an estimate, its error, and its top token."""
    note = "" if neuron["exact"] else "<br>estimated by the screen"
    if pd.notna(neuron["stderr"]):
        note += f"<br>standard error {neuron['stderr']:.2g}"
    if "token" in neuron:
        note += f"<br>highest at {label(neuron['token'])}"
    return note


@public
def position_map(result: Attribution) -> go.Figure:
    """Plot the highest score at each layer and position, from a sweep with `keep="position"`.

    Args:
        result: What `neuron_attribution` returned.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.position_map(sweep)
    """
    top_scores, top_neurons = top_by_position(result)
    tokens = result.settings.tokens
    names = [label(position if tokens is None else tokens[position]) for position in top_scores.columns]
    heatmap = go.Heatmap(
        z=top_scores.to_numpy(),
        x=list(range(len(names))),
        y=[str(layer) for layer in top_scores.index],
        text=[names] * len(top_scores),
        customdata=top_neurons.to_numpy(),
        colorscale="Blues",
        zmin=0,
        colorbar={"title": "top score"},
        hovertemplate="layer %{y}, at %{text}<br>neuron %{customdata}: %{z:.4g}<extra></extra>",
    )
    figure = styled(go.Figure(heatmap), map_title(result), "position", "layer")
    figure.update_yaxes(type="category")
    if len(names) <= _MOST_LABELLED_POSITIONS:
        figure.update_xaxes(tickvals=list(range(len(names))), ticktext=names, automargin=True)
    return figure


def top_by_position(result: Attribution) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the highest scores and the neurons that have them, each with a row for a layer and a column a position."""
    if result.settings.keep != "position":
        raise CentroidError('The map needs each position\'s scores. Sweep with pos=None, keep="position".')
    # Each layer's table has a row for each position that was scored, and a column for each neuron.
    scores_by_layer = {layer: result.kept(layer).dropna(how="all") for layer in result}
    top_scores = pd.DataFrame({layer: scores.max(axis=1) for layer, scores in scores_by_layer.items()}).T
    top_neurons = pd.DataFrame({layer: scores.idxmax(axis=1) for layer, scores in scores_by_layer.items()}).T
    return top_scores, top_neurons


def map_title(result: Attribution) -> str:
    """Return the title of the map of layers and positions, with any aim, which is the same at every position."""
    aim = aim_phrase(result)
    if not aim:
        return "The top score at each layer and position"
    return f"Each position's top score for its own next token, aimed at {aim}"
