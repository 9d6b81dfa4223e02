"""A graph's nodes, output and groups for the explorer, with what their panels say.

In a checked graph only measurements give a box its shade. The gradient's guess does so only where nothing was measured.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import pandas as pd

from lch_lens.circuits import Graph
from lch_lens.circuits.tracing.graph_summary import likeliest_answers, percent
from lch_lens.circuits.tracing.grouping.group_labels import word_at, word_of
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.unit_set import labels
from lch_lens.plots.explorer.drawn_items import Item, output_item, unit_item
from lch_lens.plots.explorer.figure_wording import Wording, largest_size, metric_in_words, number
from lch_lens.plots.explorer.panels import AttentionRow, Panel, ShadedRow

PROMPT_KEY = 0
"""The key of the page's only example."""
_HELPING_UNITS_ROW = 2
"""The row of `Graph.checks` that removes the units that help. The row after it is their random control."""
_NEGLIGIBLE_ACTIVATION = 1e-3
"""A neuron's value or baseline that is below this share of the other is printed as 0."""


def is_pooled(graph: Graph) -> bool:
    """Return whether a graph's units are each taken at all positions together, as an image's are."""
    return bool(graph.nodes["position"].isna().all())


def token_nodes(graph: Graph) -> dict[int, int]:
    """Return the row of each node that is one token, by its position."""
    positions = graph.nodes["position"][graph.nodes["kind"] == "tokens"].dropna()
    return {int(position): row for row, position in positions.items()}


def removal_in_words(graph: Graph) -> str:
    """Return a sentence on what removing a unit means in a graph."""
    if graph._has_counterfactual:
        return f"A removed unit takes its value on the counterfactual, {graph._example.counterfactual!r}."
    return f"A removed unit takes its mean over {graph.reference}."


def graph_nodes(graph: Graph, wording: Wording) -> list[Item]:
    """Return the items of a graph's nodes, and then of its output."""
    nodes = graph.nodes
    is_token = nodes["kind"] == "tokens"
    is_guess = graph.checks is None
    # A token has a figure only if it was swapped. Putting its embedding at the mean, or a gradient, says little.
    figures = nodes["effect" if is_guess else "measured"].where(~is_token | nodes.index.isin(graph.swaps["node"]))
    largest = {True: largest_size(figures[is_token]), False: largest_size(figures[~is_token])}
    panels = _node_panels(graph, wording)
    items = []
    for row, (node, name) in enumerate(zip(nodes.to_dict("records"), _node_names(graph), strict=True)):
        fall = figures[row]
        stderr = node.get("stderr", math.nan)
        item = unit_item(node, name, 0 if pd.isna(node["position"]) else int(node["position"]), panels[row])
        if not math.isnan(fall):
            item.tone = wording.tone(fall, stderr)
            item.size = abs(fall) / largest[node["kind"] == "tokens"]
            item.guessed = is_guess
            item.figure = wording.arrow(fall, stderr)
            item.in_group = f"{_short_name(node)} {item.figure}"
        else:
            item.in_group = _short_name(node)
        items.append(item)
    return [*items, _output(graph, wording)]


def graph_groups(graph: Graph, nodes: Sequence[Item], wording: Wording) -> list[Item]:
    """Return the items of a graph's groups, given those of its nodes."""
    if graph.groups.empty:
        return []
    is_guess = graph.checks is None
    figures = graph.groups["effect" if is_guess else "measured"]
    node_at = token_nodes(graph)
    items = []
    for name, group in graph.groups.to_dict("index").items():
        members = graph.nodes.index[graph.nodes["group"] == name].tolist()
        positions = graph.nodes["position"][members].mode()
        fall = figures[name]
        stderr = group.get("stderr", math.nan)
        item = Item(
            name=name,
            short=name,
            label=None if group["label"] == name else group["label"],
            panel=Panel([_group_fact(len(members), fall, stderr, wording, is_guess=is_guess)]),
            row=fmean(nodes[member].row for member in members),
            members=members,
            word=node_at.get(positions[0]) if len(positions) else None,
        )
        if name not in set(graph.group_edges["source"]):
            item.panel.facts.append("It has no strong edge to another group or to the output.")
        if not math.isnan(fall):
            item.tone = wording.tone(fall, stderr)
            item.size = abs(fall) / largest_size(figures)
            item.guessed = is_guess
            item.figure = f"{'guess' if is_guess else 'removed'}: {wording.short_metric} {wording.arrow(fall, stderr)}"
        items.append(item)
    return items


def _group_fact(size: int, fall: float, stderr: float, wording: Wording, *, is_guess: bool) -> str:
    """Return a sentence on what removing a group's members together does."""
    members = "its one node" if size == 1 else f"its {size} nodes together"
    if math.isnan(fall):
        return "Its nodes weren't removed together when this graph was traced, and their figures don't add up."
    if is_guess:
        return f"By the gradient's guess, which wasn't checked, removing {members} {wording.change(fall)}."
    return f"Removing {members} {wording.change(fall, stderr)}."


def _short_name(node: Mapping[str, Any]) -> str:
    """Return a node's name without its place, such as "head 9.6"."""
    if node["kind"] == "tokens":
        return repr(node["token"])
    kind = KINDS[node["kind"]]
    return kind.label.format(noun=kind.noun, layer=node["layer"], index=node["index"])


def _node_names(graph: Graph) -> list[str]:
    """Return each node's whole name, such as "head 9.6 at ' to'"."""
    nodes = graph.nodes
    names = []
    for node, unit in zip(nodes.itertuples(), labels(nodes.assign(position=pd.NA)), strict=True):
        if node.kind == "tokens":
            names.append(word_of(graph, node.Index))
        else:
            names.append(unit if pd.isna(node.position) else f"{unit} at {word_at(graph.tokens, node.position)}")
    return names


# ---- The nodes' panels


def _node_panels(graph: Graph, wording: Wording) -> list[Panel]:
    """Return each node's panel: its figures, a token's swaps, and a unit's evidence."""
    panels = []
    for row, node in enumerate(graph.nodes.to_dict("records")):
        if node["kind"] == "tokens":
            panels.append(_token_panel(graph, node, graph.swaps[graph.swaps["node"] == row], wording))
        else:
            panels.append(Panel(_unit_facts(node, wording)))
    if graph.patches is not None:
        note = "How far it is from its baseline at each patch."
        for unit, patches in graph.patches.groupby("node"):
            distances = patches.sort_values("position")["change"].abs()
            panels[unit].add_shaded("Where it acts", note, [ShadedRow(PROMPT_KEY, distances)], unsigned=True)
    for meaning in graph._neurons.itertuples():
        panels[meaning.unit].add_meaning(meaning, graph.reference)
    _add_promoted(panels, graph)
    for unit, weights in graph._attention.itertuples(index=False):
        if is_pooled(graph):
            panels[unit].add_attention([AttentionRow(PROMPT_KEY, 0, weights)], origin="the class token")
        else:
            panels[unit].add_attention([AttentionRow(PROMPT_KEY, int(graph.nodes["position"][unit]), weights)])
    return panels


def _token_panel(graph: Graph, node: Mapping[str, Any], swaps: pd.DataFrame, wording: Wording) -> Panel:
    """Return the panel of a token or a region: what its swaps did on average, and each of them."""
    if swaps.empty:
        remedy = "Trace with check=True" if graph.checks is None else "Trace the prompt again"
        return Panel([f"It wasn't swapped for real ones, so it has no figure. {remedy} to measure it."])
    change = wording.change(node["measured"], node["stderr"])
    if len(swaps) == 1:
        return Panel([f"Swapping it for {swaps['token'].iloc[0]!r} {change}."])
    panel = Panel([f"Swapping it for another {change}, on average over {len(swaps)} swaps."])
    chips = [f"{swap.token!r} {wording.arrow(swap.measured)}" for swap in swaps.itertuples()]
    panel.add_chips("Its swaps", chips, f"What was put in, and how far {wording.metric} then fell (↓) or rose (↑).")
    return panel


def _unit_facts(node: Mapping[str, Any], wording: Wording) -> list[str]:
    """Return sentences on what removing a unit does, on the gradient's guess at that, and on a neuron's value."""
    guess = wording.change(node["effect"])
    if "measured" not in node:
        facts = [f"By the gradient's guess, which wasn't checked, removing it {guess}."]
    else:
        facts = [f"Removing it {wording.change(node['measured'])}."]
        if node["disagrees"]:
            facts.append(f"The gradient had guessed otherwise: that it {guess}.")
    if node.get("chosen_for") == "path":
        facts.append("It is in the graph because a head that matters reads it. Other units may stand in for it.")
    if node["kind"] in ("neurons", "latents"):
        values = (node["activation"], node["baseline"])
        noise = _NEGLIGIBLE_ACTIVATION * largest_size(values)
        activation, baseline = (number(value) if abs(value) >= noise else "0" for value in values)
        where = "On average over the patches" if pd.isna(node["position"]) else "Here"
        facts.append(f"{where} it is {activation}, and removing it puts it at {baseline}.")
    return facts


def _add_promoted(panels: Sequence[Panel], graph: Graph) -> None:
    """Add the tokens that each unit promotes, or for a neuron that has none, the reason."""
    for unit, tokens in graph.promoted.groupby("unit"):
        is_head = graph.nodes["kind"][unit] == "heads"
        panels[unit].add_promoted(tokens, "Here" if is_head else "When it fires")
    direct_effects = graph.edges[graph.edges["target"] < 0].groupby("source")["effect"].sum()
    direct_shares = (direct_effects / graph.nodes["effect"]).fillna(0)
    for unit in graph.nodes.index[graph.nodes["kind"] == "neurons"].difference(graph.promoted["unit"]):
        panels[unit].add_why_none_promoted(direct_shares[unit], has_target=graph._example.target is not None)


# ---- The output


def _output(graph: Graph, wording: Wording) -> Item:
    """Return the item of the answer or the target. Its panel is the one that the page opens with."""
    example = graph._example
    last_column = 0 if example.grid else len(example.tokens) - 1
    column = last_column if example.target_position is None or is_pooled(graph) else example.target_position
    facts = [*_output_facts(graph), *_check_facts(graph, wording), removal_in_words(graph)]
    if graph.template_options:
        options = ", ".join(f"{name}={value!r}" for name, value in graph.template_options.items())
        facts.append(f"The chat template was given {options}.")
    item = output_item(example, column, Panel(facts))
    if example.target is not None:
        return replace(item, figure=f"value {number(graph.metric)}")
    assert example.toward is not None
    name = f"The answer, {example.toward}"
    return replace(item, name=name, short=example.toward, figure=f"probability {percent(graph.probability)}")


def _output_facts(graph: Graph) -> list[str]:
    """Return sentences on what the unedited model gives, and on what that is compared with."""
    example = graph._example
    if example.target is not None:
        facts = [f"Here {metric_in_words(example)} is {number(graph.metric)}."]
    else:
        facts = [f"The model's likeliest answers are {likeliest_answers(graph)}."]
    if example.versus:
        facts.append(f"The answer's margin is its logit less that of {example.versus}, and is {number(graph.metric)}.")
    return facts


def _check_facts(graph: Graph, wording: Wording) -> list[str]:
    """Return a sentence on removing all the units that help, beside as many random ones. None if that wasn't done."""
    if graph.checks is None:
        return []
    helping = graph.checks.iloc[_HELPING_UNITS_ROW]
    random = graph.checks.iloc[_HELPING_UNITS_ROW + 1]
    removing = f"Removing the graph's {helping['size']} helping unit{'' if helping['size'] == 1 else 's'}"
    if graph._example.target is not None:
        outcomes = [wording.change(check["measured"]) for check in (helping, random)]
        return [f"{removing} {outcomes[0]}. Removing as many random ones {outcomes[1]}."]
    return [
        f"{removing} takes the answer's probability from {percent(graph.probability)} to "
        f"{percent(helping['probability'])}. With as many random units removed, it is {percent(random['probability'])}."
    ]
