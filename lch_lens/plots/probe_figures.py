"""Figures of probes on centroids beside probes on activations."""

from __future__ import annotations

import os

import pandas as pd
import plotly.graph_objects as go

from lch_lens.calls import public
from lch_lens.errors import check_choice
from lch_lens.plots.page import BLUE, ORANGE, label, styled, write_page


@public
def probe_comparison(table: pd.DataFrame, metric: str = "accuracy") -> go.Figure:
    """Plot a table from `probes.compare`: a pair of bars for each test set, and for each span if there are several.

    Args:
        table: What `probes.compare` returned.
        metric: Which of its columns to plot, such as "auc".

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.probe_comparison(table, "auc")
    """
    check_choice("metric", metric, ("auc", "accuracy", "margin_gap", "overlap"))
    has_several_spans = table["span"].nunique() > 1
    figure = go.Figure()
    for kind, colour in (("centroids", ORANGE), ("activations", BLUE)):
        rows = table[table["kind"] == kind]
        tests = rows["test"].map(label).tolist()
        spans = rows["span"].str.removeprefix("Span.").map(label).tolist()
        figure.add_bar(x=[tests, spans] if has_several_spans else tests, y=rows[metric], name=kind, marker_color=colour)
    if metric != "margin_gap":  # The other metrics are shares.
        figure.add_hline(0.5, line_dash="dot", line_color="grey")
        figure.update_yaxes(range=[0, 1])
    figure.update_xaxes(type="multicategory" if has_several_spans else "category")
    title = "Probes" if has_several_spans else f"Probes at {table['span'].iloc[0]}"
    return styled(figure, title, "", metric)


@public
def write_probe_page(path: str | os.PathLike[str], table: pd.DataFrame) -> None:
    """Write one self-contained page with the comparison's figures and its table.

    Args:
        path: The file to write.
        table: What `probes.compare` returned.

    Example:
        >>> lch.plots.write_probe_page("probes.html", table)
    """
    figures = [("", probe_comparison(table, metric)) for metric in ("accuracy", "auc")]
    write_page(path, "Centroids against activations", [*figures, ("Every score", table)])
