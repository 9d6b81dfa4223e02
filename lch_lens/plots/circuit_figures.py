"""Figures of circuits and effects."""

from __future__ import annotations

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lch_lens.calls import public
from lch_lens.circuits import Circuit, Effects, Explanation
from lch_lens.circuits.unit_tables import nodes_in
from lch_lens.errors import CentroidError
from lch_lens.plots.page import BLUE, GREEN, GREY, ORANGE, label, styled


def curve_lines(curve: pd.DataFrame) -> list[tuple[str, str, str, str]]:
    """Return the column, the name, the colour and the dashes of each of a curve's lines."""
    part = "held-out" if curve["held_out"].all() else "fitted"
    lines = [("error", f"unexplained, on {part} pairs", BLUE, "solid")]
    lines += [("fitted_error", "unexplained, on fitted pairs", BLUE, "dot")] * (part == "held-out")
    lines += [("top_error", "unexplained by the top units by effect", GREY, "dash")]
    lines += [("random_error", "unexplained by random units", GREY, "solid")]
    lines += [("remainder", f"left after knockout, on {part} pairs", GREEN, "solid")]
    lines += [("top_remainder", "left after knocking out the top units", GREEN, "dash")]
    lines += [("knockout", f"lost by knockout, on {part} pairs", GREEN, "solid")] * ("remainder" not in curve)
    return [line for line in lines if line[0] in curve and curve[line[0]].notna().any()]


@public
def circuit_curve(circuit: Circuit) -> go.Figure:
    """Plot a circuit's error and remainder against its size, with 95% intervals, beside those of its controls.

    Args:
        circuit: One from `circuits.find`.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.circuit_curve(circuit)
    """
    if not isinstance(circuit, Circuit) or (curve := circuit.curve) is None:
        raise CentroidError("The curve needs a circuit that circuits.find returned.")
    figure = go.Figure()
    for column, name, colour, dash in curve_lines(curve):
        trace = {"name": name, "line": {"color": colour, "dash": dash}, "mode": "lines+markers", "connectgaps": True}
        if f"{column}_low" in curve:
            above, below = curve[f"{column}_high"] - curve[column], curve[column] - curve[f"{column}_low"]
            trace["error_y"] = {"array": above, "arrayminus": below, "thickness": 1, "width": 3}
        figure.add_scatter(x=curve["size"], y=curve[column], **trace)
    figure = styled(figure, "", "units in the circuit", "share of the behaviour")
    figure.update_xaxes(type="log", tickvals=curve["size"]).update_yaxes(tickformat=".0%", rangemode="tozero")
    return figure.update_layout(height=320, margin={"t": 30, "b": 50}, hovermode="x unified")


@public
def effect_map(effects: Effects | Explanation) -> go.Figure:
    """Plot signed effects, with a panel for each kind of unit. Blue helps the behaviour, and orange hinders it.

    Args:
        effects: If they are by position, or an explanation's, each cell sums a layer's units at one position. Otherwise
            each cell is a unit.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.effect_map(explanation)
    """
    if not isinstance(effects, Effects | Explanation):
        raise CentroidError("The map needs what circuits.effects or Circuit.explain returned.")
    table = effects.effect_map if isinstance(effects, Explanation) else effects.to_frame()
    if "source" in table:  # Each source stands for its edges.
        nodes = nodes_in(table).drop(columns=["position"] * ("position" in table))
        table = table.join(nodes, on="source")
    across = "position" if table["position"].notna().all() else "index"
    if isinstance(effects, Explanation):
        tokens = dict(zip(table["position"], table["token"], strict=True))
    else:
        tokens = dict(enumerate(effects.tokens or [])) if across == "position" else {}
    grids = {kind: part.pivot_table("effect", "layer", across, "sum") for kind, part in table.groupby("kind")}
    figure = make_subplots(1, len(grids), subplot_titles=list(grids), shared_yaxes=True, horizontal_spacing=0.03)
    for column, grid in enumerate(grids.values(), start=1):
        names = [label(tokens.get(each, each)) for each in grid.columns]
        hover = "layer %{y}, %{text}: %{z:+.3g}<extra></extra>"
        cells = {
            "z": grid.to_numpy(),
            "x": list(grid.columns),
            "y": list(map(str, grid.index)),
            "text": [names] * len(grid),
        }
        figure.add_trace(go.Heatmap(**cells, coloraxis="coloraxis", hovertemplate=hover), 1, column)
        ticks = {"tickvals": list(grid.columns), "ticktext": names} if len(names) <= 40 else {}
        figure.update_xaxes(title=across, automargin=True, row=1, col=column, **ticks)
    colours = {"colorscale": [ORANGE, "white", BLUE], "cmid": 0, "colorbar": {"title": "effect"}}
    figure.update_yaxes(type="category").update_layout(coloraxis=colours, margin={"t": 30})
    return styled(figure, "", across, "layer")
