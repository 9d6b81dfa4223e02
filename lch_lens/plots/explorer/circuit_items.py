"""A circuit's nodes and edges for the explorer, with what their panels say."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from lch_lens.circuits import Circuit, Explanation, Reference
from lch_lens.circuits.explaining.promoted_tokens import SMALLEST_DIRECT_SHARE
from lch_lens.circuits.unit_tables import nodes_in
from lch_lens.patching.units.unit_set import labels
from lch_lens.plots.explorer.drawn_items import Item, Link, output_item, unit_item, via_of
from lch_lens.plots.explorer.explorer_page import Column
from lch_lens.plots.explorer.figure_wording import Wording, largest_size
from lch_lens.plots.explorer.panels import AttentionRow, Panel, ShadedRow
from lch_lens.tasks.displayed_example import DisplayedExample


def circuit_columns(explanation: Explanation, prompt: DisplayedExample) -> tuple[list[Column], list[int]]:
    """Return the drawing's columns, and each node's column and then the output's.

    A node lies over the token where it matters most. One with no effect in the example shown gets a last column.
    """
    positions = list(dict.fromkeys(explanation.effect_map["position"]))
    texts = [token.removeprefix("patch ") for token in prompt.tokens] if prompt.grid else prompt.tokens
    # Past the prompt's end lie the tokens of an answer that is run after it.
    columns = [Column(texts[index] if index < len(texts) else "…", index) for index in range(len(positions))]
    column_of_position = {position: column for column, position in enumerate(positions)}
    of_nodes = explanation.places["position"].map(column_of_position).fillna(len(columns)).astype(int).tolist()
    if len(columns) in of_nodes:
        columns.append(Column("(others)"))
    of_logits = 0 if prompt.grid else len(prompt.tokens) - 1
    return columns, [*of_nodes, of_logits if prompt.target_position is None else prompt.target_position]


def effect_source(circuit: Circuit) -> str:
    """Return what the effects in a circuit's own table are. Only for a circuit from `find` is their method known."""
    if circuit.report is None:
        return "what the table that the circuit was made from says"
    if circuit._provenance.spared:
        return "an estimate from gradients on the fitted examples"
    return "each one's share of the fall when all are removed together, by integrated gradients on the fitted examples"


def circuit_nodes(
    circuit: Circuit, explanation: Explanation, reference: Reference | None, columns: Sequence[int], wording: Wording
) -> list[Item]:
    """Return the items of a circuit's nodes and then of its output, each in its entry of `columns`."""
    nodes = explanation.nodes
    assert explanation._example is not None
    panels = [Panel(_effect_facts(circuit, node.effect, node.stderr, wording)) for node in nodes.itertuples()]
    _add_evidence(panels, circuit, explanation, reference, wording)
    largest = largest_size(nodes["effect"])
    edges_leaving = _edges_leaving(circuit)
    items = []
    for row, (node, name) in enumerate(zip(nodes.to_dict("records"), labels(nodes), strict=True)):
        item = replace(
            unit_item(node, name, columns[row], panels[row]),
            tone=wording.tone(node["effect"], node["stderr"]),
            size=None if pd.isna(node["effect"]) else abs(node["effect"]) / largest,
            table_rows=edges_leaving.get(row),
        )
        items.append(item)
    output_panel = Panel(["Choose a node in the drawing to see what it does."])
    return [*items, output_item(explanation._example, columns[-1], output_panel)]


def circuit_links(explanation: Explanation, wording: Wording) -> list[Link]:
    """Return a circuit's edges, largest first. Of those that are only noise, each node keeps its first."""
    edges = explanation.edges
    is_sources_first = ~edges["source"].duplicated() & (edges["effect"] != 0)
    edges = edges[is_sources_first | (edges["effect"].abs() >= wording.noise)]
    largest = largest_size(edges["effect"])
    return [
        Link(
            source=edge.source,
            target=len(explanation.nodes) if edge.target < 0 else edge.target,
            via=via_of(edge),
            tone=wording.tone(edge.effect, edge.stderr),
            size=math.sqrt(abs(edge.effect) / largest),  # One edge often dwarfs the rest.
            text=_edge_text(edge, wording),
        )
        for edge in edges.itertuples()
    ]


def _edge_text(edge: Any, wording: Wording) -> str:
    """Return a sentence on a row of `Explanation.edges`, which says whether the edge was really cut."""
    change = wording.change(edge.effect, edge.stderr)
    return f"Cutting this edge alone {change}." if edge.exact else f"By the gradient's guess, cutting it {change}."


def _edges_leaving(circuit: Circuit) -> dict[int, list[int]]:
    """Return, for each node of a circuit of edges, the circuit's rows that leave it. Empty for a circuit of units."""
    if "edges" not in circuit.units:
        return {}
    table = circuit._table
    return {node: table.index[table["source"] == name].tolist() for node, name in enumerate(nodes_in(table).index)}


def _effect_facts(circuit: Circuit, effect: float, stderr: float, wording: Wording) -> list[str]:
    """Return sentences on a node's effect, if it is known, and on how that differs from what is really removed."""
    if pd.isna(effect):
        return []
    change = wording.change(effect, stderr)
    if "edges" in circuit.units:
        return [
            "When all the model's edges are cut together, the share of the circuit's edges that leave this node "
            f"{change}, as integrated gradients estimate it.",
            "Cutting one edge alone, as under “Writes to”, is another edit. It does less if other edges stand in for "
            "that one, and more if they need it.",
        ]
    if circuit.report is None:
        return [f"By the table that the circuit was made from, removing it {change}."]
    return [f"When all units are removed together, this one's share {change}, as integrated gradients estimate it."]


def _add_evidence(
    panels: Sequence[Panel], circuit: Circuit, explanation: Explanation, reference: Reference | None, wording: Wording
) -> None:
    """Add to each node's panel what it fires on and promotes or where it attends, and where it matters."""
    nodes = explanation.nodes
    if reference is not None:
        unit_keys = circuit._provenance.counts or reference._ranges  # A circuit made by hand has none of its own.
        for meaning in reference._ranges_and_examples(nodes, unit_keys).itertuples():
            panels[meaning.unit].add_meaning(meaning, reference.description)
    for unit in nodes.index[nodes["kind"] == "neurons"]:
        _add_promoted(panels[unit], explanation, unit)
    for unit, patterns in explanation.attention.groupby("unit"):
        panels[unit].add_attention(AttentionRow(row.example, row.query, row.weights) for row in patterns.itertuples())
    for unit, examples in explanation.examples.groupby("unit"):
        rows = [
            ShadedRow(row.example, wording.without_noise(row.effects), wording.arrow(row.effect))
            for row in examples.itertuples()
        ]
        note = f"Its share in the fall (↓) of {wording.metric} in each example, by integrated gradients."
        panels[unit].add_shaded("Where it matters most", note, rows)


def _add_promoted(panel: Panel, explanation: Explanation, neuron: int) -> None:
    """Add the tokens that a neuron promotes. They are noise if it acts mostly through later layers, so say that."""
    assert explanation._example is not None
    tokens = explanation.tokens[explanation.tokens["unit"] == neuron]
    direct_share = tokens["direct"].iloc[0] if len(tokens) else math.nan
    if direct_share >= SMALLEST_DIRECT_SHARE:
        panel.add_promoted(tokens)
    else:
        panel.add_why_none_promoted(direct_share, has_target=explanation._example.target is not None)
