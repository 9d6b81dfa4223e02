"""The edges of a graph: how each node's effect splits among the later nodes, and the logits, that read it directly.

One forward pass cuts the autograd graph at the output of every group of units, so that only direct paths are left. Each
target's gradient is then backpropagated along those paths, through its own layer and the residual stream, to the cuts.
The edge from a source is the dot product of the gradient that arrives at its cut with what the source wrote there. For
a head, the gradient goes through its query, its key and its value in turn, which gives three edges.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.circuits.tracing.node_gradients import Node, locate_outputs, run_with_gradients
from lch_lens.engine.edges.projection_search import ProjectionSearch
from lch_lens.engine.edits import Edit
from lch_lens.engine.reads import Activation
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import VIAS, Projection, has_keys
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
    positions: Int[Tensor, " source"]
    written: Float[Tensor, "source entry"]


def direct_edges(units: UnitTable, batch: PairBatch, nodes: Sequence[Node]) -> pd.DataFrame:
    """Return the nonzero edges among some nodes and from them to the logits, strongest first.

    The columns are `source`, `target`, `via` and `effect`, as in `Graph.edges`.
    """
    incoming = list(_CutPass(units, batch, nodes).incoming_edges())
    effects_by_target = require_finite(torch.stack([edges.effects for edges in incoming])).tolist()
    rows = []
    for edges, effects in zip(incoming, effects_by_target, strict=True):
        rows += [(source, edges.target, edges.via, effect) for source, effect in enumerate(effects) if effect != 0]
    table = pd.DataFrame(rows, columns=["source", "target", "via", "effect"])
    return table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)


def without_dead_ends(nodes: pd.DataFrame, edges: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a graph's tables without the nodes from which no path of edges leads to the logits, and renumbered.

    A unit can be such a dead end although a later head was taken to carry it, as when a sliding window hides it.
    """
    connected = {LOGITS}
    while True:
        sources = set(edges["source"][edges["target"].isin(connected)])
        if sources <= connected:
            break
        connected |= sources
    kept_rows = sorted(connected - {LOGITS})
    new_rows = {LOGITS: LOGITS} | {old_row: new_row for new_row, old_row in enumerate(kept_rows)}
    edges = edges[edges["target"].isin(connected)].reset_index(drop=True)
    edges = edges.assign(source=edges["source"].map(new_rows), target=edges["target"].map(new_rows))
    return nodes.loc[kept_rows].reset_index(drop=True), edges


class _CutPass:
    """A forward pass whose autograd graph is cut at every group's output, from which the edges are backpropagated."""

    def __init__(self, units: UnitTable, batch: PairBatch, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._cuts: dict[Site, Tensor] = {}
        output_sites = locate_outputs(units)
        self._sources = _sources_by_site(nodes, output_sites)

        target_groups = list(dict.fromkeys(node.group for node in nodes if node.group.kind != "tokens"))
        search = ProjectionSearch(units.anatomy, [group for group in target_groups if _is_attention(group)])
        edits = [Edit(site, baseline=partial(self._cut, site)) for site in output_sites.values()]
        reads = {**search.reads, **_reads_of_values(target_groups, output_sites)}
        self._metric, self._results = run_with_gradients(units, batch, edits, reads)
        found = search.projections_in(self._results)
        self._projections = {layer: projections for layer, projections in found.items() if has_keys(projections)}
        """By layer, where its heads' queries, keys and values are computed, if all three could be found there."""
        self._target_values = {group: self._values_of(group) for group in target_groups}

    def _cut(self, site: Site, tensor: Tensor, _layout: object) -> Tensor:
        """Return a site's tensor as a new autograd leaf, so that gradients stop here and follow only direct paths."""
        return self._cuts.setdefault(site, tensor.detach().clone().requires_grad_())

    def _values_of(self, group: Units) -> Float[Tensor, "1 position entry"]:
        """Return a group's activations with their autograd graph, to backpropagate the edges into its units."""
        tensors = {site: self._results[_read_key(group, site)].tensor for site in group.read_at}
        return group.values(tensors)

    def incoming_edges(self) -> Iterator[_IncomingEdges]:
        """Yield the edges into the logits, and then into each node that reads any earlier output."""
        yield _IncomingEdges(LOGITS, None, self._effects_through(self._metric, None))
        for target, node in enumerate(self._nodes):
            if node.group not in self._target_values:  # A token reads nothing.
                continue
            value = self._target_values[node.group][0, node.position, node.entries]
            if not value.requires_grad:
                continue
            gradient = node.gradient.to(value)
            if _is_attention(node.group) and node.group.layer in self._projections:
                yield from self._edges_into_head(target, self._projections[node.group.layer], value, gradient)
            else:
                yield _IncomingEdges(target, None, self._effects_through(value, gradient))

    def _edges_into_head(
        self, target: int, projections: Sequence[Projection], value: Tensor, gradient: Tensor
    ) -> Iterator[_IncomingEdges]:
        """Yield the edges into a head's query, key and value, given the head's output and the gradient in it."""
        outputs = [self._results[projection.site].tensor for projection in projections]
        gradients = torch.autograd.grad(value, outputs, gradient, retain_graph=True, materialize_grads=True)
        effects = self._nodes[0].written.new_zeros(len(VIAS), len(self._nodes))
        for projection, output, output_gradient in zip(projections, outputs, gradients, strict=True):
            effects[projection.via] += self._effects_through(output, _only_columns_of(projection, output_gradient))
        for via, via_effects in zip(VIAS, effects, strict=True):
            yield _IncomingEdges(target, via, via_effects)

    def _effects_through(self, tensor: Tensor, gradient: Tensor | None) -> Float[Tensor, " source"]:
        """Return each node's edge into a tensor: the gradient that reaches it directly, dotted with what it wrote.

        `gradient` is the metric's gradient in `tensor`, or None if that is the metric itself.
        """
        cuts = [self._cuts[site] for site in self._sources]
        gradients = torch.autograd.grad(tensor, cuts, gradient, retain_graph=True, allow_unused=True)
        effects = self._nodes[0].written.new_zeros(len(self._nodes))
        for sources, at_cut in zip(self._sources.values(), gradients, strict=True):
            if at_cut is not None:  # It is None if the tensor doesn't read that output, as when it comes earlier.
                products = at_cut[0, sources.positions].to(sources.written) * sources.written
                effects.index_add_(0, sources.rows, products.sum(dim=1).to(effects))
        return effects


def _sources_by_site(nodes: Sequence[Node], output_sites: Mapping[Units, Site]) -> dict[Site, _Sources]:
    """Return the nodes by the site where their edges start. A token is listed at each of its lookups."""
    members: defaultdict[Site, dict[int, Node]] = defaultdict(dict)
    for row, node in enumerate(nodes):
        for source in (node, *node.lookups):
            members[output_sites[source.group]][row] = source
    sources = {}
    for site, by_row in members.items():
        written = torch.stack([node.written for node in by_row.values()])
        positions = torch.tensor([node.position for node in by_row.values()], device=written.device)
        sources[site] = _Sources(torch.tensor(list(by_row), device=nodes[0].written.device), positions, written)
    return sources


def _is_attention(group: Units) -> bool:
    """Return whether a group is the heads of its layer's own attention, which have a query, a key and a value."""
    return group.kind == "heads" and not group.mixer


def _read_key(group: Units, site: Site) -> Site | tuple[Units, Site]:
    """Return the key of a group's read at a site. An SAE reads before edits, so it can't share another group's key."""
    return (group, site) if group.coding else site


def _reads_of_values(groups: Sequence[Units], output_sites: Mapping[Units, Site]) -> dict[Any, Activation]:
    """Return the reads from which these groups' activations are computed, for the edges that lead into their units.

    The pass detaches every group's output by an edit. The site of an SAE or of a whole MLP is also its output, so it is
    read before that edit, where the autograd graph still leads back to what the units depend on.
    """
    reads: dict[Any, Activation] = {}
    for group in groups:
        if not group.coding:
            reads[group.site] = Activation(group.site, before_edits=group.site is output_sites[group])
    for group in groups:
        if group.coding:
            reads |= {_read_key(group, site): Activation(site, before_edits=True) for site in group.read_at}
    return reads


def _only_columns_of(projection: Projection, gradient: Tensor) -> Tensor:
    """Return the gradient in a linear layer's output, zeroed outside the columns of the queries, keys or values.

    Some models compute queries, keys and values in one fused layer, whose output then has the gradients of all three.
    """
    width = projection.linear.map.shape[1]
    is_included = torch.zeros(width, device="cpu").index_fill_(0, projection.columns.flatten(), 1)
    return (gradient.reshape(-1, width) * is_included.to(gradient)).view(gradient.shape)
