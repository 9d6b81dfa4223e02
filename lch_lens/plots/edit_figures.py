"""The figure of edits: how often each succeeds, against what it costs."""

from __future__ import annotations

import math
from itertools import cycle
from typing import Literal

import pandas as pd
import plotly.graph_objects as go
from plotly.colors import qualitative

from lch_lens.calls import ArgumentError, public
from lch_lens.circuits import EditComparison
from lch_lens.errors import check_choice
from lch_lens.plots.page import BLUE, GREEN, GREY, ORANGE, label, styled

_COLOURS = (BLUE, ORANGE, GREEN, "#805ad5", "#c53030", *qualitative.Dark2)
_COST_TITLES = {"kl": "KL divergence in nats", "loss_change": "change in loss", "top_changed": "top tokens changed"}
_LOG_TICKS = [step * 10.0**power for power in range(-6, 3) for step in (1, 3)]
_ROUNDING = 1e-6
"""A KL below this is rounding, and has no place on a logarithmic axis."""


@public
def edit_curves(
    comparison: EditComparison,
    goal: Literal["remove", "induce"] | None = None,
    cost: Literal["kl", "loss_change", "top_changed"] = "kl",
) -> go.Figure:
    """Plot each edit's share of successful replies against its side effects. The best edits are at the top left.

    A line joins an edit's strengths, in the order in which they were given. Bars are 95% intervals. A point is hollow
    if some of its replies were empty or repeating, and those are never successes.

    Args:
        comparison: What `circuits.compare_edits` returned.
        goal: Whether a sound reply succeeds by lacking the behaviour ("remove") or by showing it ("induce"). Defaults
            to "remove" if more of the unedited model's replies show it than lack it, and else to "induce".
        cost: The side effect on the horizontal axis. The KL's axis is logarithmic, unless an edit has none.

    Returns:
        A plotly figure.

    Example:
        >>> heads = lch.circuits.Circuit([("heads", 4, 3)])
        >>> comparison = lch.circuits.compare_edits(
        ...     model, {"off": heads.scaled(model, 0)}, "A", shows=str.islower, retain="It rained.", max_new_tokens=1
        ... )
        >>> lch.plots.edit_curves(comparison, "remove")
    """
    if not isinstance(comparison, EditComparison):
        raise ArgumentError(f"edit_curves takes what compare_edits returned, not a {type(comparison).__name__}.")
    check_choice("goal", goal, ("remove", "induce", None))
    check_choice("cost", cost, tuple(_COST_TITLES))
    table = comparison.to_frame()
    unedited, edited = table.iloc[0], table.iloc[1:]
    removes = unedited["rate"] > unedited["absent"] if goal is None else goal == "remove"
    success = "absent" if removes else "rate"

    figure = go.Figure()
    for (name, rows), colour in zip(edited.groupby("edit", sort=False), cycle(_COLOURS)):
        figure.add_trace(_curve(str(name), rows, success, cost, colour))
    figure.add_hline(unedited[success], line={"color": GREY, "dash": "dot"}, name="unedited", showlegend=True)
    if _has_broken_replies(edited).any():
        hollow = {"symbol": "circle-open", "color": GREY, "size": 9, "line_width": 2}
        figure.add_scatter(x=[None], y=[None], mode="markers", marker=hollow, name="some replies empty or repeating")
    y_title = f"sound replies {'without' if removes else 'with'} the behaviour"
    styled(figure, "", f"{_COST_TITLES[cost]}, on {comparison.retained}", y_title)
    if cost == "kl" and edited["kl"].min() > _ROUNDING:
        figure.update_xaxes(type="log", tickvals=_LOG_TICKS, tickformat="~g")
    else:
        figure.update_xaxes(rangemode="tozero", tickformat=".0%" if cost == "top_changed" else None)
    figure.update_yaxes(tickformat=".0%", range=[-0.05, 1.1])
    return figure.update_layout(height=420, margin={"t": 30, "b": 50}, showlegend=True)


def _has_broken_replies(rows: pd.DataFrame) -> pd.Series:
    """Return which rows of a comparison's table had a reply that was empty or repeating."""
    return rows["empty"] + rows["repeating"] > 0


def _curve(name: str, rows: pd.DataFrame, success: str, cost: str, colour: str) -> go.Scatter:
    """Return one edit's points, each labelled with its strength. `success` and `cost` name the columns to draw."""

    def bars(column: str) -> dict[str, object]:
        above = rows[f"{column}_high"] - rows[column]
        below = rows[column] - rows[f"{column}_low"]
        return {"array": above, "arrayminus": below, "thickness": 0.6, "width": 0}

    symbols = ["circle-open" if is_broken else "circle" for is_broken in _has_broken_replies(rows)]
    return go.Scatter(
        x=rows[cost],
        y=rows[success],
        error_x=bars(cost),
        error_y=bars(success),
        name=label(name),
        mode="lines+markers+text",
        text=["" if math.isnan(strength) else f"{strength:g}" for strength in rows["strength"]],
        textposition="top left",
        textfont={"color": colour},
        line={"color": colour},
        marker={"symbol": symbols, "size": 9, "line": {"width": 2, "color": colour}},
        customdata=rows[["rate", "absent", "empty", "repeating"]],
        hovertemplate=(
            "shows %{customdata[0]:.0%}, absent %{customdata[1]:.0%}<br>"
            "empty %{customdata[2]:.0%}, repeating %{customdata[3]:.0%}<br>" + cost + " %{x:.3g}"
        ),
    )
