"""A graph's edges for the explorer, among its nodes and among its groups. A guessed edge is never coloured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lch_lens.circuits import Graph
from lch_lens.plots.explorer.drawn_items import Item, Link, via_of
from lch_lens.plots.explorer.figure_wording import Tone, Wording, largest_size

_SMALLEST_SHARE = 0.005
"""A smaller share would be printed as 0%."""
_TOKEN_EDGES_AT_REST = 2
"""A token moves most later units, so only this many of its edges are drawn unless it is chosen."""


def node_links(graph: Graph, nodes: Sequence[Item], wording: Wording) -> list[Link]:
    """Return the edges among a graph's nodes: those that were measured, largest first, and then the guesses."""
    edges = graph.edges.reindex(columns=["source", "target", "via", "effect", "measured", "share"])
    edges["target"] = edges["target"].where(edges["target"] >= 0, len(nodes) - 1)
    edges["from_token"] = edges["source"].map(graph.nodes["kind"]) == "tokens"
    is_measured = edges["measured"].notna() | edges["share"].notna()
    edges = edges.assign(is_measured=is_measured, weight=edges["measured"].fillna(edges["effect"]).abs())
    is_more_than_noise = (edges["weight"] >= wording.noise) | (edges["share"].abs() >= _SMALLEST_SHARE)
    edges = edges[is_more_than_noise].sort_values(["is_measured", "weight"], ascending=False, kind="stable")

    links = _links(edges, nodes, wording)
    is_tokens_lesser = edges["from_token"] & (edges.groupby("source").cumcount() >= _TOKEN_EDGES_AT_REST)
    is_guess_among_measured = ~edges["is_measured"] & is_measured.any()
    for link, is_hidden in zip(links, is_tokens_lesser | is_guess_among_measured, strict=True):
        link.only_if_chosen = is_hidden
    return links


def group_links(graph: Graph, items: Sequence[Item], wording: Wording) -> list[Link]:
    """Return the edges among a graph's words, groups and output. `items` are its nodes, its output and its groups."""
    if graph.group_edges.empty:
        return []
    output = len(graph.nodes)
    id_of_group = {name: output + 1 + rank for rank, name in enumerate(graph.groups.index)}
    edges = graph.group_edges.reindex(columns=["source", "token", "target", "via", "effect", "measured", "share"])
    edges = edges.assign(
        from_token=edges["source"].isna(),
        source=[edge.token if pd.isna(edge.source) else id_of_group[edge.source] for edge in edges.itertuples()],
        target=[output if pd.isna(name) else id_of_group[name] for name in edges["target"]],
    )
    return _links(edges, items, wording)


def _links(edges: pd.DataFrame, items: Sequence[Item], wording: Wording) -> list[Link]:
    """Return a link for each row of a table of edges whose ends are ids of `items`."""
    falls = edges["measured"].fillna(edges["effect"])
    largest = largest_size(falls[edges["share"].isna()])
    links = []
    for edge, fall in zip(edges.itertuples(), falls, strict=True):
        share = fall / largest if math.isnan(edge.share) else edge.share
        link = Link(
            source=int(edge.source),
            target=int(edge.target),
            via=via_of(edge),
            tone=_tone(edge, wording),
            size=min(1, abs(share)),
            text=_text(edge, items[int(edge.target)], wording),
        )
        links.append(link)
    return links


def _tone(edge: Any, wording: Wording) -> Tone:
    """Return an edge's colour: by its measured fall if that has a sign, and else by whether it was measured at all."""
    tone = wording.tone(edge.measured)
    return "neutral" if tone == "unknown" and not math.isnan(edge.share) else tone


def _text(edge: Any, target: Item, wording: Wording) -> str:
    """Return a sentence on what was done to measure an edge and what came of it, or else on the gradient's guess."""
    outcomes = []
    if not math.isnan(edge.share):
        outcomes.append(_share_in_words(edge.share, target))
    if not math.isnan(edge.measured):
        outcomes.append(wording.change(edge.measured))
    if not outcomes:
        return f"Not measured. By the gradient's guess, cutting it {wording.change(edge.effect)}."
    if edge.from_token:
        return f"Swapping the source {', and '.join(outcomes)}, by any route."
    return f"Cutting this edge {', and '.join(outcomes)}."


def _share_in_words(share: float, target: Item) -> str:
    """Return what becomes of a target's activity, as in "takes away 40% of the activity of head 9.6 at ' to'"."""
    activity = f"the activity of {target.name if target.members is None else f'“{target.name}”'}"
    if abs(share) < _SMALLEST_SHARE:
        return f"moves {activity} by under 1%"
    return f"takes away {share:.0%} of {activity}" if share > 0 else f"adds {-share:.0%} to {activity}"
