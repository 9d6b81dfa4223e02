"""The edges of a graph: how each node's effect splits among the later nodes, and the logits, that read it directly.

Each target's gradient is backpropagated along direct paths alone (`cut_pass`), to the output of every group of units.
The edge from a source is the dot product of the gradient that arrives there with what the source wrote. A head has
three edges from each source: by its query, its key and its value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.circuits.tracing.cut_pass import CutGradients, CutPass
from lch_lens.circuits.tracing.node_gradients import Node, locate_outputs
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.patching.patcher import require_finite
from lch_lens.patching.units.unit_set import UnitTable
from lch_lens.tasks.pair_batch import PairBatch

LOGITS = -1
"""The `target` of an edge that leads to the logits."""


class _IncomingEdges(NamedTuple):
    """The edges from every node into one target."""

    target: int
    """The target's index among the nodes, or `LOGITS`."""
    via: str | None
    """For a head, which of its "query", "key" and "value" the edges enter."""
    effects: Float[Tensor, " source"]


class _Sources(NamedTuple):
    """The nodes whose edges start at one site."""

    rows: Int[Tensor, " source"]
    """Their indices among all nodes."""
    positions: Int[Tensor, " source"] | None
    """None if they are pooled."""
    written: Float[Tensor, "source *position entry"]


def direct_edges(units: UnitTable, batch: PairBatch, nodes: Sequence[Node]) -> pd.DataFrame:
    """Return the nonzero edges among some nodes and from them to the logits: `source`, `target`, `via` and `effect`."""
    output_sites = locate_outputs(units)
    sources = _sources_by_site(nodes, output_sites)
    sites = list(sources)
    cut_pass = CutPass(units, batch, nodes, output_sites)

    def effects_of(gradients: CutGradients) -> Float[Tensor, " source"]:
        """Return each node's edge into one target: the gradient that reaches it, dotted with what it wrote."""
        effects = nodes[0].written.new_zeros(len(nodes))
        for site, gradient in gradients.items():
            rows, positions, written = sources[site]
            at_sources = gradient if positions is None else gradient[positions]
            effects.index_add_(0, rows, (at_sources.to(written) * written).flatten(1).sum(dim=1).to(effects))
        return effects

    incoming = [_IncomingEdges(LOGITS, None, effects_of(cut_pass.from_metric(sites)))]
    for target, node in enumerate(nodes):
        for via, gradients in cut_pass.from_node(node, node.gradient, sites):
            incoming.append(_IncomingEdges(target, via, effects_of(gradients)))
    effects_by_target = require_finite(torch.stack([edges.effects for edges in incoming])).tolist()
    rows = []
    for edges, effects in zip(incoming, effects_by_target, strict=True):
        rows += [(source, edges.target, edges.via, effect) for source, effect in enumerate(effects) if effect != 0]
    return pd.DataFrame(rows, columns=["source", "target", "via", "effect"])


def without_dead_ends(edges: pd.DataFrame) -> list[int]:
    """Return the rows of the nodes from which a path of edges leads to the logits.

    A unit can be a dead end although a later head was taken to carry it, as when a sliding window hides it.
    """
    connected = {LOGITS}
    while True:
        sources = set(edges["source"][edges["target"].isin(connected)])
        if sources <= connected:
            return sorted(connected - {LOGITS})
        connected |= sources


def renumbered(edges: pd.DataFrame, new_rows: Mapping[int, int]) -> pd.DataFrame:
    """Return the edges among the nodes that have a new row, under those rows, and with the largest first."""
    new_rows = {LOGITS: LOGITS, **new_rows}
    edges = edges[edges["source"].isin(new_rows) & edges["target"].isin(new_rows)]
    edges = edges.assign(source=edges["source"].map(new_rows), target=edges["target"].map(new_rows))
    return edges.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)


def _sources_by_site(nodes: Sequence[Node], output_sites: Mapping[Units, Site]) -> dict[Site, _Sources]:
    """Return the nodes by the site where their edges start. A token is listed at each of its lookups."""
    members: defaultdict[Site, dict[int, Node]] = defaultdict(dict)
    for row, node in enumerate(nodes):
        for source in (node, *node.lookups):
            members[output_sites[source.group]][row] = source
    sources = {}
    for site, by_row in members.items():
        written = torch.stack([node.written for node in by_row.values()])
        places = [node.position for node in by_row.values()]
        positions = None if None in places else torch.tensor(places, device=written.device)
        sources[site] = _Sources(torch.tensor(list(by_row), device=nodes[0].written.device), positions, written)
    return sources
