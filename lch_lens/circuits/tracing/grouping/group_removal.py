"""Measuring groups on the model: their members are removed or swapped together, and no figure is a sum of theirs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Int
from torch import Tensor

from lch_lens.circuits.tracing.node_gradients import Node
from lch_lens.circuits.tracing.removals.graph_paths import GraphPath, find_projections, path_changes, path_effects
from lch_lens.circuits.tracing.removals.variants import Variant, VariantRunner

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph


@dataclass(frozen=True)
class GroupRemoval:
    """Measures groups of a graph's nodes, which are given as their rows, by name."""

    graph: Graph
    runner: VariantRunner
    vectors: Mapping[int, Node]
    """The value and the baseline of each of the graph's units, by its row."""

    def effects(self, groups: Mapping[str, list[int]]) -> pd.DataFrame:
        """Return each group's `measured` effect, and if it holds tokens, the `stderr` over their swaps."""
        nodes = self.graph.nodes
        # A group of one node was measured with the nodes.
        alone = {name: rows[0] for name, rows in groups.items() if len(rows) == 1 and "measured" in nodes}
        variants = {name: self._variants(rows) for name, rows in groups.items() if name not in alone}
        all_falls = iter(
            self.runner.falls([variant for of_group in variants.values() for variant in of_group]).tolist()
        )
        figures = {name: (nodes["measured"][row], nodes["stderr"][row]) for name, row in alone.items()}
        for name, of_group in variants.items():
            falls = pd.Series([next(all_falls) for _ in of_group])
            has_tokens = (nodes["kind"][groups[name]] == "tokens").any()
            # A counterfactual's one swap has no error.
            figures[name] = (falls.mean(), np.nan_to_num(falls.sem()) if has_tokens else math.nan)
        return pd.DataFrame([figures[name] for name in groups], index=list(groups), columns=["measured", "stderr"])

    def _variants(self, rows: list[int]) -> list[Variant]:
        """Return the passes that measure a group. Its tokens take their first swaps together, then their second."""
        nodes = self.graph.nodes
        regions = self.graph.regions
        removed = self._ids([row for row in rows if row in self.vectors])
        swaps = self.graph.swaps[self.graph.swaps["node"].isin(rows)]
        if swaps.empty:
            return [Variant(removed)]
        positions = nodes["position"].rename_axis("node").reset_index() if regions is None else regions
        swaps = swaps.assign(turn=swaps.groupby("node").cumcount()).merge(positions, on="node")
        return [
            Variant(removed, dict(zip(turn["position"].tolist(), turn["token_id"].tolist(), strict=True)))
            for _, turn in swaps.groupby("turn")
        ]

    def _ids(self, rows: list[int]) -> Int[Tensor, " chosen"]:
        """Return the ids by which some of the graph's units are removed."""
        return self.runner.units.ids(self.graph.nodes.loc[rows])

    def links(self, groups: Mapping[str, list[int]], links: pd.DataFrame) -> pd.DataFrame:
        """Return some links between groups of units, with the `measured` effects and `share`s of path patching.

        A link's share is the mean of those of its target's members, each weighted by the size of its effect.
        """
        edges = self.graph.edges
        # These are the heads whose queries, keys and values can be told apart.
        by_input = edges.dropna(subset="via")["target"].unique()

        entered = []
        for link in links.itertuples():
            members = [] if pd.isna(link.target) else groups[link.target]
            entered.append([row for row in members if (row in by_input) == pd.notna(link.via)])
        paths = [
            GraphPath(self._ids(groups[link.source]), [self.vectors[row] for row in rows], via=_or_none(link.via))
            for link, rows in zip(links.itertuples(), entered, strict=True)
        ]
        projections = find_projections(self.runner, [node for path in paths if path.via for node in path.targets])
        changes = path_changes(self.runner, paths, projections)

        sizes = self.graph.nodes.get("measured", self.graph.nodes["effect"]).abs()
        shares = [
            sizes[rows] @ change.shares / sizes[groups[target]].sum() if rows else math.nan
            for target, rows, change in zip(links["target"], entered, changes, strict=True)
        ]
        return links.assign(measured=path_effects(self.runner, changes).numpy(), share=np.array(shares, dtype=float))

    def moved_shares(self, groups: Mapping[str, list[int]], sources: Sequence[str]) -> pd.DataFrame:
        """Return the `share` that removing each `source` takes from each other group, the `target`, by any route."""
        sizes = self.graph.nodes.get("measured", self.graph.nodes["effect"]).abs()
        variants = [Variant(self._ids(groups[source])) for source in sources]
        records = []
        for source, outcome in zip(sources, self.runner.outcomes(variants, list(self.vectors.values())), strict=True):
            lost = pd.Series({row: node.share_lost(outcome.changes[node]) for row, node in self.vectors.items()})
            records += [
                (source, target, sizes[rows] @ lost[rows] / sizes[rows].sum())
                for target, rows in groups.items()
                if target != source and sizes[rows].sum() > 0
            ]
        return pd.DataFrame(records, columns=["source", "target", "share"])


def _or_none(via: str | float) -> str | None:
    """Return a table's `via`, with None for a missing one."""
    return via if isinstance(via, str) else None
