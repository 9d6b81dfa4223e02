"""The page of one prompt's graph."""

from __future__ import annotations

import html
import math
import os

import torch

from lch_lens.calls import public
from lch_lens.circuits import Graph
from lch_lens.circuits.tracing.graph_summary import says_answer
from lch_lens.errors import CentroidError
from lch_lens.plots.explorer.explorer_page import Column, Explorer, PageExample, write_explorer
from lch_lens.plots.explorer.figure_wording import Wording, metric_in_words
from lch_lens.plots.explorer.graph_items import (
    PROMPT_KEY,
    graph_groups,
    graph_nodes,
    is_pooled,
    removal_in_words,
    token_nodes,
)
from lch_lens.plots.explorer.graph_links import group_links, node_links
from lch_lens.plots.page import Html, Section, as_markup, folded

_MEASURING_LINE = "graph.regroup(model, {NAME: ROWS}).groups"


@public
def write_graph_page(path: str | os.PathLike[str], graph: Graph) -> None:
    """Write one self-contained page to explore a prompt's graph: what was found, its groups, and each of its nodes.

    Args:
        path: The file to write.
        graph: What `circuits.trace` returned.

    Example:
        >>> lch.plots.write_graph_page("graph.html", graph)
    """
    if not isinstance(graph, Graph):
        raise CentroidError("The page needs a path, and then what circuits.trace returned.")
    wording = _wording(graph)
    nodes = graph_nodes(graph, wording)
    groups = graph_groups(graph, nodes, wording)
    explorer = Explorer(
        title=_title(graph),
        heading=Html(f'<p class="finding">{html.escape(graph.finding)}</p>'),
        prompt_caption=_prompt_caption(graph, wording),
        legend=_legend(graph, wording),
        examples={PROMPT_KEY: PageExample(graph.tokens, graph._picture)},
        prompt_key=PROMPT_KEY,
        grid=graph._example.grid,
        columns=_columns(graph),
        nodes=nodes,
        edges=node_links(graph, nodes, wording),
        groups=groups,
        group_edges=group_links(graph, [*nodes, *groups], wording),
        first_drawing="groups" if _opens_on_groups(graph) else "nodes",
        measuring_line=_MEASURING_LINE,
        other_data={"words": _words(graph)},
        sections=_method_and_tables(graph),
    )
    write_explorer(path, explorer)


def _wording(graph: Graph) -> Wording:
    """Return the words for a graph's figures. Its metric is known only to within the rounding of its dtype."""
    units = graph._unit_nodes
    rounding = abs(graph.metric) * torch.finfo(getattr(torch, graph.computed_in or "float32")).eps
    return Wording.of(graph._example, units.get("measured", units["effect"]), rounding)


def _title(graph: Graph) -> str:
    """Return a title such as "Why gpt2 says ' are'", which claims that only if the model does say so."""
    example = graph._example
    model = graph._provenance.model
    if example.target is not None:
        return f"What drives {example.target} in {model}"
    if says_answer(graph):
        return f"Why {model} says {example.toward}" + (f", not {example.versus}" if example.versus else "")
    if example.versus:
        return f"How {model} weighs {example.toward} against {example.versus}"
    return f"What moves {model} toward {example.toward}"


def _opens_on_groups(graph: Graph) -> bool:
    """Return whether the page starts with the groups. It doesn't for an old file, whose nodes alone are measured."""
    return not graph.groups.empty and (graph.checks is None or bool(graph.groups["measured"].notna().any()))


def _columns(graph: Graph) -> list[Column]:
    """Return the columns of the drawing of all nodes: one for each position, or one for all of an image's patches."""
    if is_pooled(graph):
        return [Column("all patches")]
    tokens = [token.removeprefix("patch ") for token in graph.tokens] if graph._example.grid else graph.tokens
    return [Column(token, position) for position, token in enumerate(tokens)]


def _words(graph: Graph) -> list[dict[str, object]]:
    """Return the JSON of the prompt's tokens, each with its node if it has one, or of an image's regions."""
    grid = graph._example.grid
    if grid is None:
        node_at = token_nodes(graph)
        return [{"text": text, "node": node_at.get(position)} for position, text in enumerate(graph.tokens)]
    if graph.regions is None:  # An old file has single patches, which were never swapped.
        return []
    patches = graph.regions["position"] - (len(graph.tokens) - math.prod(grid))
    from_the_left = (patches % grid[1]).groupby(graph.regions["node"]).mean().sort_values().index
    return [
        {"text": graph.nodes["token"][node], "node": node, "patches": patches[graph.regions["node"] == node].tolist()}
        for node in from_the_left
    ]


def _prompt_caption(graph: Graph, wording: Wording) -> str:
    """Return the words under the prompt, which say what its shades are, or why it has none."""
    part = "region" if graph._example.grid else "word"
    if graph.checks is None:
        return f"No {part} is shaded, since with check=False none was swapped. All figures here are guesses."
    if graph.swaps.empty:
        return f"No {part} is shaded, since none was swapped for a real one when this graph was traced."
    others = "the counterfactual's" if graph._has_counterfactual else "others"
    caption = f"Swapping a blue {part} for {others} lowers {wording.metric} (↓); orange raises it (↑); "
    caption += "unshaded is within error."
    has_unswapped = not graph._example.grid and len(token_nodes(graph)) < len(graph.tokens)
    return f"{caption} Grey wasn't measured." if has_unswapped else caption


def _legend(graph: Graph, wording: Wording) -> list[str]:
    """Return sentences on how to read the drawings, which differ if nothing was measured."""
    route = "Read from the bottom up. Choose a group of units to see them, their evidence and all their edges."
    if graph.checks is None:
        shades = f"By the gradient's guess, removing a blue box lowers {wording.metric}, and an orange one raises it."
        return [route, shades, "The lines are guesses too. Trace with check=True to measure them."]
    return [
        route,
        f"Removing a blue box lowers {wording.metric} (↓). Removing an orange one raises it (↑).",
        "A line is blue or orange by what cutting it does, and thicker if it matters more. A grey one comes from the "
        "input, is indirect, or is only a guess. Cutting a line can do more or less than removing its box.",
    ]


def _method_and_tables(graph: Graph) -> list[Section]:
    """Return the page's last sections: how its figures were got, and the graph's tables, folded away."""
    example = graph._example
    method = (
        f"The metric is {metric_in_words(example)}. {removal_in_words(graph)} A unit's activity is how far it "
        "is from that. An edge is cut by showing its target alone the source removed. A ± is a standard error over "
        "the swaps. The graph shows what is needed most, not all that adds to the metric. In the tables, “measured” is "
        "how far the metric really fell, and “effect” is the gradient's guess at that."
    )
    tables = {"The checks": graph.checks, "Every group": graph.groups.reset_index(), "Every node": graph.nodes}
    folded_tables = [folded(title, as_markup(table)) for title, table in tables.items() if table is not None]
    return [("Method", method), *(("", table) for table in folded_tables)]
