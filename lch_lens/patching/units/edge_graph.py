"""The edges of a transformer, in MIB's names, and paths along them. Nothing here runs a model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Int

from lch_lens.errors import CentroidError

MOST_EDGES = 2**22
_NODE = r"input|a(\d{1,4})\.h(\d{1,4})|m(\d{1,4})|logits"
_LAST = 10**8


@dataclass(frozen=True)
class EdgeGraph:
    """Edges are numbered stage by stage, and within a stage by target and then by source."""

    heads: Sequence[int]
    """How many each layer has."""
    has_mlp: Sequence[bool]
    is_parallel: bool
    d_model: int

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """The numbers of targets and of sources at each stage: each layer's heads and its MLP, and then the logits."""
        shapes, count = [], 1
        for heads, has_mlp in zip(self.heads, self.has_mlp, strict=True):
            shapes += [(3 * heads, count)] + [(1, count + heads * (not self.is_parallel))] * has_mlp
            count += heads + has_mlp
        return [*shapes, (1, count)]

    @property
    def count(self) -> int:
        """The number of edges."""
        return sum(targets * sources for targets, sources in self.shapes)

    def checked(self) -> EdgeGraph:
        """Return the graph, unless it is too large."""
        if self.count > MOST_EDGES:
            raise CentroidError(
                f"This model has {self.count:,} edges, and the limit is {MOST_EDGES:,}. Find a circuit of heads and "
                "neurons, and then call its edges method."
            )
        return self

    @cached_property
    def sources(self) -> pd.Index:
        """Their names."""
        return pd.Index(["input", *self._names([""])])

    @cached_property
    def targets(self) -> pd.Index:
        """Their names."""
        return pd.Index([*self._names(["<q>", "<k>", "<v>"]), "logits"])

    def _names(self, vias: Sequence[str]) -> list[str]:
        return [
            name
            for layer, (heads, has_mlp) in enumerate(zip(self.heads, self.has_mlp, strict=True))
            for name in [f"a{layer}.h{head}{via}" for via in vias for head in range(heads)] + [f"m{layer}"] * has_mlp
        ]

    @cached_property
    def firsts(self) -> Int[np.ndarray, " target"]:
        """The number of each target's first edge, and then the count."""
        return np.cumsum([0, *(sources for targets, sources in self.shapes for _ in range(targets))])

    def ends(self, ids: Int[np.ndarray, " chosen"]) -> tuple[Int[np.ndarray, " chosen"], Int[np.ndarray, " chosen"]]:
        """Return each edge's place in `sources`, and in `targets`."""
        targets = np.searchsorted(self.firsts, ids, side="right") - 1
        return ids - self.firsts[targets], targets

    def to_frame(self, ids: Int[np.ndarray, " chosen"]) -> pd.DataFrame:
        """Return each edge's `source` and `target`."""
        sources, targets = self.ends(ids)
        return pd.DataFrame({"source": self.sources[sources], "target": self.targets[targets]})

    def ids(self, table: pd.DataFrame) -> Int[np.ndarray, " chosen"]:
        """Undo `to_frame`."""
        sources, targets = self.sources.get_indexer(table["source"]), self.targets.get_indexer(table["target"])
        ids = self.firsts[targets] + sources
        if len(wrong := table[(sources < 0) | (targets < 0) | (ids >= self.firsts[targets + 1])]):
            name = f"{wrong['source'].iloc[0]}->{wrong['target'].iloc[0]}"
            raise CentroidError(
                f"This model has no edge {name!r}. An edge joins two of its parts, of which the source runs first. "
                "Check the names, or use the circuit's own model."
            )
        return ids


def are_edges(table: pd.DataFrame) -> bool:
    """Return whether each row's `source` and `target` are names of such."""
    patterns = {"source": r"input|a\d{1,4}\.h\d{1,4}|m\d{1,4}", "target": r"a\d{1,4}\.h\d{1,4}<[qkv]>|m\d{1,4}|logits"}
    return all(table[end].astype(str).str.fullmatch(pattern).all() for end, pattern in patterns.items())


def node_of(name: str) -> tuple[str, int, int]:
    """Return the kind, the layer and the index of a source, or of a target's node."""
    match = re.match(_NODE, name)
    assert match is not None
    if match[1]:
        return "heads", int(match[1]), int(match[2])
    return ("mlps", int(match[3]), 0) if match[3] else (name, 0, 0)


def _numbers(names: pd.Series) -> list[int]:
    """Return a number for each one's node, which grows along every edge."""
    known = {}
    for name in names.unique():
        kind, layer, index = node_of(name)
        known[name] = {"input": 0, "logits": 3 * _LAST}.get(kind, 1 + (2 * layer + (kind == "mlps")) * 10**4 + index)
    return names.map(known).tolist()


def on_paths(table: pd.DataFrame, size: int) -> Int[np.ndarray, " chosen"]:
    """Return the rows of up to `size` of a ranking's edges, of which each lies on a path from the input to the logits.

    An edge comes in once all the edges of some such path through it have. What room is left goes to the best edges
    between nodes that are in already.
    """
    sources, targets, n = _numbers(table["source"]), _numbers(table["target"]), len(table)
    before, after, order = {0: -1}, {3 * _LAST: -1}, np.argsort(targets, kind="stable").tolist()
    for row in order:
        before[targets[row]] = min(before.get(targets[row], n), max(row, before.get(sources[row], n)))
    for row in reversed(order):
        after[sources[row]] = min(after.get(sources[row], n), max(row, after.get(targets[row], n)))
    ranks = np.array([max(row, before.get(sources[row], n), after.get(targets[row], n)) for row in range(n)])
    rows = np.argsort(ranks, kind="stable")
    chosen = rows[: np.searchsorted(ranks[rows], ranks[rows[size]] if size < n else n)].tolist()
    chosen = [] if size == 2 > len(chosen) else chosen  # The direct edge would leave no room for a second.
    nodes, rest = {0, 3 * _LAST, *(sources[row] for row in chosen)}, sorted(set(range(n)) - set(chosen))
    while (room := size - len(chosen)) > 0:
        new = [row for row in rest if sources[row] in nodes and targets[row] in nodes][:room]
        if room > 1 and (not new or (room == 2 and not chosen)):  # A path through one new node.
            into = {targets[row]: row for row in reversed(rest) if sources[row] in nodes}
            ways = [[into[sources[row]], row] for row in rest if sources[row] in into and targets[row] in nodes]
            new = min(ways, key=max, default=new)
        if not new:
            break
        chosen, nodes, rest = chosen + new, nodes | {sources[row] for row in new}, sorted(set(rest) - set(new))
    return np.array(chosen, dtype=int)
