"""The effects of units on one prompt, and how they split among the units that read them.

A unit's effect is its change from its baseline, times the centroid of the span from it to the metric. One backward pass
gives those centroids, through attention and norms as they really are.

A second pass cuts the graph at every layer's output, so that only direct paths are left. A target's centroid is pulled
back along those, through one layer and the residual stream. There it meets what each source wrote, which is the edge.
For a head it is pulled back through its query, its key and its value in turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.circuits.explaining.promoted_tokens import output_weights
from lch_lens.engine.edges.wiring import ProjectionSearch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import VIAS
from lch_lens.models.rounding import tolerance
from lch_lens.patching.baselines import Baseline
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.patcher import finite
from lch_lens.patching.units.unit_set import UnitTable
from lch_lens.spans import Span
from lch_lens.tasks.pair_batch import PairBatch


def _output_site(anatomy: Anatomy, group: Units) -> Site:
    """Return the output of the attention or the MLP that a group's units lie in, or else their own site."""
    sublayer = KINDS[group.kind].sublayer
    return group.site if sublayer is None else anatomy.locate(sublayer(group.layer)).end


@dataclass(frozen=True)
class _Node:
    """One unit at one position."""

    units: Units
    position: int
    entries: slice
    value: Float[Tensor, " width"]
    baseline: Float[Tensor, " width"]
    centroid: Float[Tensor, " width"]
    written: Float[Tensor, " d_model"]
    """Its change, as its layer's output has it."""


class PromptEffects:
    """Every unit's effect at every position of one prompt."""

    def __init__(self, units: UnitTable, baseline: Baseline, batch: PairBatch) -> None:
        self._units, self._batch, self._first, anatomy = units, batch, baseline.first_position, units.anatomy
        self._outputs = {group: _output_site(anatomy, group) for group in units.groups}
        end, leaves = anatomy.locate(Span.blocks(-1)).end, dict[Site, Tensor]()

        def leaf(site: Site, tensor: Tensor, _: Any) -> Tensor:
            return leaves.setdefault(site, tensor.new_zeros(()).expand_as(tensor).requires_grad_())

        sites = dict.fromkeys([*(own.site for own in units.groups), *self._outputs.values(), end])
        reads = {site: Activation(site, before_edits=True) for own in units.groups for site in own.read_at}
        metric, found = self._metric([Edit(site, shift=partial(leaf, site)) for site in sites], reads)
        self._seen = {site: found.pop(site).tensor.detach() for site in reads}
        with torch.no_grad():
            self._values = {own: own.values(self._seen)[0] for own in units.groups}
        slopes = torch.autograd.grad(metric, list(leaves.values()), materialize_grads=True)
        self.metric, self._centroids = (
            float(finite(metric)),
            {site: own[0] for site, own in zip(leaves, slopes, strict=True)},
        )
        self._own = {own: own.pulled(self._centroids[own.site][None], self._seen)[0] for own in units.groups}
        baselines: Any = baseline.values(units, batch)
        self._baselines = {
            own: (each[0] if each.ndim > 1 else each).to(self._values[own]).expand_as(self._values[own])
            for own, each in zip(units.groups, baselines, strict=True)
        }
        self.is_read: Bool[Tensor, " position"] = self._centroids[end].any(dim=-1).cpu()
        """Where the logits read the residual stream."""
        parts = (
            own.summed(
                (self._values[own].float() - self._baselines[own]) * self._own[own].to(self._values[own].device)
            ).cpu()
            for own in units.groups
        )
        self.effects: Float[Tensor, "position unit"] = torch.cat(list(parts), dim=1)
        self.effects[: self._first] = 0
        finite(self.effects.sum())

    def _metric(self, edits: Sequence[Edit], reads: Any) -> tuple[Tensor, dict[Any, Any]]:
        anatomy, batch = self._units.anatomy, self._batch
        start = Edit(self._units.groups[0].site, shift=anatomy.like.new_zeros((), requires_grad=True))
        found = run(anatomy, batch.prompts, {"logits": Logits(batch.columns, batch.tokens), **reads}, [start, *edits])
        return batch.metric(logits := found.pop("logits"), lambda: logits)[0], found

    def _nodes(self, ids: Int[Tensor, " chosen"]) -> list[_Node]:
        anatomy, table, nodes = self._units.anatomy, self._units.to_frame(ids), []
        for group, index, position in zip(self._units.group_of(ids), table["index"], table["position"], strict=True):
            own = self._units.groups[group]
            at = int(position), slice(index * own.width, (index + 1) * own.width)
            parts = [each[at].float().clone() for each in (self._values[own], self._baselines[own], self._own[own])]
            written = change = parts[0] - parts[1]
            if own.kind == "neurons":
                written = change @ output_weights(anatomy, own.layer, [index]).to(change)
            elif own.kind == "latents":
                moved = torch.zeros_like(self._values[own])
                moved[at] = change.to(moved)
                written = own.pushed(moved[None], self._seen)[0, at[0]].float()
            elif own.kind == "heads" and own.writer is not None:
                written = change @ own.writer()[at[1]].detach().to(change)
            after = self._centroids[self._outputs[own]][at[0]].to(written)
            allowed = max(1e-3, 4 * tolerance(anatomy.compute_dtype)) * written.norm() * after.norm()
            if written.shape != after.shape or abs(written @ after - change @ parts[2]) > allowed:
                raise CentroidError(
                    f"The {own.kind} of layer {own.layer} don't reach its output by their weights alone, so they have "
                    "no edges. Take off any hook there, or use effects with by_position=True."
                )
            nodes.append(_Node(own, *at, parts[0], parts[1], parts[2], written))
        return nodes

    def graph(self, ids: Int[Tensor, " chosen"]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the tables of some nodes, and of the edges among them and to the logits. It can be called once."""
        nodes, cuts = self._nodes(ids), dict[Site, Tensor]()
        table = self._units.to_frame(ids)
        for column, vectors in (("activation", [n.value for n in nodes]), ("baseline", [n.baseline for n in nodes])):
            table[column] = [float(own if len(own) == 1 else own.norm()) for own in vectors]
        table["effect"] = self.effects.flatten()[ids].double().numpy()
        del self._values, self._baselines, self._centroids, self._own, self._seen, self.effects

        def cut(site: Site, tensor: Tensor, _: Any) -> Tensor:
            return cuts.setdefault(site, tensor.detach().clone().requires_grad_())

        targets = dict.fromkeys(node.units for node in nodes if node.units.kind != "tokens")
        search = ProjectionSearch(self._units.anatomy, [own for own in targets if own.kind == "heads"])
        coded = {
            (own, site): Activation(site, before_edits=True) for own in targets if own.coding for site in own.read_at
        }
        # Units that are a layer's output are read before the cut there, which would hide what they depend on.
        plain = {
            group.site: Activation(group.site, before_edits=group.site is self._outputs[group])
            for group in targets
            if not group.coding
        }
        reads: Any = search.reads | plain | coded
        metric, seen = self._metric([Edit(site, baseline=partial(cut, site)) for site in self._outputs.values()], reads)
        sites, projections = list(dict.fromkeys(self._outputs[node.units] for node in nodes)), search.found(seen)
        values = {
            own: own.values({site: seen[(own, site) if own.coding else site].tensor for site in own.read_at})
            for own in targets
        }
        written = torch.stack([node.written.to(nodes[0].written) for node in nodes])

        def into(tensor: Tensor, centroid: Tensor | None) -> Float[Tensor, " source"]:
            slopes = torch.autograd.grad(tensor, [cuts[site] for site in sites], centroid, True, allow_unused=True)
            at, none = dict(zip(sites, slopes, strict=True)), torch.zeros_like(written[0])
            rows = [none if (own := at[self._outputs[n.units]]) is None else own[0, n.position].to(none) for n in nodes]
            return (torch.stack(rows) * written).sum(dim=1)

        found: dict[tuple[int, str | None], Tensor] = {(-1, None): into(metric, None)}
        for target, node in ((row, node) for row, node in enumerate(nodes) if node.units in targets):
            own = values[node.units][0, node.position, node.entries]
            if not own.requires_grad:
                continue
            if node.units.kind != "heads" or node.units.layer not in projections:
                found[target, None] = into(own, node.centroid.to(own))
                continue
            inputs = [seen[each.linear.site].tensor for each in projections[node.units.layer]]
            slopes = torch.autograd.grad(own, inputs, node.centroid.to(own), True, materialize_grads=True)
            for via, each, tensor, slope in zip(VIAS, projections[node.units.layer], inputs, slopes, strict=True):
                is_own = torch.zeros(each.linear.map.shape[1], device="cpu").index_fill_(0, each.columns.flatten(), 1)
                found[target, via] = into(tensor, (slope.reshape(-1, len(is_own)) * is_own.to(slope)).view(slope.shape))
        edges = pd.DataFrame(
            [
                (source, *end, effect)
                for end, effects in zip(found, finite(torch.stack(list(found.values()))).tolist(), strict=True)
                for source, effect in enumerate(effects)
                if effect
            ],
            columns=["source", "target", "via", "effect"],
        )
        return table, edges.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)
