"""Figures of circuits and effects."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lch_lens.calls import public
from lch_lens.circuits import Circuit, Effects, Explanation
from lch_lens.circuits.unit_tables import nodes_in
from lch_lens.errors import CentroidError
from lch_lens.plots.page import BLUE, GREEN, GREY, ORANGE, label, styled

_MOST_LABELLED_COLUMNS = 40


class CurveLine(NamedTuple):
    """How one column of a circuit's curve is drawn."""

    column: str
    name: str
    """What the legend calls it."""
    colour: str
    dash: str
    """plotly's name for the line's pattern."""


def curve_lines(curve: pd.DataFrame) -> list[CurveLine]:
    """Return how to draw each column with values in a circuit's table of results by size, for the plot and the page."""
    is_held_out = curve["held_out"].all()
    tested_on = "held-out" if is_held_out else "fitted"
    lines = [CurveLine("error", f"unexplained, on {tested_on} pairs", BLUE, "solid")]
    if is_held_out:
        lines.append(CurveLine("fitted_error", "unexplained, on fitted pairs", BLUE, "dot"))
    lines += [
        CurveLine("top_error", "unexplained by the top units by effect", GREY, "dash"),
        CurveLine("random_error", "unexplained by random units", GREY, "solid"),
        CurveLine("remainder", f"left after knockout, on {tested_on} pairs", GREEN, "solid"),
        CurveLine("top_remainder", "left after knocking out the top units", GREEN, "dash"),
    ]
    if "remainder" not in curve:  # A circuit from an older file has only the mean effect of its knockout.
        lines.append(CurveLine("knockout", f"lost by knockout, on {tested_on} pairs", GREEN, "solid"))
    return _with_values(curve, lines)


def side_effect_lines(curve: pd.DataFrame) -> list[CurveLine]:
    """Return how to draw a curve's KL divergences, which are in nats and so need an axis of their own."""
    lines = [
        CurveLine("kl", "KL divergence of the knockout, on retained text", ORANGE, "solid"),
        CurveLine("top_kl", "KL divergence of knocking out the top units", GREEN, "dash"),
        CurveLine("random_kl", "KL divergence of knocking out random units", GREY, "solid"),
    ]
    return _with_values(curve, lines)


def _with_values(curve: pd.DataFrame, lines: list[CurveLine]) -> list[CurveLine]:
    """Return the lines whose columns a curve has measured."""
    return [line for line in lines if line.column in curve and curve[line.column].notna().any()]


@public
def circuit_curve(circuit: Circuit) -> go.Figure:
    """Plot a circuit's error and remainder against its size, with 95% intervals, beside those of its controls.

    A panel below has the knockout's side effects, if they were measured.

    Args:
        circuit: One from `circuits.find`.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.circuit_curve(circuit)
    """
    curve = circuit.curve if isinstance(circuit, Circuit) else None
    if curve is None:
        raise CentroidError("The curve needs a circuit that circuits.find returned.")
    lower_lines = side_effect_lines(curve)
    figure = go.Figure()
    for line in [*curve_lines(curve), *lower_lines]:
        figure.add_scatter(
            x=curve["size"],
            y=curve[line.column],
            error_y=_error_bars(curve, line.column),
            name=line.name,
            line={"color": line.colour, "dash": line.dash},
            mode="lines+markers",
            connectgaps=True,
            yaxis="y2" if line in lower_lines else "y",
        )
    styled(figure, "", "units in the circuit", "share of the behaviour")
    figure.update_xaxes(type="log", tickvals=curve["size"])
    figure.update_yaxes(tickformat=".0%", rangemode="tozero")
    figure.update_layout(height=320, margin={"t": 30, "b": 50}, hovermode="x unified")
    if not lower_lines:
        return figure
    lower_axis = {"domain": (0, 0.32), "title": "KL, in nats", "tickformat": ".2~g", "rangemode": "tozero"}
    return figure.update_layout(height=460, xaxis_anchor="y2", yaxis_domain=(0.4, 1), yaxis2=lower_axis)


def _error_bars(curve: pd.DataFrame, column: str) -> dict[str, object] | None:
    """Return a column's 95% intervals as plotly's error bars, or None if the curve has no intervals for it."""
    if f"{column}_low" not in curve:
        return None
    above = curve[f"{column}_high"] - curve[column]
    below = curve[column] - curve[f"{column}_low"]
    return {"array": above, "arrayminus": below, "thickness": 1, "width": 3}


@public
def effect_map(effects: Effects | Explanation) -> go.Figure:
    """Plot signed effects, with a panel for each kind of unit. Blue helps the behaviour, and orange hinders it.

    Args:
        effects: What `circuits.effects` or `Circuit.explain` returned. Effects by position, and an explanation, give a
            map of layers by tokens, in which a cell sums a layer's units at one token. For "residual" and "mlps", that
            is the usual map of activation patching. Otherwise each cell is a unit. If the prompts differ in length,
            positions are numbered, and no words are written under them.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.effect_map(explanation)
    """
    if not isinstance(effects, Effects | Explanation):
        raise CentroidError("The map needs what circuits.effects or Circuit.explain returned.")
    table = _effects_of_units(effects)
    is_by_position = table["position"].notna().all()
    x_column = "position" if is_by_position else "index"
    tokens = _position_labels(effects) if is_by_position else {}
    grids = {
        kind: rows.pivot_table(values="effect", index="layer", columns=x_column, aggfunc="sum")
        for kind, rows in table.groupby("kind")
    }
    figure = make_subplots(1, len(grids), subplot_titles=list(grids), shared_yaxes=True, horizontal_spacing=0.03)
    for panel, grid in enumerate(grids.values(), start=1):
        x_labels = [label(tokens.get(x, x)) for x in grid.columns]
        heatmap = go.Heatmap(
            z=grid.to_numpy(),
            x=list(grid.columns),
            y=[str(layer) for layer in grid.index],
            text=[x_labels] * len(grid),
            coloraxis="coloraxis",  # All panels share one scale.
            hovertemplate="layer %{y}, %{text}: %{z:+.3g}<extra></extra>",
        )
        figure.add_trace(heatmap, row=1, col=panel)
        figure.update_xaxes(title=x_column, automargin=True, row=1, col=panel)
        if len(x_labels) <= _MOST_LABELLED_COLUMNS:
            figure.update_xaxes(tickvals=list(grid.columns), ticktext=x_labels, row=1, col=panel)
    colours = {"colorscale": [ORANGE, "white", BLUE], "cmid": 0, "colorbar": {"title": "effect"}}
    figure.update_yaxes(type="category")
    figure.update_layout(coloraxis=colours, margin={"t": 30})
    return styled(figure, "", x_column, "layer")


def _effects_of_units(effects: Effects | Explanation) -> pd.DataFrame:
    """Return effects with a kind, a layer and a position in each row. An edge's effect is credited to its source."""
    if isinstance(effects, Explanation):
        return effects.effect_map
    table = effects._table.sums_by_group() if effects._table.names.by_position else effects.to_frame()
    if "source" not in table:
        return table
    sources = nodes_in(table.assign(target="logits"))
    if "position" in table:
        sources = sources.drop(columns="position")
    return table.join(sources, on="source")


def _position_labels(effects: Effects | Explanation) -> dict[int, str]:
    """Return the token that labels each position of the map, with that position if the token is at others too.

    A position is left out if its token isn't known, or if the prompts' lengths differ and so it has no one word.
    """
    if isinstance(effects, Explanation):
        tokens = dict(zip(effects.effect_map["position"], effects.effect_map["token"], strict=True))
    else:
        tokens = {} if effects._lengths_differ else dict(enumerate(effects.tokens or []))
    counts = Counter(tokens.values())
    return {
        position: token if counts[token] == 1 else f"{token} ({position})"
        for position, token in tokens.items()
        if token
    }
