"""Figures of a circuit, and its page."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lch_lens.calls import public
from lch_lens.circuits import Circuit, Effects, Explanation
from lch_lens.circuits.tables import nodes_in
from lch_lens.errors import CentroidError
from lch_lens.patching.units import labels
from lch_lens.plots.circuit_graph import graph
from lch_lens.plots.markup import highlighted, signed, token_chips
from lch_lens.plots.page import BLUE, GREY, ORANGE, Html, as_markup, folded, label, styled, write_page

_STYLE = """<style>
.circuit { display: flex; gap: 1.5rem; align-items: flex-start; flex-wrap: wrap; }
.circuit > .drawing { flex: 3 1 28rem; overflow: auto; }
.circuit > aside { flex: 2 1 20rem; position: sticky; top: 1rem; max-height: 95vh; overflow: auto; }
.circuit h3 { margin: 0; } .circuit h4 { margin: .9rem 0 .2rem; } .circuit ul { margin: 0; padding-left: 1.1rem; }
.circuit [data-pick] { cursor: pointer; }
.circuit button { all: unset; color: #2b6cb0; text-decoration: underline; } .circuit button:focus { outline: auto; }
.circuit .unit.chosen > :nth-child(2), .circuit .unit:focus > :nth-child(2) { stroke: #1a202c; stroke-width: 3; }
.circuit .unit:focus { outline: none; } .circuit .edge { opacity: .2; }
.circuit .edge.small { opacity: 0; } .circuit .edge.chosen { opacity: .85; }
</style>"""
_SCRIPT = """<script>
function choose(unit) {
  for (const panel of document.querySelectorAll(".circuit aside > section")) panel.hidden = panel.dataset.unit !== unit;
  for (const node of document.querySelectorAll(".circuit .unit"))
    node.classList.toggle("chosen", node.dataset.pick === unit);
  for (const edge of document.querySelectorAll(".circuit .edge"))
    edge.classList.toggle("chosen", [edge.dataset.source, edge.dataset.target].includes(unit));
}
for (const node of document.querySelectorAll(".circuit [data-pick]")) {
  node.addEventListener("click", () => choose(node.dataset.pick));
  node.addEventListener("keydown", event => event.key === "Enter" && choose(node.dataset.pick));
}
choose("0");
</script>"""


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
    part = "held-out" if curve["held_out"].all() else "fitted"
    lines = [("error", f"unexplained, on {part} pairs", BLUE, "solid")]
    lines += [("fitted_error", "unexplained, on fitted pairs", BLUE, "dot")] * (part == "held-out")
    lines += [("top_error", "unexplained by the top units by effect", GREY, "dash")]
    lines += [("random_error", "unexplained by random units", GREY, "solid")]
    if "remainder" in curve:
        lines += [("remainder", f"left after knockout, on {part} pairs", ORANGE, "solid")]
        lines += [("top_remainder", "left after knocking out the top units", ORANGE, "dash")]
    else:
        lines += [("knockout", f"lost by knockout, on {part} pairs", ORANGE, "solid")]
    figure = go.Figure()
    for column, name, colour, dash in (each for each in lines if each[0] in curve):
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


@public
def write_circuit_page(path: str | os.PathLike[str], circuit: Circuit, explanation: Explanation) -> None:
    """Write one self-contained page: the result in a sentence, the curve, a graph to explore, and a map of effects.

    Args:
        path: The file to write.
        circuit: The circuit.
        explanation: What `circuit.explain(model, task)` returned.

    Example:
        >>> lch.plots.write_circuit_page("circuit.html", circuit, explanation)
    """
    is_usable = isinstance(circuit, Circuit) and isinstance(explanation, Explanation)
    if not is_usable or len(explanation.edges if "edges" in circuit.units else explanation.places) != len(circuit):
        raise CentroidError("The page needs a path, a circuit, and what that circuit's explain(model, task) returned.")
    names = labels(table := explanation.nodes)
    panels = "".join(_panel(unit, names, table, explanation) for unit in [*table.index, -1])
    drawing = f'<div class="drawing">{graph(table, names, explanation)}</div>'
    legend = (
        "Choose a unit to see what it does. Squares are heads and circles are neurons, each at the position where it "
        "matters most. Blue helps the behaviour and orange hinders it. Lines are the largest direct effects."
    )
    method = (
        f"A removed unit takes its {circuit.baseline or 'usual'} baseline, and only {' and '.join(circuit.units)} are "
        f"removed. Examples and the map come from {explanation.n_examples} examples, and edges from "
        f"{explanation.n_edge_examples}. An edge marked ≈ is a first-order estimate."
    )
    tables = {"Every unit": circuit.to_frame().dropna(axis="columns", how="all"), "The curve": circuit.curve}
    write_page(
        path,
        f"A circuit in {circuit.model or 'the model'}",
        [
            ("", Html(f'<p class="lead">{html.escape(circuit.summary())}</p>')),
            *([] if circuit.curve is None else [("", circuit_curve(circuit))]),
            ("The circuit", legend),
            ("", Html(f'{_STYLE}<div class="circuit">{drawing}<aside>{panels}</aside></div>{_SCRIPT}')),
            ("The effects of all units, by layer and position", effect_map(explanation)),
            ("Method", method),
            *(("", folded(name, as_markup(own))) for name, own in tables.items() if own is not None),
        ],
    )


def _panel(unit: int, names: Sequence[str], table: pd.DataFrame, explanation: Explanation) -> str:
    def own(frame: pd.DataFrame) -> pd.DataFrame:
        return frame[frame["unit"] == unit]

    parts = [f"<h3>{names[unit] if unit >= 0 else 'The logits'}</h3>"]
    if unit >= 0 and pd.notna(effect := table["effect"][unit]):
        error = "" if pd.isna(stderr := table["stderr"][unit]) else f" ± {stderr:.2g}"
        parts.append(
            f"<p>Its effect is {effect:+.3g}{error}: it {'helps' if effect > 0 else 'hinders'} the behaviour.</p>"
        )
    tokens, examples = own(explanation.tokens), own(explanation.examples)
    sections = {
        title: token_chips(chosen["token"].tolist()).markup
        for title, chosen in (
            ("When it fires, it promotes", tokens[tokens["logit"] > 0]),
            ("and suppresses", tokens[tokens["logit"] < 0][::-1]),
        )
    }
    sections["Where it attends"] = "".join(
        highlighted(row.tokens, row.weights, 1, f"from {row.tokens[row.query]!r}").markup
        for row in own(explanation.attention).itertuples()
    )
    most = max((abs(value) for values in examples["effects"] for value in values), default=0)
    sections["Where it matters most"] = "".join(
        signed(row.tokens, row.effects, most, f"{row.effect:+.2f}").markup for row in examples.itertuples()
    )
    edges = explanation.edges
    for title, here, other in (("Reads from", "target", "source"), ("Writes to", "source", "target")):
        items = "".join(
            f'<li><button data-pick="{row[other]}">{row[f"{other}_name"]}</button> '
            f"{'' if row['exact'] else '≈ '}{row['effect']:+.3f}"
            f"{f', by {via}' if pd.notna(via := row['via']) else ''}</li>"
            for _, row in edges[edges[here] == unit][: 5 if unit >= 0 else 15].iterrows()
        )
        sections[title] = items and f"<ul>{items}</ul>"
    parts += [f"<h4>{title}</h4>{content}" for title, content in sections.items() if content]
    return f'<section data-unit="{unit}" hidden>{"".join(parts)}</section>'
