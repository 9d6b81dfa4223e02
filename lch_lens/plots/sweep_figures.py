"""Figures of a neuron sweep."""

from __future__ import annotations

import html
import os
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
from lch_lens.plots.page import BLUE, GREY, ORANGE, Html, as_markup, folded, label, styled, write_page

_SCORES = (
    "A centroid stands for the linear map that a layer applies to a token. A neuron's score is how far removing it "
    "moves the centroid, as a share of the centroid's length. It has no sign, so it doesn't say whether the neuron "
    "helps an answer. Each layer has its own centroid, so layers aren't on one scale."
)


@public
def layer_scatter(result: Attribution, layer: int | None = None, *, n_labelled: int = 5) -> go.Figure:
    """Plot each neuron's score in a layer; left out, the layer with the highest score. Estimates are hollow.

    Args:
        result: What `neuron_attribution` returned.
        layer: The layer's number.
        n_labelled: How many of the top neurons to name.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.layer_scatter(sweep, 6)
    """
    layer = int(result.top(1)["layer"][0]) if layer is None else layer
    table = result.to_frame(layer)
    hover = "neuron %{x}<br>score %{y:.4g}<br>rank %{customdata[0]}%{customdata[1]}<extra></extra>"
    notes = table["exact"].map({True: "", False: "<br>estimated by the screen"})
    notes += table["stderr"].map(lambda error: "" if pd.isna(error) else f"<br>standard error {error:.2g}")
    if "token" in table:
        notes += "<br>highest at " + table["token"].map(label)
    is_top = table["rank"].rank(method="first") <= n_labelled
    figure = go.Figure()
    for rows, colour, mode in ((~is_top, BLUE, "markers"), (is_top, ORANGE, "markers+text")):
        part = table[rows]
        symbols = part["exact"].map({True: "circle", False: "circle-open"})
        figure.add_scatter(
            x=part["neuron"],
            y=part["score"],
            mode=mode,
            text=part["neuron"].astype(str) if "text" in mode else None,
            textposition="middle right",
            cliponaxis=False,
            marker={"color": colour, "size": 8 if "text" in mode else 4, "symbol": symbols},
            customdata=list(zip(part["rank"], notes[rows], strict=True)),
            hovertemplate=hover,
            showlegend=False,
        )
    return styled(figure, f"Layer {table['layer'][0]}", "neuron", "score")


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
    kept = {layer: result.kept(layer).dropna(how="all") for layer in result}
    best = pd.DataFrame({layer: table.max(axis=1) for layer, table in kept.items()}).T
    neurons = pd.DataFrame({layer: table.idxmax(axis=1) for layer, table in kept.items()}).T
    tokens = result.settings.tokens
    names = [label(position if tokens is None else tokens[position]) for position in best.columns]
    heatmap = go.Heatmap(
        z=best.to_numpy(),
        x=list(range(len(names))),
        y=[str(layer) for layer in best.index],
        text=[names] * len(best),
        customdata=neurons.to_numpy(),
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
    if len(names) <= 80:
        figure.update_xaxes(tickvals=list(range(len(names))), ticktext=names, automargin=True)
    return figure


def _ablation_bars(interventions: pd.DataFrame) -> go.Figure:
    """Plot each neuron's change, over a band that holds all the controls'."""
    own, controls = (interventions[interventions["control"] == side] for side in (False, True))
    names = [f"layer {layer}<br>neuron {neuron}" for layer, neuron in zip(own["layer"], own["neuron"], strict=True)]
    errors = {"array": own["stderr"].fillna(0), "width": 0}
    figure = go.Figure(go.Bar(x=names, y=own["change"], error_y=errors, name="the top neurons", marker_color=BLUE))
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
        positions: The sweep that the map is drawn from. Left out: `result`, if it kept its positions.
        interventions: A table from `intervene`, to show too.

    Example:
        >>> lch.plots.write_sweep_page("sweep.html", sweep)
    """
    settings, top = result.settings, result.top(n)
    described = {name: value for name, value in vars(settings).items() if name not in ("tokens", "keep", "n_layers")}
    summary = ", ".join(f"{name} = {value!r}" for name, value in described.items() if value is not None)
    sections: list[tuple[str, Any]] = [
        ("", Html(f'<p class="lead">{html.escape(sweep_summary(result, interventions))}</p>'))
    ]
    if settings.tokens:
        sections.append(("", f"Prompt: {''.join(settings.tokens)}"))
    sections += [("", _SCORES), ("The top neurons", top.dropna(axis="columns", how="all"))]
    tables: dict[str, Any] = {"Settings": summary}
    if interventions is not None:
        sections += [
            (
                f"What changes when each is {ablation_phrase(interventions).replace('their means', 'its mean')}",
                _ablation_bars(interventions),
            ),
            ("", controls_summary(interventions)),
        ]
        tables = {"The ablations": rows_to_show(interventions)} | tables
    if positions is not None or settings.keep == "position":
        note = (
            f"The scores above are {positions_phrase(result)}. This map has each token's own, so its darkest cell can "
            "be another neuron's, at another token."
        )
        sections += [("Layers and positions", note), ("", position_map(result if positions is None else positions))]
    sections += [(f"Layer {layer}", layer_scatter(result, layer)) for layer in top["layer"].unique()[:4]]
    sections += [("", folded(title, as_markup(content))) for title, content in tables.items()]
    write_page(path, f"Neuron sweep of {settings.model}", sections)
