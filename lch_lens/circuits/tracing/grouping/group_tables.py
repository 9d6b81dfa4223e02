"""Making a graph's `groups` and `group_edges`, from its own grouping or from the user's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import pandas as pd

from lch_lens.circuits.tracing.grouping.group_labels import label_group, name_groups
from lch_lens.circuits.tracing.grouping.group_links import (
    LEAST_CLEAR_SHARE,
    choose_links,
    token_links,
    without_weak_links,
)
from lch_lens.circuits.tracing.grouping.node_roles import NodeRoles
from lch_lens.circuits.tracing.grouping.role_merging import merge_like_roles

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

GROUP_COLUMNS = ["label", "size", "measured", "stderr", "effect"]
GROUP_EDGE_COLUMNS = ["source", "token", "target", "via", "measured", "share", "effect"]


class GroupMeasurer(Protocol):
    """Measures groups on the model. They are given as rows of the graph's nodes, by name."""

    def effects(self, groups: Mapping[str, list[int]]) -> pd.DataFrame:
        """Return the `measured` effect of each group and its `stderr`, by name."""

    def links(self, groups: Mapping[str, list[int]], links: pd.DataFrame) -> pd.DataFrame:
        """Return some links between groups of units, with their `measured` effects and their `share`s."""


def with_groups(
    graph: Graph, measurer: GroupMeasurer | None = None, groups: Mapping[str, list[int]] | None = None
) -> Graph:
    """Return a graph with its `groups`, its `group_edges` and each node's `group`.

    Args:
        measurer: Without one, the groups have only the gradient's guesses.
        groups: Each group's rows, by its name. Defaults to the units of like role.
    """
    roles = NodeRoles(graph)
    if groups is None:
        groups = name_groups(roles, merge_like_roles(roles))
    units_by_name = {name: graph._unit_nodes.index.intersection(rows).tolist() for name, rows in groups.items()}
    units_by_name = {name: rows for name, rows in units_by_name.items() if rows}

    links = choose_links(roles, units_by_name).assign(measured=math.nan, share=math.nan)
    if measurer is None:
        figures = pd.DataFrame({"measured": math.nan, "stderr": math.nan}, index=list(groups))
    else:
        figures = measurer.effects(groups)
        links = without_weak_links(roles, units_by_name, measurer.links(units_by_name, links))
    clear_links = links[links["share"] >= LEAST_CLEAR_SHARE]
    strongest_via = clear_links.drop_duplicates("source").set_index("source")["via"].dropna()
    table = figures.assign(
        label=[label_group(roles, rows, strongest_via.get(name)) for name, rows in groups.items()],
        size=[len(rows) for rows in groups.values()],
        effect=[graph.nodes["effect"][rows].sum() for rows in groups.values()],
    )
    table = table.sort_values("effect" if measurer is None else "measured", key=abs, ascending=False, kind="stable")
    name_of = {row: name for name, rows in groups.items() for row in rows}
    return replace(
        graph,
        nodes=graph.nodes.assign(group=[name_of.get(row) for row in graph.nodes.index]),
        groups=table[GROUP_COLUMNS].rename_axis("group"),
        group_edges=_edge_table(links, token_links(roles, units_by_name)),
    )


def _edge_table(*parts: pd.DataFrame) -> pd.DataFrame:
    """Return `Graph.group_edges`, from tables that each have some of its columns."""
    records = [record for part in parts for record in part.to_dict("records")]
    table = pd.DataFrame(records, columns=GROUP_EDGE_COLUMNS)
    return table.astype({"token": "Int64", "measured": float, "share": float, "effect": float})
