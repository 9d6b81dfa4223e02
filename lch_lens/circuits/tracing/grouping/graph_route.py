"""Choosing the one route through a graph's groups that its finding describes.

The route is built around the group that best carries a word that matters. It goes one group upstream of that and on to
a token, and downstream toward the output. Every step is a measured edge that helps the answer.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lch_lens.circuits.tracing.grouping.group_links import words_that_matter
from lch_lens.circuits.tracing.grouping.node_roles import NodeRoles

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

_LEAST_SHARE = 0.15
"""A group upstream is on the route only if it gives the central group this share of its departure from its baseline."""
_WORTH_OF_KNOWN_PATTERN = 2
"""Heads of a known pattern, such as previous-token heads, tell a reader more, so their edge counts this many times."""
_MOST_LATER_GROUPS = 2


def main_route(graph: Graph) -> pd.DataFrame:
    """Return the rows of `group_edges` along one strong route that helps the answer, in order. It may be empty."""
    roles = NodeRoles(graph)
    edges = graph.group_edges
    centre = _central_group(roles)
    if centre is None:
        return edges[:0]
    upstream = _step_upstream(roles, centre)
    groups = [*edges["source"][upstream], centre]
    return edges.loc[[*_step_from_token(roles, groups[0]), *upstream, *_steps_downstream(edges, groups)]]


def _units_of(roles: NodeRoles, group: str) -> list[int]:
    """Return the rows of a group's units."""
    units = roles.graph._unit_nodes
    return units.index[units["group"] == group].tolist()


def _central_group(roles: NodeRoles) -> str | None:
    """Return the helping group with the largest product of its effect and that of a word which it attends to.

    If no such group attends to a word that matters, it is the one with the largest effect.
    """
    graph = roles.graph
    edges = graph.group_edges
    direct = edges[edges["target"].isna()].set_index("source")["measured"]
    effects = np.fmax(graph.groups["measured"], direct.reindex(graph.groups.index))
    effects = effects[(effects > 0) & effects.index.isin(edges["source"][edges["measured"] > 0])]
    if effects.empty:
        return None
    words = words_that_matter(graph).groupby(graph.nodes["token"]).max()
    carried = effects * [words.reindex(roles.words_read(_units_of(roles, name))).max() for name in effects.index]
    return str(carried.idxmax() if (carried > 0).any() else effects.idxmax())


def _step_upstream(roles: NodeRoles, group: str) -> list[int]:
    """Return the row of the strongest edge that brings a group something from another position, or no row."""
    edges = roles.graph.group_edges
    position = roles.position(_units_of(roles, group))
    incoming = edges[(edges["target"] == group) & (edges["measured"] > 0) & (edges["share"] >= _LEAST_SHARE)]
    strengths = {}
    for edge in incoming.itertuples():
        sources = _units_of(roles, edge.source)
        if position is None or roles.position(sources) != position or roles.words_read(sources):
            strengths[edge.Index] = edge.measured * (_WORTH_OF_KNOWN_PATTERN if roles.pattern(sources) else 1)
    return [max(strengths, key=strengths.__getitem__)] if strengths else []


def _step_from_token(roles: NodeRoles, group: str) -> list[int]:
    """Return the row of the edge from the token that matters most to a group, or no row. Words it reads come first."""
    nodes = roles.graph.nodes
    edges = roles.graph.group_edges
    incoming = edges[edges["token"].notna() & (edges["target"] == group)]
    if incoming.empty:
        return []
    tokens = nodes.loc[incoming["token"]].set_index(incoming.index)
    is_read = tokens["token"].isin(roles.words_read(_units_of(roles, group)))
    strengths = incoming["share"] * tokens["measured"]
    strengths = strengths[is_read] if is_read.any() else strengths
    return [strengths.idxmax()] if strengths.max() > 0 else []


def _steps_downstream(edges: pd.DataFrame, groups: list[str]) -> list[int]:
    """Return the rows of the edges from the last of some groups to the output, or as far toward it as they help."""
    visited = list(groups)
    steps: list[int] = []
    while True:
        onward = edges[(edges["source"] == visited[-1]) & (edges["measured"] > 0) & ~edges["target"].isin(visited)]
        to_output = onward.index[onward["target"].isna()].tolist()
        onward = onward[onward["share"] > 0]
        if to_output or onward.empty or len(steps) == _MOST_LATER_GROUPS:
            return steps + to_output
        steps.append(onward["measured"].idxmax())
        visited.append(edges["target"][steps[-1]])
