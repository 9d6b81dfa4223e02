"""The edges of a transformer, and paths along them. Nothing here runs a model.

An edge joins a *source*, which writes to the residual stream, to a later *target*, which reads it. Names are those of
MIB, the Mechanistic Interpretability Benchmark. The sources are "input", heads such as "a2.h11", and MLPs such as "m3".
The targets are a head's query, key or value, such as "a3.h2<k>", the MLPs, and "logits". A *node* is a head, an MLP,
the input or the logits. A *stage* is a set of targets that read the same sources: a layer's heads, its MLP, or the
logits.

MIB has no name for a step that adds a per-layer embedding, as in Gemma 4. Here it is a node, such as "p3".
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from lch_lens.errors import CentroidError

MOST_EDGES = 2**22
"""The most edges that a model may have. Masks and their gradients hold a number for each edge in each example."""

_SOURCE_NAME = r"input|a\d{1,4}\.h\d{1,4}|[mp]\d{1,4}"
_TARGET_NAME = r"a\d{1,4}\.h\d{1,4}<[qkv]>|[mp]\d{1,4}|logits"
_NODE_NAME = r"input|a(?P<head_layer>\d{1,4})\.h(?P<head>\d{1,4})|(?P<letter>[mp])(?P<layer>\d{1,4})|logits"
_KIND_OF_LETTER = {"m": "mlps", "p": "per_layer"}
_KINDS_IN_A_BLOCK = ("heads", "mlps", "per_layer")
_MOST_HEADS = 10**4
"""A name has at most four digits for a head, and four for a layer."""
_INPUT = 0
_LOGITS = 4 * 10**8
"""The numbers that `_node_numbers` gives the input and the logits. Those of all other nodes lie between."""


@dataclass(frozen=True)
class EdgeGraph:
    """Names and numbers a model's edges. They are numbered stage by stage, then by target, and then by source."""

    heads: Sequence[int]
    """The number of heads in each layer."""
    has_mlp: Sequence[bool]
    """Whether each layer has an MLP."""
    is_parallel: bool
    """Whether an MLP reads the stream as it was before its own layer's heads, and so has no edges from them."""
    d_model: int
    """The width of the residual stream."""
    layers_without_keys: Sequence[int] = ()
    """The layers that use an earlier layer's keys and values, so that only their queries are targets."""
    layers_with_embeddings: Sequence[int] = ()
    """The layers that end by adding a per-layer embedding."""

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """The number of targets and of the sources they read: for each stage in the order of a pass."""
        shapes = []
        n_sources = 1  # The input.
        for layer, (n_heads, has_mlp) in enumerate(zip(self.heads, self.has_mlp, strict=True)):
            shapes.append((len(self._head_inputs(layer)) * n_heads, n_sources))
            if has_mlp:
                shapes.append((1, n_sources if self.is_parallel else n_sources + n_heads))
            n_sources += n_heads + int(has_mlp)
            if layer in self.layers_with_embeddings:
                shapes.append((1, n_sources))
                n_sources += 1
        shapes.append((1, n_sources))  # The logits.
        return shapes

    def _head_inputs(self, layer: int) -> list[str]:
        """Return the suffixes that name the inputs of a layer's heads."""
        return ["<q>"] if layer in self.layers_without_keys else ["<q>", "<k>", "<v>"]

    @property
    def count(self) -> int:
        """The number of edges."""
        return sum(n_targets * n_sources for n_targets, n_sources in self.shapes)

    def within_size_limit(self) -> EdgeGraph:
        """Return this graph, or refuse it if it has more than `MOST_EDGES`, whose masks would take too much memory."""
        if self.count > MOST_EDGES:
            raise CentroidError(
                f"This model has {self.count:,} edges, and the limit is {MOST_EDGES:,}. Find a circuit of heads and "
                "neurons, and then call its edges method."
            )
        return self

    def require_known_to_mib(self, remedy: str) -> None:
        """Refuse a graph with other edges than MIB gives a model of its sizes, as no figure would be comparable."""
        if self.layers_without_keys or self.layers_with_embeddings:
            raise CentroidError(
                "MIB has no edges for per-layer embeddings, or for keys and values that layers share, and this model "
                f"has those. {remedy}."
            )

    @cached_property
    def sources(self) -> pd.Index:
        """The names of the sources, in the order in which they write."""
        return pd.Index(["input", *self._names_in_blocks(head_suffixes=lambda _: [""])])

    @cached_property
    def targets(self) -> pd.Index:
        """The names of the targets. Within a layer, all queries come first, then the keys, the values and the MLP."""
        return pd.Index([*self._names_in_blocks(head_suffixes=self._head_inputs), "logits"])

    def _names_in_blocks(self, head_suffixes: Callable[[int], Sequence[str]]) -> list[str]:
        """Name the edges' sources or targets, layer by layer: every head with each of its suffixes, then the rest."""
        names = []
        for layer, n_heads in enumerate(self.heads):
            for suffix in head_suffixes(layer):
                names += [f"a{layer}.h{head}{suffix}" for head in range(n_heads)]
            if self.has_mlp[layer]:
                names.append(f"m{layer}")
            if layer in self.layers_with_embeddings:
                names.append(f"p{layer}")
        return names

    @cached_property
    def first_edge_ids(self) -> Int[np.ndarray, " target"]:
        """The id of the first edge into each target, and then the number of edges. A target's edges are consecutive."""
        edges_per_target = [n_sources for n_targets, n_sources in self.shapes for _ in range(n_targets)]
        return np.cumsum([0, *edges_per_target])

    def ends(self, ids: Int[np.ndarray, " chosen"]) -> tuple[Int[np.ndarray, " chosen"], Int[np.ndarray, " chosen"]]:
        """Return the index of each edge's source in `sources`, and that of its target in `targets`."""
        targets = np.searchsorted(self.first_edge_ids, ids, side="right") - 1
        sources = ids - self.first_edge_ids[targets]
        return sources, targets

    def to_frame(self, ids: Int[np.ndarray, " chosen"]) -> pd.DataFrame:
        """Return a table with the names of each edge's `source` and `target`."""
        sources, targets = self.ends(ids)
        return pd.DataFrame({"source": self.sources[sources], "target": self.targets[targets]})

    def ids(self, table: pd.DataFrame) -> Int[np.ndarray, " chosen"]:
        """Return the id of each row's edge, and refuse a row that names none. It undoes `to_frame`."""
        sources = self.sources.get_indexer(table["source"])
        targets = self.targets.get_indexer(table["target"])
        ids = self.first_edge_ids[targets] + sources
        is_unknown = (sources < 0) | (targets < 0)
        source_comes_too_late = ids >= self.first_edge_ids[targets + 1]
        wrong_rows = table[is_unknown | source_comes_too_late]
        if len(wrong_rows):
            name = f"{wrong_rows['source'].iloc[0]}->{wrong_rows['target'].iloc[0]}"
            raise CentroidError(
                f"This model has no edge {name!r}. An edge joins two of its parts, of which the source runs first. "
                "Check the names, or use the circuit's own model."
            )
        return ids


def are_edges(table: pd.DataFrame) -> bool:
    """Return whether every `source` and `target` is spelt as an edge's end, such as "a2.h11". No model is asked."""
    are_sources = table["source"].astype(str).str.fullmatch(_SOURCE_NAME).all()
    are_targets = table["target"].astype(str).str.fullmatch(_TARGET_NAME).all()
    return bool(are_sources and are_targets)


class Node(NamedTuple):
    """A head, an MLP, the input or the logits, named as a table names a unit."""

    kind: str
    """One of "heads", "mlps", "per_layer", "input" and "logits"."""
    layer: int = 0
    head: int = 0


def node_of(name: str) -> Node:
    """Return the head, MLP, input or logits that an edge's end names: "a3.h2<k>" gives head 2 of layer 3."""
    match = re.match(_NODE_NAME, name)
    assert match is not None
    if match["head"]:
        return Node("heads", int(match["head_layer"]), int(match["head"]))
    if match["letter"]:
        return Node(_KIND_OF_LETTER[match["letter"]], int(match["layer"]))
    return Node(name)


def _node_number(name: str) -> int:
    """Number the head, MLP, input or logits that an edge's end names, so that every edge leads to a higher number."""
    node = node_of(name)
    if node.kind == "input":
        return _INPUT
    if node.kind == "logits":
        return _LOGITS
    sublayer = len(_KINDS_IN_A_BLOCK) * node.layer + _KINDS_IN_A_BLOCK.index(node.kind)
    return 1 + sublayer * _MOST_HEADS + node.head


def _node_numbers(names: pd.Series) -> list[int]:
    """Turn the names of edges' ends into numbers in the order of the pass. Names repeat, so each is parsed once."""
    return names.map({name: _node_number(name) for name in names.unique()}).tolist()


def best_edges_on_paths(table: pd.DataFrame, size: int) -> Int[np.ndarray, " chosen"]:
    """Choose up to `size` of the best edges, so that each lies on a chosen path from the input to the logits.

    An edge that lies on no such path can't carry anything from the prompt to the answer. So go down the ranking, and
    let an edge in as soon as all the edges of some path through it have been passed. Edges that come in together are
    taken together or not at all. Any room that is left goes to the best edges that join the chosen nodes.

    Args:
        table: The `source` and `target` of each edge, best first.
        size: The most edges to choose.

    Returns:
        The numbers of the chosen rows.
    """
    sources = _node_numbers(table["source"])
    targets = _node_numbers(table["target"])
    entry_ranks = _entry_ranks(sources, targets)
    rows = np.argsort(entry_ranks, kind="stable")
    first_rank_left_out = entry_ranks[rows[size]] if size < len(table) else len(table)
    chosen = rows[: np.searchsorted(entry_ranks[rows], first_rank_left_out)].tolist()
    if size == 2 and len(chosen) < 2:
        chosen = []  # One edge straight from the input to the logits would leave no room for a path of two.
    return np.array(_filled_up(chosen, sources, targets, size), dtype=int)


def _entry_ranks(sources: Sequence[int], targets: Sequence[int]) -> Int[np.ndarray, " edge"]:
    """Return how far down the ranking one must go for each edge to lie on a path from the input to the logits.

    The edges are given best first, as node numbers. The result is the row of the worst edge on the best path through
    each edge, or the number of edges if it is on no path.
    """
    never = len(sources)
    rows_in_order_of_the_pass = np.argsort(targets, kind="stable").tolist()

    reached_at = {_INPUT: -1}  # By node, the rank at which a path first joins the input to it.
    for row in rows_in_order_of_the_pass:
        through_this_edge = max(row, reached_at.get(sources[row], never))
        reached_at[targets[row]] = min(reached_at.get(targets[row], never), through_this_edge)

    leads_on_at = {_LOGITS: -1}  # By node, the rank at which a path first joins it to the logits.
    for row in reversed(rows_in_order_of_the_pass):
        through_this_edge = max(row, leads_on_at.get(targets[row], never))
        leads_on_at[sources[row]] = min(leads_on_at.get(sources[row], never), through_this_edge)

    ranks = [
        max(row, reached_at.get(source, never), leads_on_at.get(target, never))
        for row, (source, target) in enumerate(zip(sources, targets, strict=True))
    ]
    return np.array(ranks)


def _filled_up(chosen: list[int], sources: Sequence[int], targets: Sequence[int], size: int) -> list[int]:
    """Fill a circuit of edges up to `size` with the best remaining ones that lie on paths from input to logits.

    `chosen` and the result are rows of a ranking, best first, whose edges join the nodes `sources` and `targets`.
    """
    nodes = {_INPUT, _LOGITS, *(sources[row] for row in chosen)}
    remaining = sorted(set(range(len(sources))) - set(chosen))
    while len(chosen) < size:
        room = size - len(chosen)
        new_rows = [row for row in remaining if sources[row] in nodes and targets[row] in nodes][:room]
        must_be_one_path = room == 2 and not chosen
        if room > 1 and (not new_rows or must_be_one_path):
            new_rows = _best_detour(remaining, sources, targets, nodes) or new_rows
        if not new_rows:
            break
        chosen = chosen + new_rows
        nodes.update(sources[row] for row in new_rows)
        remaining = sorted(set(remaining) - set(new_rows))
    return chosen


def _best_detour(rows: Sequence[int], sources: Sequence[int], targets: Sequence[int], nodes: set[int]) -> list[int]:
    """Return two edges that lead from a circuit's `nodes` to any node and on to `nodes`, or [] if no two do.

    They let a circuit grow by a node without a dead end. Edges are rows of a ranking, best first, and the pair whose
    worse edge ranks highest is taken.
    """
    # Going backward, a better edge into a node overwrites a worse one.
    best_edge_into = {targets[row]: row for row in reversed(rows) if sources[row] in nodes}
    detours = [
        [best_edge_into[sources[row]], row] for row in rows if sources[row] in best_edge_into and targets[row] in nodes
    ]
    return min(detours, key=max, default=[])
