"""Figures of a neuron sweep."""

from __future__ import annotations

import html
import os
from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from lch_lens.attribution import Attribution
from lch_lens.attribution.sweep_summary import (
    ablation_phrase,
    controls_summary,
    positions_phrase,
    rows_to_show,
    sweep_summary,
)
from lch_lens.calls import public
from lch_lens.errors import CentroidError
from lch_lens.plots.page import BLUE, GREY, ORANGE, Html, Section, as_markup, folded, label, styled, write_page

_ABOUT_SCORES = (
    "A centroid stands for the linear map that a layer applies to a token. A neuron's score is how far removing it "
    "moves the centroid, as a share of the centroid's length. It has no sign, so it doesn't say whether the neuron "
    "helps an answer. Each layer has its own centroid, so layers aren't on one scale."
)
_MOST_LABELLED_POSITIONS = 80
_MOST_LAYER_SCATTERS = 4
_UNLISTED_SETTINGS = ("tokens", "keep", "n_layers")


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
    if result.settings.keep != "position":
        raise CentroidError('The map needs each position\'s scores. Sweep with pos=None, keep="position".')
    # Each layer's table has a row for each position that was scored, and a column for each neuron.
    scores_by_layer = {layer: result.kept(layer).dropna(how="all") for layer in result}
    top_scores = pd.DataFrame({layer: scores.max(axis=1) for layer, scores in scores_by_layer.items()}).T
    top_neurons = pd.DataFrame({layer: scores.idxmax(axis=1) for layer, scores in scores_by_layer.items()}).T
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
    title = "The top neuron at each layer and position"
    if result.settings.readout == "aimed":
        title += ", aimed at that position's own next token"
    figure = styled(go.Figure(heatmap), title, "position", "layer")
    figure.update_yaxes(type="category")
    if len(names) <= _MOST_LABELLED_POSITIONS:
        figure.update_xaxes(tickvals=list(range(len(names))), ticktext=names, automargin=True)
    return figure


def _ablation_bars(interventions: pd.DataFrame) -> go.Figure:
    """Plot the change that ablating each top neuron makes, over a band from the random neurons' least to their most."""
    chosen = interventions[~interventions["control"]]
    controls = interventions[interventions["control"]]
    names = [
        f"layer {layer}<br>neuron {neuron}" for layer, neuron in zip(chosen["layer"], chosen["neuron"], strict=True)
    ]
    errors = {"array": chosen["stderr"].fillna(0), "width": 0}
    figure = go.Figure(go.Bar(x=names, y=chosen["change"], error_y=errors, name="the top neurons", marker_color=BLUE))
    if len(controls):
        figure.add_hrect(
            controls["change"].min(),
            controls["change"].max(),
            fillcolor=GREY,
            opacity=0.3,
            line_width=0,
            name="the range of random neurons, as a control",
            showlegend=True,
        )
    figure = styled(figure, "", "in order of score", "change").update_xaxes(type="category")
    return figure.update_layout(
        height=340, margin={"t": 30, "l": 50, "r": 10}, legend={"orientation": "h", "y": 1, "yanchor": "bottom"}
    )


@public
def write_sweep_page(
    path: str | os.PathLike[str],
    result: Attribution,
    *,
    n: int = 20,
    positions: Attribution | None = None,
    interventions: pd.DataFrame | None = None,
) -> None:
    """Write one self-contained page: the top neurons, what ablating them does, the map, and the layers' scatters.

    Args:
        path: The file to write.
        result: What `neuron_attribution` returned.
        n: How many of the top neurons to list.
        positions: The sweep that the map is drawn from. Defaults to `result`, if it kept its positions.
        interventions: A table from `intervene`, to show too.

    Example:
        >>> lch.plots.write_sweep_page("sweep.html", sweep)
    """
    settings = result.settings
    top = result.top(n)
    sections: list[Section] = [("", Html(f'<p class="lead">{html.escape(sweep_summary(result, interventions))}</p>'))]
    if settings.tokens:
        sections.append(("", f"Prompt: {''.join(settings.tokens)}"))
    sections += [("", _ABOUT_SCORES), ("The top neurons", top.dropna(axis="columns", how="all"))]
    if interventions is not None:
        ablated = ablation_phrase(interventions).replace("their means", "its mean")
        sections.append((f"What changes when each is {ablated}", _ablation_bars(interventions)))
        sections.append(("", controls_summary(interventions)))
    if positions is not None or settings.keep == "position":
        note = (
            f"The scores above are {positions_phrase(result)}. This map has each token's own, so its darkest cell can "
            "be another neuron's, at another token."
        )
        sections += [("Layers and positions", note), ("", position_map(result if positions is None else positions))]
    for layer in top["layer"].unique()[:_MOST_LAYER_SCATTERS]:
        sections.append((f"Layer {layer}", layer_scatter(result, layer)))
    if interventions is not None:
        sections.append(("", folded("The ablations", as_markup(rows_to_show(interventions)))))
    sections.append(("", folded("Settings", as_markup(_settings_text(result)))))
    write_page(path, f"Neuron sweep of {settings.model}", sections)


def _settings_text(result: Attribution) -> str:
    """Return a sweep's recorded settings on one line for its page, less the unset and the `_UNLISTED_SETTINGS`."""
    settings = vars(result.settings).items()
    return ", ".join(
        f"{name} = {value!r}" for name, value in settings if name not in _UNLISTED_SETTINGS and value is not None
    )
