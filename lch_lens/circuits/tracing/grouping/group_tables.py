"""Making a graph's `groups` and `group_edges`, from its own grouping or from the user's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import pandas as pd

from lch_lens.circuits.tracing.grouping.group_labels import label_group, name_groups
from lch_lens.circuits.tracing.grouping.group_links import (
    choose_links,
    indirect_links,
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

    def effects(self, groups: Mapping[Any, list[int]]) -> pd.DataFrame:
        """Return the `measured` effect of each group and its `stderr`, under the same keys."""

    def links(self, groups: Mapping[str, list[int]], links: pd.DataFrame) -> pd.DataFrame:
        """Return some links between groups of units, with their `measured` effects and their `share`s."""

    def moved_shares(self, groups: Mapping[str, list[int]], sources: Sequence[str]) -> pd.DataFrame:
        """Return the `share` that removing each `source` takes from each other group, the `target`, by any route."""


def with_groups(
    graph: Graph, measurer: GroupMeasurer | None = None, groups: Mapping[str, list[int]] | None = None
) -> Graph:
    """Return a graph with its `groups`, its `group_edges` and each node's `group`.

    Args:
        measurer: Without one, the groups have only the gradient's guesses.
        groups: Each group's rows, by its name. Defaults to the units of like role.
    """
    roles = NodeRoles(graph)
    members = merge_like_roles(roles) if groups is None else list(groups.values())
    table = pd.DataFrame(
        {
            "size": [len(rows) for rows in members],
            "effect": [graph.nodes["effect"].to_numpy()[rows].sum() for rows in members],
        },
        columns=GROUP_COLUMNS,
    ).astype({"measured": float, "stderr": float})
    if measurer is not None:
        table[["measured", "stderr"]] = measurer.effects(dict(enumerate(members)))
    effects = table["effect" if measurer is None else "measured"]
    names = name_groups(roles, members, effects) if groups is None else list(groups)
    groups = dict(zip(names, members, strict=True))

    is_unit = (graph.nodes["kind"] != "tokens").tolist()
    units = {name: [row for row in rows if is_unit[row]] for name, rows in groups.items()}
    units = {name: rows for name, rows in units.items() if rows}
    links = choose_links(roles, units).assign(measured=math.nan, share=math.nan)
    if measurer is not None:
        links = without_weak_links(roles, units, measurer.links(units, links))
        dead_ends = [name for name in units if name not in set(links["source"])]
        if dead_ends:
            links = _edge_table(links, indirect_links(roles, units, measurer.moved_shares(units, dead_ends)))
    labels = [label_group(roles, rows, links[links["source"] == name]) for name, rows in groups.items()]
    table = table.assign(group=names, label=labels).loc[effects.abs().sort_values(ascending=False, kind="stable").index]
    name_of = {row: name for name, rows in groups.items() for row in rows}
    return replace(
        graph,
        nodes=graph.nodes.assign(group=[name_of.get(row) for row in graph.nodes.index]),
        groups=table.set_index("group"),
        group_edges=_edge_table(links, token_links(roles, units)),
    )


def _edge_table(*parts: pd.DataFrame) -> pd.DataFrame:
    """Return `Graph.group_edges`, from tables that each have some of its columns."""
    records = [record for part in parts for record in part.to_dict("records")]
    table = pd.DataFrame(records, columns=GROUP_EDGE_COLUMNS)
    return table.astype({"token": "Int64", "measured": float, "share": float, "effect": float})
