"""The evidence on what a graph's nodes do: how much each matters, by which route, and where heads attend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from lch_lens.circuits.tracing.node_edges import LOGITS

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

PREVIOUS_TOKEN = "previous-token"
DUPLICATE_TOKEN = "duplicate-token"
INDUCTION = "induction"

_SINK = 0
"""Heads rest on the first token when they have nothing to read, so attention there says nothing of their role."""
_LEAST_ATTENTION = 0.15
_LEAST_SHARE_OF_ATTENTION = 1 / 3
"""Heads attend to a word if it has `_LEAST_ATTENTION`, and this share of all the attention that isn't on the sink."""
_LEAST_ATTENTION_OF_A_PATTERN = 0.3
"""Heads are named after a known pattern, such as induction, only if they give it this much of their attention."""
_LEAST_DIRECT_SHARE = 0.5
"""Nodes act directly if their edges to the output are at least this share of their effects."""
_LEAST_OWN_SHARE = 0.5
_LEAST_AGREEMENT = 2 / 3
"""Several heads attend to a word only if heads with this share of their importance each do."""
_DEPTHS = ("early", "middle", "late")


class Focus(NamedTuple):
    """The word that some heads at one position attend to most."""

    position: int
    """Where a word is repeated, the copy with the most attention."""
    weight: float
    """The attention at that position."""


class NodeRoles:
    """What a graph's tables show of its nodes. Every series is indexed by the nodes' rows.

    Attributes:
        graph: The graph.
        effects: Each node's measured effect, or its predicted one if the graph wasn't checked.
        direct: The effect of each node's edge to the output, or 0.
        edges: The edges that start at units, with their `best` figure, which is measured if there is one, and their
            `strength`.
        importance: The largest of a node's effect and its edges' strengths. Backups can hide a unit's own effect, but
            not what it does to the node that reads it.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        nodes = graph.nodes
        self.effects = nodes.get("measured", nodes["effect"])
        edges = graph.edges[graph.edges["source"].isin(graph._unit_nodes.index)]
        edges = edges.reindex(columns=["source", "target", "via", "effect", "measured", "share"])
        edges["best"] = edges["measured"].fillna(edges["effect"])
        to_output = edges[edges["target"] == LOGITS]
        self.direct = to_output.groupby("source")["best"].sum().reindex(nodes.index, fill_value=0.0)

        own_size = np.maximum(self.effects.abs(), self.direct.abs())
        taken_from_target = edges["share"].clip(0, 1) * edges["target"].map(own_size)
        edges["strength"] = np.fmax(edges["best"].abs(), taken_from_target)
        self.edges = edges
        strongest_edge = edges.groupby("source")["strength"].max().reindex(nodes.index)
        self.importance = np.fmax(own_size, strongest_edge)
        self._attention = {unit: np.array(weights) for unit, weights in graph._attention.itertuples(index=False)}
        self._tokens = pd.Series(graph.tokens)
        self._foci: dict[tuple[int, ...], Focus | None] = {}

    def helps(self, row: int) -> bool:
        """Return whether a unit's role is to help the answer, by the larger of its effect and its direct effect.

        If those are small beside what it does to a node that reads it, it has that node's role.
        """
        own_effect = max(self.effects[row], self.direct[row], key=abs)
        feeds = self.edges[(self.edges["source"] == row) & (self.edges["share"] > 0)]
        if len(feeds) and abs(own_effect) < _LEAST_OWN_SHARE * feeds["strength"].max():
            return self.helps(feeds["target"][feeds["strength"].idxmax()])
        return own_effect >= 0

    def acts_directly(self, rows: Sequence[int]) -> bool:
        """Return whether much of what some units do goes to the output through no later unit."""
        direct = abs(self.direct[rows].sum())
        return direct > 0 and direct >= _LEAST_DIRECT_SHARE * self.effects[rows].abs().sum()

    def position(self, rows: Sequence[int]) -> int | None:
        """Return the one position that some nodes are at. None if they have several, or are pooled over an image."""
        positions = self.graph.nodes["position"][rows]
        return int(positions.iloc[0]) if positions.notna().all() and positions.nunique() == 1 else None

    def depth(self, rows: Sequence[int]) -> str | None:
        """Return the third of the model's layers that some units are in, such as "early", or None if they span two."""
        nodes = self.graph.nodes
        # The counts' keys are such as "heads.3".
        layers = [int(key.split(".")[1]) for key in self.graph._provenance.counts]
        n_layers = 1 + max([*layers, nodes["layer"].max()])
        thirds = set(nodes["layer"][rows] * len(_DEPTHS) // n_layers)
        return _DEPTHS[thirds.pop()] if len(thirds) == 1 else None

    def attention(self, rows: Sequence[int]) -> pd.Series | None:
        """Return the attention of some heads at one position, as a mean by importance, with 0 at the sink.

        It is None unless they are all heads with a pattern, at one position.
        """
        if self.position(rows) is None or not all(row in self._attention for row in rows):
            return None
        attention = np.average([self._attention[row] for row in rows], axis=0, weights=self.weights(rows))
        attention[_SINK] = 0
        return pd.Series(attention)

    def attended_words(self, rows: Sequence[int]) -> pd.Series:
        """Return some heads' attention to each word, largest first, apart from that to the sink and their own token."""
        attention = self.attention(rows)
        if attention is None:
            return pd.Series(dtype=float)
        by_word = attention.drop(self.position(rows)).groupby(self._tokens).sum()
        return by_word.sort_values(ascending=False, kind="stable")

    def focus(self, rows: Sequence[int]) -> Focus | None:
        """Return the one other word that some heads at one position attend to, or None if there is no such word."""
        key = tuple(rows)
        if key not in self._foci:
            self._foci[key] = self._find_focus(rows)
        return self._foci[key]

    def _find_focus(self, rows: Sequence[int]) -> Focus | None:
        """Compute what `focus` returns."""
        attention = self.attention(rows)
        words = self.attended_words(rows)
        if attention is None or words.empty:
            return None
        own_position = self.position(rows)
        if words.iloc[0] < max(_LEAST_ATTENTION, _LEAST_SHARE_OF_ATTENTION * attention.sum(), attention[own_position]):
            return None
        word = words.index[0]
        agrees = [self.attended_words([row]).index[0] == word for row in rows]
        if self.weights(rows)[agrees].sum() < _LEAST_AGREEMENT:
            return None
        position = int(attention[self._tokens == word].drop(own_position, errors="ignore").idxmax())
        return Focus(position, float(attention[position]))

    def pattern(self, rows: Sequence[int]) -> str | None:
        """Return the known pattern that some heads' attention has at their position, such as `INDUCTION`, or None."""
        focus = self.focus(rows)
        position = self.position(rows)
        if focus is None or position is None or focus.weight < _LEAST_ATTENTION_OF_A_PATTERN:
            return None
        tokens = self.graph.tokens
        if focus.position > position:
            return None
        if focus.position == position - 1:
            # At the last token, heads that read the word before it are as likely to be there for what it means.
            return PREVIOUS_TOKEN if position < len(tokens) - 1 else None
        if tokens[focus.position] == tokens[position]:
            return DUPLICATE_TOKEN
        return INDUCTION if tokens[focus.position - 1] == tokens[position] else None

    def weights(self, rows: Sequence[int]) -> pd.Series:
        """Return each of some nodes' share of their importance, for a mean over them."""
        importance = self.importance[rows] + np.finfo(float).tiny
        return importance / importance.sum()
