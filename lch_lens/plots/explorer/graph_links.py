"""A graph's edges for the explorer, among its nodes and among its groups. A guessed edge is never coloured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lch_lens.circuits import Graph
from lch_lens.circuits.tracing.grouping.graph_route import main_routes
from lch_lens.circuits.tracing.grouping.group_links import link_effects, strong_words
from lch_lens.plots.explorer.drawn_items import Item, Link, via_of
from lch_lens.plots.explorer.figure_wording import Tone, Wording, largest_size

_SMALLEST_SHARE = 0.005
"""A smaller share would be printed as 0%."""
_LARGE_SHARE = 0.5
_WORDS_AT_REST = 5
"""A token moves most later units. So while no node is chosen, only this many tokens have an edge drawn."""
_GROUP_EDGES_AT_REST = 6
_UNIT_EDGES_AT_REST = 20
_OUTPUT_EDGES_AT_REST = 8


def node_links(graph: Graph, nodes: Sequence[Item], wording: Wording) -> list[Link]:
    """Return the edges among a graph's nodes: those that were measured, largest first, and then the guesses."""
    edges = graph.edges.reindex(columns=["source", "target", "via", "effect", "measured", "share"])
    edges["target"] = edges["target"].where(edges["target"] >= 0, len(nodes) - 1)
    edges["from_token"] = edges["source"].map(graph.nodes["kind"]) == "tokens"
    edges["is_measured"] = edges["measured"].notna() | edges["share"].notna()
    edges["weight"] = edges["measured"].fillna(edges["effect"]).abs()
    is_more_than_noise = (edges["weight"] >= wording.noise) | (edges["share"].abs() >= _SMALLEST_SHARE)
    edges = edges[is_more_than_noise].sort_values(["is_measured", "weight"], ascending=False, kind="stable")

    links = _links(edges, nodes, wording)
    is_into_output = ~edges["from_token"] & (edges["target"] == len(nodes) - 1)
    is_at_rest = (
        _first(edges["from_token"] & ~edges["source"].duplicated(), _WORDS_AT_REST)
        | _first(is_into_output, _OUTPUT_EDGES_AT_REST)
        | _first(~edges["from_token"] & ~is_into_output, _UNIT_EDGES_AT_REST)
    )
    for link, is_drawn in zip(links, is_at_rest, strict=True):
        link.only_if_chosen = not is_drawn
    return links


def group_links(graph: Graph, items: Sequence[Item], wording: Wording) -> list[Link]:
    """Return the edges among a graph's words, groups and output. `items` are its nodes, its output and its groups."""
    if graph.group_edges.empty:
        return []
    output = len(graph.nodes)
    id_of_group = {name: output + 1 + rank for rank, name in enumerate(graph.groups.index)}
    edges = graph.group_edges.reindex(columns=["source", "token", "target", "via", "effect", "measured", "share"])
    weights = link_effects(graph)
    edges = edges.assign(
        weight=weights.abs(),
        # Of a token's edges, those by which it helps the answer come first.
        rank=weights.where(edges["source"].isna(), weights.abs()),
        from_token=edges["source"].isna(),
        source=[edge.token if pd.isna(edge.source) else id_of_group[edge.source] for edge in edges.itertuples()],
        target=[output if pd.isna(name) else id_of_group[name] for name in edges["target"]],
    )
    route = list(dict.fromkeys(row for steps in main_routes(graph) for row in steps.index))
    others = edges.drop(route).sort_values("rank", ascending=False, kind="stable")
    edges = pd.concat([edges.loc[route], others])

    links = _links(edges, items, wording)
    is_at_rest = _group_edges_at_rest(edges, strong_words(graph), route)
    for link, row in zip(links, edges.index, strict=True):
        link.on_route = row in route
        link.only_if_chosen = not (is_at_rest[row] or link.on_route)
    return links


def _group_edges_at_rest(edges: pd.DataFrame, words: pd.Index, route: Sequence[int]) -> pd.Series:
    """Return which of the groups' edges, given in falling order of importance, are drawn while nothing is chosen.

    Each group and each of the strong `words` has its first edge. Such a word also leads into any group on the `route`
    that it moves much, and into any group that would otherwise seem to read nothing.
    """
    from_group = ~edges["from_token"]
    from_strong_word = edges["token"].isin(words)
    is_sources_first = ~edges["source"].duplicated()
    is_drawn = (is_sources_first & (from_group | from_strong_word)) | _first(from_group, _GROUP_EDGES_AT_REST)
    is_into_route = edges["target"].isin(edges["target"][route]) & (edges["share"] >= _LARGE_SHARE)
    is_drawn |= from_strong_word & is_into_route
    targets_of_words = edges["target"].where(from_strong_word)
    is_only_input = from_strong_word & ~targets_of_words.duplicated() & ~edges["target"].isin(edges["target"][is_drawn])
    return is_drawn | is_only_input


def _first(is_candidate: pd.Series, count: int) -> pd.Series:
    """Return which rows are among the first `count` candidates."""
    return is_candidate & (is_candidate.cumsum() <= count)


def _links(edges: pd.DataFrame, items: Sequence[Item], wording: Wording) -> list[Link]:
    """Return a link for each row of a table of edges, whose ends are ids of `items`, as thick as its `weight`."""
    largest = largest_size(edges["weight"])
    return [
        Link(
            source=int(edge.source),
            target=int(edge.target),
            via=via_of(edge),
            tone=_tone(edge, wording),
            size=math.sqrt(edge.weight / largest),  # One edge often dwarfs the rest.
            text=_text(edge, items[int(edge.source)], items[int(edge.target)], wording),
        )
        for edge in edges.itertuples()
    ]


def _tone(edge: Any, wording: Wording) -> Tone:
    """Return an edge's colour: by its measured fall if that has a sign, and else by whether it was measured at all."""
    tone = wording.tone(edge.measured)
    return "neutral" if tone == "unknown" and not math.isnan(edge.share) else tone


def _text(edge: Any, source: Item, target: Item, wording: Wording) -> str:
    """Return a sentence on what was done to measure an edge and what came of it, or else on the gradient's guess."""
    outcomes = []
    if not math.isnan(edge.share):
        outcomes.append(_share_in_words(edge.share, target))
    if not math.isnan(edge.measured):
        outcomes.append(wording.change(edge.measured))
    if not outcomes:
        return f"Not measured. By the gradient's guess, cutting it {wording.change(edge.effect)}."
    if edge.from_token:
        return f"Swapping {source.name} {', and '.join(outcomes)}, by any route."
    if math.isnan(edge.measured):
        return f"Removing “{source.name}” {outcomes[0]}, by any route. It has no strong direct edge."
    return f"Cutting this edge {', and '.join(outcomes)}."


def _share_in_words(share: float, target: Item) -> str:
    """Return what becomes of a target's activity, as in "takes away 40% of the activity of head 9.6 at ' to'"."""
    activity = f"the activity of {target.name if target.members is None else f'“{target.name}”'}"
    if abs(share) < _SMALLEST_SHARE:
        return f"moves {activity} by under 1%"
    if share > 1:
        return f"more than undoes {activity} ({share:.0%} of it)"
    return f"takes away {share:.0%} of {activity}" if share > 0 else f"adds {-share:.0%} to {activity}"
