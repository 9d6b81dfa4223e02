"""`CutPass`: gradients that follow only direct paths.

One forward pass cuts the autograd graph at a site of every group of units. A node's gradient is then backpropagated
through its own layer and the residual stream, and stops at the cuts. For a head, it goes through its query, its key and
its value in turn.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.circuits.tracing.node_gradients import Node, run_with_gradients
from lch_lens.engine.edges.projection_search import ProjectionSearch
from lch_lens.engine.edits import Edit
from lch_lens.engine.reads import Activation
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import VIAS, Projection, has_keys
from lch_lens.patching.units.unit_set import UnitTable
from lch_lens.tasks.pair_batch import PairBatch

CutGradients = dict[Site, Float[Tensor, "position entry"]]
"""The gradient at each cut that it reaches. It doesn't reach those that come later."""


class CutPass:
    """A forward pass whose autograd graph is cut, from which gradients are backpropagated.

    Attributes:
        projections: By layer of the targets' heads, where queries, keys and values are computed, if all were found.
    """

    def __init__(
        self, units: UnitTable, batch: PairBatch, targets: Sequence[Node], cut_sites: Mapping[Units, Site]
    ) -> None:
        """Run the pass. `targets` are the nodes that gradients will start at, and `cut_sites` has each group's cut."""
        self._cuts: dict[Site, Tensor] = {}
        target_groups = list(dict.fromkeys(node.group for node in targets if node.group.kind != "tokens"))
        search = ProjectionSearch(units.anatomy, [group for group in target_groups if _is_attention(group)])
        edits = [Edit(site, baseline=partial(self._cut, site)) for site in cut_sites.values()]
        reads = {**search.reads, **_reads_of_values(target_groups, cut_sites)}
        self._metric, self._results = run_with_gradients(units, batch, edits, reads)
        found = search.projections_in(self._results)
        self.projections = {layer: projections for layer, projections in found.items() if has_keys(projections)}
        self._target_values = {group: self._values_of(group) for group in target_groups}

    def _cut(self, site: Site, tensor: Tensor, _layout: object) -> Tensor:
        """Return a site's tensor as a new autograd leaf, so that gradients stop here and follow only direct paths."""
        return self._cuts.setdefault(site, tensor.detach().clone().requires_grad_())

    def _values_of(self, group: Units) -> Float[Tensor, "1 position entry"]:
        """Return a group's activations with their autograd graph, to backpropagate from its units."""
        tensors = {site: self._results[_read_key(group, site)].tensor for site in group.read_at}
        return group.values(tensors)

    def from_metric(self, sites: Sequence[Site]) -> CutGradients:
        """Return the metric's gradient at some cuts."""
        return self._backpropagate([self._metric], None, sites)

    def from_node(
        self, node: Node, gradient: Float[Tensor, "*position width"], sites: Sequence[Site]
    ) -> Iterator[tuple[str | None, CutGradients]]:
        """Yield what a gradient in a target's value becomes at some cuts, with its `via`: three times for a head."""
        if node.group not in self._target_values:  # A token reads nothing.
            return
        value = self._target_values[node.group][0, node.place(), node.entries]
        if not value.requires_grad:
            return
        if not (_is_attention(node.group) and node.group.layer in self.projections):
            yield None, self._backpropagate([value], [gradient.to(value)], sites)
            return
        projections = self.projections[node.group.layer]
        outputs = [self._results[projection.site].tensor for projection in projections]
        in_outputs = torch.autograd.grad(value, outputs, gradient.to(value), retain_graph=True, materialize_grads=True)
        for via, name in enumerate(VIAS):
            numbers = [number for number, projection in enumerate(projections) if projection.via == via]
            gradients = [_only_columns_of(projections[number], in_outputs[number]) for number in numbers]
            yield name, self._backpropagate([outputs[number] for number in numbers], gradients, sites)

    def _backpropagate(
        self, tensors: Sequence[Tensor], gradients: Sequence[Tensor] | None, sites: Sequence[Site]
    ) -> CutGradients:
        """Return the gradient at some cuts, given that in some tensors. It is None for the metric itself."""
        cuts = [self._cuts[site] for site in sites]
        at_cuts = torch.autograd.grad(tensors, cuts, gradients, retain_graph=True, allow_unused=True)
        return {site: at_cut[0] for site, at_cut in zip(sites, at_cuts, strict=True) if at_cut is not None}


def _is_attention(group: Units) -> bool:
    """Return whether a group is the heads of its layer's own attention, which have a query, a key and a value."""
    return group.kind == "heads" and not group.mixer


def _read_key(group: Units, site: Site) -> Site | tuple[Units, Site]:
    """Return the key of a group's read at a site. An SAE reads before edits, so it can't share another group's key."""
    return (group, site) if group.coding else site


def _reads_of_values(groups: Sequence[Units], cut_sites: Mapping[Units, Site]) -> dict[Any, Activation]:
    """Return the reads from which these groups' activations are computed, for the gradients that start at their units.

    The pass makes each cut by an edit. Where a group is cut at its own site, as an SAE or a whole MLP always is, it is
    read before that edit, where the autograd graph still leads back to what the units depend on.
    """
    reads: dict[Any, Activation] = {}
    for group in groups:
        if not group.coding:
            reads[group.site] = Activation(group.site, before_edits=group.site is cut_sites[group])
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
