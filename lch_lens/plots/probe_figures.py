"""Figures of probes on centroids beside probes on activations."""

from __future__ import annotations

import html
import os

import pandas as pd
import plotly.graph_objects as go

from lch_lens.calls import public
from lch_lens.errors import check_choice
from lch_lens.plots.explorer.page_parts import meter, note, table_markup
from lch_lens.plots.explorer.scripted_page import write_scripted_page
from lch_lens.plots.page import BLUE, ORANGE, Html, Section, label, styled

_COLOUR_OF_KIND = {"centroids": ORANGE, "activations": BLUE}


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
    for kind, colour in _COLOUR_OF_KIND.items():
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
    sections: list[Section] = [
        ("", note("A bar runs from 0 to 1, and its black mark is at 0.5.")),
        ("Accuracy", _bars(table, "accuracy")),
        ("AUC", _bars(table, "auc")),
        ("Every score", table),
    ]
    write_scripted_page(path, "Centroids against activations", sections)


def _bars(table: pd.DataFrame, metric: str) -> Html:
    """Return a table of one metric, with a row for each test set and span, and a bar for each kind of probe."""
    rows = []
    for (test, span), scores in table.groupby(["test", "span"], sort=False):
        cells = [html.escape(str(test)), html.escape(span.removeprefix("Span."))]
        for kind, colour in _COLOUR_OF_KIND.items():
            values = scores[metric][scores["kind"] == kind].dropna()
            cells.append("".join(f"{value:.3f}{meter(value, (0, 1), colour, mark=0.5)}" for value in values))
        rows.append(cells)
    return table_markup(["test set", "span", *_COLOUR_OF_KIND], rows, "bars")
