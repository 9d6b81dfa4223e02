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

_MOST_LINKS = 14
"""Each costs up to two rows of a pass to measure."""
_WEAKEST_EXTRA_LINK = 0.05
"""Beyond each group's strongest link, a link needs this share of the strength of the strongest of all."""
_WEAKEST_LINK = 0.015
"""Even a group's strongest link needs this share."""
_WEAKEST_SHARE_OF_SOURCE = 0.05
"""Once it is measured, a link also needs this share of the importance of the group that it leaves."""
_WORTH_OF_LINK_TO_OPPONENT = 0.25
"""What a group that hinders the answer reads is less of the mechanism, so a link into one counts for only this much."""
_WEAKEST_WORD = 0.15
"""A token matters if its measured effect is at least this share of the largest token's."""
_WEAKEST_MAIN_WORD = 1 / 3
_MOST_MAIN_WORDS = 4
_LEAST_STANDARD_ERRORS = 2
_LEAST_TOKEN_SHARE = 0.05
_LEAST_INDIRECT_SHARE = 0.1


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
    opponents = [name for name, rows in groups.items() if not roles.helps[rows].any()]
    links.loc[links["target"].isin(opponents), "strength"] *= _WORTH_OF_LINK_TO_OPPONENT
    links = links.sort_values("strength", ascending=False, kind="stable", ignore_index=True)

    links = links[_is_worth_showing(links["source"], links["strength"])]
    is_needed = ~links.duplicated("source")
    extra = links.index[~is_needed][: max(_MOST_LINKS - is_needed.sum(), 0)]
    return links.loc[is_needed | links.index.isin(extra), ["source", "target", "via", "effect"]].reset_index(drop=True)


def _is_worth_showing(sources: pd.Series, strengths: pd.Series) -> pd.Series:
    """Return whether each of some links, which are sorted from the strongest down, is strong enough."""
    return strengths >= np.where(sources.duplicated(), _WEAKEST_EXTRA_LINK, _WEAKEST_LINK) * strengths.max()


def without_weak_links(roles: NodeRoles, groups: Mapping[str, list[int]], links: pd.DataFrame) -> pd.DataFrame:
    """Return measured links, strongest first, without those that proved weak."""
    importance = {name: roles.importance[rows].sum() for name, rows in groups.items()}
    strength = np.fmax(links["measured"].abs(), links["share"].clip(0, 1) * links["target"].map(importance))
    strength = strength[strength >= _WEAKEST_SHARE_OF_SOURCE * links["source"].map(importance)]
    strength = strength.sort_values(ascending=False, kind="stable")
    links = links.loc[strength.index]
    return links[_is_worth_showing(links["source"], strength)]


def indirect_links(roles: NodeRoles, groups: Mapping[str, list[int]], moved: pd.DataFrame) -> pd.DataFrame:
    """Return one link onward from each group that acts through units outside the graph, if it moves another group.

    `moved` has the `share` that each such `source` takes from each `target`. A removal moves all that is downstream of
    it, so heads that attend to the source's word come first, then groups that help, and then those that move most.
    """
    tokens = roles.graph.tokens

    def rank(source: str, target: str, share: float) -> tuple[bool, bool, float]:
        position = roles.position(groups[source])
        rows = groups[target]
        is_read = position is not None and tokens[position] in roles.words_read(rows)
        helps = bool(roles.helps[rows].any())
        return is_read and helps, helps, abs(share) * roles.importance[rows].sum()

    clear = moved[moved["share"].abs() >= _LEAST_INDIRECT_SHARE]
    best_first = sorted(clear.index, key=lambda row: rank(*clear.loc[row]), reverse=True)
    return clear.loc[best_first].drop_duplicates("source")


def link_effects(graph: Graph) -> pd.Series:
    """Return how much each of a graph's `group_edges` helps the answer: its measured fall, or else the guess.

    An edge by any route has no fall of its own, so it counts for the part of its target that its source explains. It
    can't matter more than the source itself does.
    """
    edges = graph.group_edges
    of_groups = graph.groups["measured"]
    of_tokens = edges["token"].map(graph.nodes.get("measured", graph.nodes["effect"])).astype(float)
    most = of_tokens.fillna(edges["source"].map(of_groups).astype(float)).abs()
    explained = (edges["share"] * edges["target"].map(of_groups)).astype(float).clip(-most, most)
    return edges["measured"].astype(float).fillna(explained).fillna(edges["effect"].astype(float))


def last_token(graph: Graph) -> int | None:
    """Return the row of the node of the prompt's last token, if it has one."""
    nodes = graph.nodes
    is_last = (nodes["kind"] == "tokens") & nodes["position"].eq(len(graph.tokens) - 1).fillna(False)
    return int(is_last.idxmax()) if is_last.any() else None


def main_words(graph: Graph) -> pd.Series:
    """Return the measured effects of the few tokens that the answer rests on most, largest first, by their rows.

    The last token is left out. It sets the question, so it nearly always matters.
    """
    words = words_that_matter(graph)
    helping = words[(words > 0) & (words.index != last_token(graph))]
    return helping[helping >= _WEAKEST_MAIN_WORD * helping.max()].head(_MOST_MAIN_WORDS)


def strong_words(graph: Graph) -> pd.Index:
    """Return the rows of the main words, and of any token that matters as much: the last one, or one that hinders."""
    sizes = words_that_matter(graph).abs()
    main = main_words(graph)
    return sizes.index[sizes >= (main.min() if len(main) else sizes.max())]


def words_that_matter(graph: Graph) -> pd.Series:
    """Return the measured effects of the tokens whose swaps clearly moved the metric, largest first, by their rows."""
    nodes = graph.nodes
    if graph.swaps.empty:
        return pd.Series(dtype=float)
    tokens = nodes[nodes["kind"] == "tokens"].sort_values("measured", key=abs, ascending=False)
    sizes = tokens["measured"].abs()
    is_clear = sizes > _LEAST_STANDARD_ERRORS * tokens["stderr"].fillna(0)
    return tokens["measured"][is_clear & (sizes >= _WEAKEST_WORD * sizes.max())]


def token_links(roles: NodeRoles, groups: Mapping[str, list[int]]) -> pd.DataFrame:
    """Return a few edges from the tokens that matter to the groups that they move: `token`, `target` and `share`.

    The share is the mean of the members' own, each weighted by the size of its measured effect.

    A swap moves all that is downstream of it, so a token is joined only to the groups that attend to it, and to the one
    at its own position that it moves most. A strong word with neither is joined to the helping group that it moves
    most, and heads that attend to no word that matters are joined to the main word that moves them most.
    """
    graph = roles.graph
    shares = {token: np.zeros(len(graph.nodes)) for token in words_that_matter(graph).index}
    for edge in graph.edges[graph.edges["source"].isin(shares)].itertuples():
        shares[edge.source][edge.target] = edge.share
    links = []
    for name, rows in groups.items():
        sizes = np.abs(roles.effects[rows])
        position = roles.position(rows)
        words_read = roles.words_read(rows)
        for token, by_node in shares.items():
            moved = by_node[rows] @ sizes
            if moved > _LEAST_TOKEN_SHARE * sizes.sum():
                is_here = position is not None and position == roles.position([token])
                is_read = not is_here and graph.nodes["token"][token] in words_read
                links.append(
                    (
                        token,
                        name,
                        moved / sizes.sum(),
                        is_read,
                        is_here,
                        roles.helps[rows].any(),
                        moved * abs(roles.effects[token]),
                    )
                )
    table = pd.DataFrame(links, columns=["token", "target", "share", "is_read", "is_here", "helps", "strength"])
    table = table.astype({"is_read": bool, "is_here": bool}).sort_values(["helps", "strength"], ascending=False)
    nearby = pd.concat([table[table["is_read"]], table[table["is_here"]].drop_duplicates("token")])
    of_main_words = table[table["token"].isin(main_words(graph).index)]
    unjoined = table[table["token"].isin(strong_words(graph).difference(nearby["token"]))].drop_duplicates("token")
    shown = pd.concat([nearby, unjoined])
    readers = [name for name, rows in groups.items() if roles.words_read(rows) and name not in set(shown["target"])]
    shown = pd.concat([shown, of_main_words[of_main_words["target"].isin(readers)].drop_duplicates("target")])
    return shown.sort_values("token", kind="stable")[["token", "target", "share"]]
