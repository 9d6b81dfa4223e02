"""The evidence on what a graph's nodes do: how much each matters, by which route, and where heads attend."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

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
_LEAST_ATTENTION_OF_TWO = 0.1
_LEAST_SHARP_ATTENTION = 0.3
"""Previous-token and duplicate-token heads give that token at least this much of their attention."""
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


class _Attention(NamedTuple):
    """Where some heads at one position attend. The arrays leave out the sink and the heads' own token."""

    by_position: Float[np.ndarray, " position"]
    by_word: Float[np.ndarray, " word"]
    """For each distinct token, the attention to all its copies."""
    on_own_token: float


class NodeRoles:
    """What a graph's tables show of its nodes. Every array has an entry for each row of its nodes.

    Attributes:
        graph: The graph.
        effects: Each node's measured effect, or its predicted one if the graph wasn't checked.
        direct: The effect of each node's edge to the output, or 0.
        edges: The edges that start at units, with their `best` figure, which is measured if there is one, and their
            `strength`.
        helps: Whether each unit's role is to help the answer.
        importance: The largest of a node's effect and its edges' strengths. Backups can hide a unit's own effect, but
            not what it does to the node that reads it.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        nodes = graph.nodes
        self.effects = nodes.get("measured", nodes["effect"]).to_numpy(float)
        edges = graph.edges[graph.edges["source"].isin(graph._unit_nodes.index)]
        edges = edges.reindex(columns=["source", "target", "via", "effect", "measured", "share"])
        edges = edges.astype({"source": int, "target": int, "measured": float, "share": float})
        edges["best"] = edges["measured"].fillna(edges["effect"])
        to_output = edges[edges["target"] == LOGITS]
        self.direct = np.bincount(to_output["source"], to_output["best"], minlength=len(nodes))

        own_effects = np.where(np.abs(self.direct) > np.abs(self.effects), self.direct, self.effects)
        # An edge to the output has no share, and `fmax` passes over its NaN.
        taken_from_target = edges["share"].clip(0, 1) * np.abs(own_effects)[edges["target"]]
        edges["strength"] = np.fmax(edges["best"].abs(), taken_from_target)
        self.edges = edges
        self.importance = np.abs(own_effects)
        np.maximum.at(self.importance, edges["source"].to_numpy(), edges["strength"].to_numpy())
        self.helps = self._helping_units(own_effects)

        self._positions = [None if pd.isna(position) else int(position) for position in nodes["position"]]
        self._attention = {unit: np.array(weights) for unit, weights in graph._attention.itertuples(index=False)}
        self._word_numbers, self._words = pd.factorize(np.array(graph.tokens, dtype=object))
        # The keys of the counts of units are such as "heads.3".
        n_layers = 1 + max([nodes["layer"].max(), *(int(key.split(".")[1]) for key in graph._provenance.counts)])
        self._thirds = nodes["layer"].to_numpy(int) * len(_DEPTHS) // n_layers

    def _helping_units(self, own_effects: Float[np.ndarray, " node"]) -> Bool[np.ndarray, " node"]:
        """Return whether each unit helps: by its own effect, or if that is small, like the node it feeds most."""
        helps = own_effects >= 0
        feeds = self.edges[self.edges["share"] > 0].sort_values("strength").drop_duplicates("source", keep="last")
        feeds = feeds[np.abs(own_effects)[feeds["source"]] < _LEAST_OWN_SHARE * feeds["strength"]]
        helps[feeds["source"]] = helps[feeds["target"]]
        return helps

    def acts_directly(self, rows: list[int], direct: float | None = None) -> bool:
        """Return whether much of what some units do goes to the output through no later unit.

        `direct` is the effect of their edge to the output, if that was measured for them together.
        """
        size = abs(self.direct[rows].sum() if direct is None else direct)
        return size > 0 and size >= _LEAST_DIRECT_SHARE * np.abs(self.effects[rows]).sum()

    def position(self, rows: list[int]) -> int | None:
        """Return the one position that some nodes are at. None if they have several, or are pooled over an image."""
        positions = {self._positions[row] for row in rows}
        return positions.pop() if len(positions) == 1 else None

    def depth(self, rows: list[int]) -> str | None:
        """Return the third of the model's layers that some units are in, such as "early", or None if they span two."""
        thirds = set(self._thirds[rows])
        return _DEPTHS[thirds.pop()] if len(thirds) == 1 else None

    def _attention_of(self, rows: list[int]) -> _Attention | None:
        """Return the mean attention of some nodes, by importance. None unless all are heads at one position."""
        own_position = self.position(rows)
        if own_position is None or not all(row in self._attention for row in rows):
            return None
        by_position = self.weights(rows) @ np.array([self._attention[row] for row in rows])
        by_position[_SINK] = 0
        on_own_token = by_position[own_position]
        by_position[own_position] = 0
        return _Attention(by_position, np.bincount(self._word_numbers, by_position), on_own_token)

    def focus(self, rows: list[int]) -> Focus | None:
        """Return the one other word that some heads at one position attend to, or None if there is no such word."""
        attention = self._attention_of(rows)
        if attention is None:
            return None
        word = attention.by_word.argmax()
        off_the_sink = attention.by_word.sum() + attention.on_own_token
        if attention.by_word[word] < max(
            _LEAST_ATTENTION, _LEAST_SHARE_OF_ATTENTION * off_the_sink, attention.on_own_token
        ):
            return None
        agrees = [of_head.by_word.argmax() == word for row in rows if (of_head := self._attention_of([row]))]
        if self.weights(rows)[agrees].sum() < _LEAST_AGREEMENT:
            return None
        position = int((attention.by_position * (self._word_numbers == word)).argmax())
        return Focus(position, attention.by_position[position])

    def words_read(self, rows: list[int]) -> list[str]:
        """Return the word that some heads attend to, or the two between which they divide their attention, or none."""
        focus = self.focus(rows)
        if focus is not None:
            return [self.graph.tokens[focus.position]]
        attention = self._attention_of(rows)
        if attention is None or (attention.by_word >= _LEAST_ATTENTION_OF_TWO).sum() < 2:
            return []
        return self._words[np.argsort(-attention.by_word)[:2]].tolist()

    def pattern(self, rows: list[int]) -> str | None:
        """Return the known pattern that some heads' attention has at their position, such as `INDUCTION`, or None."""
        focus = self.focus(rows)
        position = self.position(rows)
        if focus is None or position is None or focus.position > position:
            return None
        tokens = self.graph.tokens
        is_sharp = focus.weight >= _LEAST_SHARP_ATTENTION
        if focus.position == position - 1:
            # At the last token, heads that read the word before it are as likely to be there for what it means.
            return PREVIOUS_TOKEN if is_sharp and position < len(tokens) - 1 else None
        if tokens[focus.position] == tokens[position]:
            return DUPLICATE_TOKEN if is_sharp else None
        if tokens[focus.position - 1] != tokens[position]:
            return None
        shows_induction = [self._shows_induction(row, position, focus.position) for row in rows]
        return INDUCTION if self.weights(rows)[shows_induction].sum() >= _LEAST_AGREEMENT else None

    def _shows_induction(self, row: int, position: int, attended: int) -> bool:
        """Return whether it is more than chance that a head attends to the token after an earlier copy of its own.

        It is if two tokens are repeated, or if a previous-token head there feeds its key. It is too if the output is
        about that token. Before the last token there is no output to ask, and the attention must be sharp instead.
        """
        graph = self.graph
        tokens = graph.tokens
        if attended > 1 and tokens[attended - 2] == tokens[position - 1]:
            return True
        if position < len(tokens) - 1:
            is_shown = self._attention[row][attended] >= _LEAST_SHARP_ATTENTION
        else:
            answers = [graph._example.toward, graph._example.versus, *map(repr, graph.predictions["token"][:1])]
            is_shown = repr(tokens[attended]) in answers
        into_key = self.edges[(self.edges["target"] == row) & (self.edges["via"] == "key") & (self.edges["share"] > 0)]
        sources = [source for source in into_key["source"] if self._positions[source] == attended]
        return is_shown or any(self.pattern([source]) == PREVIOUS_TOKEN for source in sources)

    def weights(self, rows: list[int]) -> Float[np.ndarray, " row"]:
        """Return each of some nodes' share of their importance, for a mean over them."""
        importance = self.importance[rows] + np.finfo(float).tiny
        return importance / importance.sum()
