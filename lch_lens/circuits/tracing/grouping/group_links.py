"""Choosing the few edges between a graph's groups, and those from its tokens to the groups."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lch_lens.circuits.tracing.grouping.node_roles import NodeRoles
from lch_lens.circuits.tracing.node_edges import LOGITS

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

_MOST_LINKS = 16
"""Each costs up to two rows of a pass to measure."""
_WEAKEST_EXTRA_LINK = 0.05
"""Beyond each group's strongest link, a link needs this share of the strength of the strongest of all."""
_WEAKEST_WORD = 0.15
"""A token matters if its measured effect is at least this share of the largest token's."""
_LEAST_STANDARD_ERRORS = 2
_LEAST_TOKEN_SHARE = 0.2
_LINKS_OF_A_TOKEN = 2
_WEAKEST_LAST_LINK = 1 / 3
LEAST_CLEAR_SHARE = 0.1
"""An edge with a smaller share is put in no label, and is no part of the main route."""
_LONGEST_ROUTE = 3
"""How many groups the main route may pass through."""


def choose_links(roles: NodeRoles, groups: Mapping[str, list[int]]) -> pd.DataFrame:
    """Return the links worth measuring, strongest first: each group's strongest one onward, and the best of the rest.

    The columns are the groups' names `source` and `target`, which is missing for the output, `via` and `effect`.
    """
    name_of = {row: name for name, rows in groups.items() for row in rows}
    edges = roles.edges.assign(
        source=roles.edges["source"].map(name_of),
        target=roles.edges["target"].map(name_of | {LOGITS: None}),
        taken=roles.edges["strength"].where(roles.edges["strength"] > roles.edges["best"].abs(), 0),
    )
    edges = edges[edges["source"] != edges["target"]]
    links = edges.groupby(["source", "target", "via"], dropna=False, as_index=False)[["effect", "best", "taken"]].sum()
    # Effects of opposite signs cancel, while the shares that a source takes from its targets don't.
    links["strength"] = pd.concat([links["best"].abs(), links["taken"]], axis=1).max(axis=1)
    links = links.sort_values("strength", ascending=False, kind="stable", ignore_index=True)

    is_needed = ~links.duplicated("source")
    is_strong = links["strength"] >= _WEAKEST_EXTRA_LINK * links["strength"].max()
    extra = links.index[~is_needed & is_strong][: max(_MOST_LINKS - is_needed.sum(), 0)]
    return links.loc[is_needed | links.index.isin(extra), ["source", "target", "via", "effect"]].reset_index(drop=True)


def without_weak_links(roles: NodeRoles, groups: Mapping[str, list[int]], links: pd.DataFrame) -> pd.DataFrame:
    """Return measured links, strongest first, without those that proved weak and aren't their source's strongest."""
    importance = {name: roles.importance[rows].sum() for name, rows in groups.items()}
    strength = np.fmax(links["measured"].abs(), links["share"].clip(0, 1) * links["target"].map(importance))
    strength = strength.sort_values(ascending=False, kind="stable")
    links = links.loc[strength.index]
    return links[~links.duplicated("source") | (strength >= _WEAKEST_EXTRA_LINK * strength.max())]


def main_route(graph: Graph) -> pd.DataFrame:
    """Return the rows of `group_edges` along one strong route that helps the answer, from its start to the output.

    It is followed upstream, each time along the edge with the largest share, and ends at a token if one has an edge.
    """
    edges = graph.group_edges
    to_output = edges[edges["target"].isna() & (edges["measured"] > 0)]
    if to_output.empty:
        return to_output
    # Only heads can bring a word from elsewhere, so a route through them explains more.
    has_heads = to_output["source"].isin(graph.nodes["group"][graph.nodes["kind"] == "heads"])
    is_strong = to_output["measured"] >= _WEAKEST_LAST_LINK * to_output["measured"].max()
    last_links = to_output[has_heads & is_strong] if (has_heads & is_strong).any() else to_output
    route = [last_links["measured"].idxmax()]
    while pd.notna(group := edges["source"][route[0]]):
        incoming = edges[(edges["target"] == group) & (edges["share"] >= LEAST_CLEAR_SHARE)]
        from_groups = incoming[incoming["source"].notna() & ~incoming["source"].isin(edges["source"][route])]
        from_tokens = incoming[incoming["token"].notna()]
        options = from_groups if len(from_groups) and len(route) < _LONGEST_ROUTE else from_tokens
        if options.empty:
            break
        route.insert(0, options["share"].idxmax())
    return edges.loc[route]


def words_that_matter(graph: Graph) -> pd.Series:
    """Return the measured effects of the tokens whose swaps clearly moved the metric, largest first, by their rows."""
    nodes = graph.nodes
    if graph.swaps.empty:
        return pd.Series(dtype=float)
    tokens = nodes[nodes["kind"] == "tokens"].sort_values("measured", key=abs, ascending=False)
    sizes = tokens["measured"].abs()
    is_clear = sizes > _LEAST_STANDARD_ERRORS * tokens["stderr"].fillna(0)
    return tokens["measured"][is_clear & (sizes >= _WEAKEST_WORD * sizes.max())]


def token_shares(roles: NodeRoles, rows: list[int]) -> pd.Series:
    """Return, by token, how much of some units' departure from their baselines its swaps take away.

    That is the mean of the units' own shares, each weighted by the size of its measured effect.
    """
    edges = roles.graph.edges
    from_tokens = edges[edges["source"].map(roles.graph.nodes["kind"]).eq("tokens") & edges["target"].isin(rows)]
    sizes = roles.effects[rows].abs()
    weighted = from_tokens["share"] * from_tokens["target"].map(sizes / sizes.sum())
    return weighted.groupby(from_tokens["source"]).sum()


def token_links(roles: NodeRoles, groups: Mapping[str, list[int]]) -> pd.DataFrame:
    """Return the edges from each token that matters to the groups that it moves most: `token`, `target` and `share`.

    A swap moves all that is downstream of it, so the groups at the token or attending to it come before the others.
    """
    words = words_that_matter(roles.graph)
    links = []
    for name, rows in groups.items() if len(words) else ():
        focus = roles.focus(rows)
        places = {roles.position(rows), None if focus is None else focus.position} - {None}
        shares = token_shares(roles, rows)
        for token, share in shares[shares.index.isin(words.index)].items():
            is_reader = roles.position([token]) in places
            links.append((token, name, share, is_reader, share * roles.importance[rows].sum()))
    table = pd.DataFrame(links, columns=["token", "target", "share", "is_reader", "strength"])
    table = table.astype({"is_reader": bool})
    table = table[table["share"] >= _LEAST_TOKEN_SHARE].sort_values(["is_reader", "strength"], ascending=False)
    rank = table.groupby("token").cumcount()
    is_shown = (rank == 0) | (table["is_reader"] & (rank < _LINKS_OF_A_TOKEN))
    return table.loc[is_shown, ["token", "target", "share"]]
