"""The passes of path patching on one batch. `path_patching` describes the method.

A source or a target is a row of the circuit's table. A *group* is all units of one kind in one layer, which share one
tensor, and is known by its index in the units' `groups`.

A small batch leaves the device idle, so each pass has several *copies* of it, and each copy serves one source or one
edge. All passes have the same number of copies, the clean one too, so that they round alike.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.data.batching import chunked
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.reads import Activation
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import Projection
from lch_lens.patching.units.sparse_masks import SparseMask
from lch_lens.patching.units.unit_set import UnitTable

LOGITS = -1
"""The target of an edge to the logits, in place of a row of the circuit's table."""
HeadInputs = Mapping[int, Sequence[Projection]]
"""By layer, where its heads' queries, keys and values are computed."""


class Edge(NamedTuple):
    """An edge between two rows of a circuit's table."""

    source: int
    target: int
    """A row, or `LOGITS`."""


def sites_to_hold(units: UnitTable, left_out: Collection[str] = ()) -> list[Site]:
    """Return the sites that path patching holds at their clean values, so that a change travels only by direct paths.

    They are the units' own sites, and those of the parts that do the same job in the units' layers without being units.
    `left_out` has the keys of the groups that come after a target, which go on running.
    """
    anatomy = units.anatomy
    has_mlp_units = "neurons" in units.kinds or "experts" in units.kinds
    sites = [group.site for group in units.groups if group.kind == "error"]  # One for each SAE.
    for layer in units.layers or range(anatomy.n_layers):
        groups = [group for group in units.groups if group.layer == layer and not group.coding]
        for group in groups:
            if group.kind == "neurons" and group.site.derived:
                # These are a mixture's neurons. An expert's bias is no neuron, so it is held with its expert.
                sites += [experts.site for experts in anatomy.experts(layer)]
        sites += [group.site for group in groups]
        if "heads" in units.kinds and not any(group.mixer for group in groups):
            sites += anatomy.other_parts(layer)  # Beside a mixer, such a part may lie on its heads' own way out.
        mlp_has_no_units = layer in anatomy.mlp_layers() and all(group.kind == "heads" for group in groups)
        is_after_target = f"neurons.{layer}" in left_out or f"experts.{layer}" in left_out
        if has_mlp_units and mlp_has_no_units and not is_after_target:
            sites.append(anatomy.mlp(layer).end)  # Such as an ordinary MLP in a circuit of experts.
    return sites


class _SourceRemoval(NamedTuple):
    """The result of a pass in which one source is at its baseline, and all other units are held."""

    effect: Float[Tensor, " pair"]
    """How far the metric fell, which only the source's direct path to the logits has changed."""
    changes: dict[int, Tensor]
    """By group, how far its values would have moved from the clean pass if they hadn't been held."""


class _GroupMembers(NamedTuple):
    """The circuit's units within one group."""

    rows: list[int]
    """Their rows in the circuit's table."""
    indices: list[int]
    """Their indices within the group."""
    position_masks: Bool[Tensor, "#row pos unit"]
    """The positions at which each of them is in the circuit."""


@dataclass(frozen=True)
class _HeldHeadInputs:
    """An edit that lets a change into heads only by their queries, their keys or their values."""

    projections: Sequence[Projection]
    clean: dict[Site, Tensor]
    """The projections' outputs in the clean pass."""
    via: int | None
    """Which of the three is left free. With None nothing is held, and the pass is the one that fills `clean`."""

    def install(self, forward: ForwardPass) -> None:
        """Tap each projection. Latent attention's also has the cached tokens, so no `Edit` could address it."""
        for site in dict.fromkeys(projection.site for projection in self.projections):
            forward.tap(site, self._record if self.via is None else partial(self._hold, self.via), edits=True)

    def _record(self, site: Site, raw: Tensor) -> None:
        """Keep a projection's output."""
        self.clean[site] = raw.clone()

    def _hold(self, via: int, site: Site, raw: Tensor) -> Tensor:
        """Return a projection's output with the other two at their clean values. One map may compute all three."""
        live = site.view(raw)
        is_held = torch.zeros(live.shape[-1], dtype=torch.bool, device="cpu")
        for projection in self.projections:
            if projection.site is site and projection.via != via:
                is_held[projection.columns] = True
        return site.view(self.clean[site]).where(is_held.to(live.device), live).reshape(raw.shape)


class PathPatcher:
    """Measures the edges among a circuit's units on one batch. The effects stay on the model's device."""

    def __init__(
        self,
        experiment: Experiment,
        patcher: PairPatcher,
        table: pd.DataFrame,
        held_sites: Sequence[Site],
        head_inputs: HeadInputs,
    ) -> None:
        """Run the clean pass, and keep what later passes are held at and compared with.

        Args:
            held_sites: What `sites_to_hold` returns.
            head_inputs: The layers in which an edge may be split by query, key and value.
        """
        assert isinstance(experiment.units, UnitTable)
        self.patcher = patcher
        self._units = experiment.units
        self._table = table
        self._is_kl = experiment.data.metric == "kl"
        self._ids = self._units.ids(table)
        self._group_of_row = self._units.group_of(self._ids)
        self._index_of_row = self._units.index_in_group(self._ids)
        self._groups = {number: self._units.groups[number] for number in self._group_of_row}
        # An SAE's latents aren't a tensor of the model, and are computed from the tensors at several sites.
        self._value_sites = [site for group in self._groups.values() for site in group.read_at]
        n_passes = math.ceil(len(table) / patcher.most_copies)
        self._n_copies = math.ceil(len(table) / n_passes)

        projections = [projection for layer in head_inputs.values() for projection in layer]
        self._held_head_inputs = partial(_HeldHeadInputs, projections, {})
        # The reads are optional, because a part that this model never calls needs no holding.
        reads = {site: Activation(site, optional=True) for site in (*held_sites, *self._value_sites)}
        self._clean_metrics, clean, _ = patcher.run_with_edits([self._held_head_inputs(None)], self._n_copies, reads)
        self._clean_held = {site: clean[site].tensor for site in held_sites if site in clean}
        self._clean_values = self._values_by_group({site: clean[site].tensor for site in self._value_sites})
        self._clean_tensors = {site: self._by_copy(clean[site].tensor)[0] for site in self._value_sites}
        """The tensors of one copy."""

    def estimate_effects(self, edges: Sequence[Edge], via: int | None) -> Float[Tensor, "pair edge"]:
        """Return the effects of some edges, to first order in each target's change. Those to the logits are exact.

        Args:
            edges: Sorted by source.
            via: 0, 1 or 2 to let the change into heads only by their query, key or value. None lets it in by all.
        """
        if self._is_kl:  # Its gradient is zero at the whole model, so every edge has to be patched.
            return self.exact_effects(edges, via)
        effects = []
        for edges_of_pass, removals in self._remove_sources(edges, via):
            for source, from_source in groupby(edges_of_pass, lambda edge: edge.source):
                effects.append(self._estimates(removals[source])[:, [edge.target for edge in from_source]])
        return torch.cat(effects, dim=1)

    def _estimates(self, removal: _SourceRemoval) -> Float[Tensor, "pair target"]:
        """Return a source's effects on each unit, and last on the logits, so that the index `LOGITS` selects those."""
        effect = removal.effect
        effects = effect[:, None].repeat(1, len(self._table) + 1)
        for number, members in self._members.items():
            by_entry = self._metric_gradients[number].to(effect) * removal.changes[number].to(effect)
            by_unit = self._groups[number].sum_over_entries(by_entry)
            by_position = by_unit.reshape(len(by_unit), -1, by_unit.shape[-1])
            in_circuit = by_position[..., members.indices] * members.position_masks.to(effect)
            metric_changes = in_circuit.reshape(len(effect), -1, len(members.rows)).sum(dim=1)
            effects[:, members.rows] = -metric_changes
        return effects

    def exact_effects(self, edges: Sequence[Edge], via: int | None = None) -> Float[Tensor, "pair edge"]:
        """Return how far the metric falls when only each edge's target sees its source at the baseline.

        The arguments are those of `estimate_effects`.
        """
        effects: dict[Edge, Tensor] = {}
        for edges_of_pass, removals in self._remove_sources(edges, via):
            effects |= {edge: removals[edge.source].effect for edge in edges_of_pass if edge.target == LOGITS}
            for patched in chunked([edge for edge in edges_of_pass if edge.target != LOGITS], self._n_copies):
                shifts: dict[Site, Tensor] = {}
                for copy, (source, target) in enumerate(patched):
                    site = self._groups[self._group_of_row[target]].site
                    if site not in shifts:
                        shifts[site] = torch.zeros_like(self._clean_held[site])
                    self._by_copy(shifts[site])[copy] = self._shift_of(target, removals[source])
                edits = [Edit(site, shift=shift) for site, shift in shifts.items()]
                metrics = self.patcher.run_with_edits(edits, self._n_copies).metrics
                effects.update(zip(patched, self._clean_metrics - metrics, strict=False))
        return torch.stack([effects[edge] for edge in edges], dim=1)

    def _shift_of(self, target: int, removal: _SourceRemoval) -> Tensor:
        """Return what to add at a target's site, to give that unit alone the value that a source's removal gave it."""
        number = self._group_of_row[target]
        group = self._groups[number]
        change = removal.changes[number]
        is_target_unit = torch.arange(group.count, device="cpu") == self._index_of_row[target]
        is_target_entry = group.repeat_over_entries(is_target_unit)
        is_target_position = self._position_mask(target, math.prod(change.shape[1:-1]))
        is_target = is_target_entry & is_target_position[..., None]
        by_position = change.reshape(len(change), -1, change.shape[-1])
        target_change = (by_position * is_target.to(change)).view(change.shape)
        return group.change_at_site(target_change, self._clean_tensors)

    def _by_copy(self, tensor: Float[Tensor, "copy_and_row ..."]) -> Float[Tensor, "copy row ..."]:
        """Return a view of a pass's tensor with an axis for the copies of the batch."""
        return tensor.unflatten(0, (self._n_copies, -1))

    def _values_by_group(self, tensors: Mapping[Site, Tensor]) -> dict[int, Tensor]:
        """Return the activations of each group that has circuit units, from a pass's tensors, to compare two passes."""
        return {number: group.values(tensors).detach() for number, group in self._groups.items()}

    def _remove_sources(
        self, edges: Sequence[Edge], via: int | None
    ) -> Iterator[tuple[list[Edge], dict[int, _SourceRemoval]]]:
        """Ablate each of some edges' sources with all other units held. Yield each pass's edges, and results by source.

        With `via`, heads feel the change only through that one of query, key and value.
        """
        holding_edits: list[Edit | _HeldHeadInputs] = [
            Edit(site, baseline=value) for site, value in self._clean_held.items()
        ]
        if via is not None:
            holding_edits.append(self._held_head_inputs(via))
        # Reading a site before its edits shows what it would have been if it weren't held.
        reads = {site: Activation(site, before_edits=True) for site in self._value_sites}
        for sources in chunked(list(dict.fromkeys(edge.source for edge in edges)), self._n_copies):
            edits = [*holding_edits, *self.patcher.edits(self._masks_without(sources))]
            metrics, activations, _ = self.patcher.run_with_edits(edits, self._n_copies, reads)
            values = self._values_by_group({site: activation.tensor for site, activation in activations.items()})
            changes = {number: self._by_copy(values[number] - clean) for number, clean in self._clean_values.items()}
            effects = self._clean_metrics - metrics
            removals = {
                source: _SourceRemoval(effects[copy], {number: change[copy] for number, change in changes.items()})
                for copy, source in enumerate(sources)
            }
            yield [edge for edge in edges if edge.source in removals], removals

    def _masks_without(self, sources: Sequence[int]) -> SparseMask:
        """Return a mask for each copy of the batch, which removes one of `sources`. Any spare copy keeps every unit."""
        keep = torch.ones(self._n_copies, 1, len(sources) + 1, device="cpu")
        keep[: len(sources), 0, :-1].fill_diagonal_(0)
        return SparseMask(self._ids[list(sources)], keep)

    @cached_property
    def _metric_gradients(self) -> dict[int, Tensor]:
        """By group, the metric's gradient in its units' values in the clean pass. All sources' estimates share it."""
        # The gradient in a zero that is added at a site is the gradient in that site's tensor.
        zeros = {
            number: torch.zeros_like(self._clean_tensors[group.site], requires_grad=True)
            for number, group in self._groups.items()
        }
        edits = [Edit(self._groups[number].site, shift=zero) for number, zero in zeros.items()]
        metrics = self.patcher.run_with_edits(edits).metrics
        site_gradients = torch.autograd.grad(metrics.sum(), list(zeros.values()), materialize_grads=True)
        return {
            number: self._groups[number].gradient_in_values(gradient, self._clean_tensors)
            for number, gradient in zip(zeros, site_gradients, strict=True)
        }

    @cached_property
    def _members(self) -> dict[int, _GroupMembers]:
        """The circuit's units by group, so that the edges into a whole group are estimated with one product."""
        members = {}
        for number, rows in self._table.groupby(self._group_of_row):
            clean = self._clean_held[self._groups[number].site]
            n_positions = math.prod(clean.shape[1:-1])
            position_masks = torch.stack([self._position_mask(row, n_positions) for row in rows.index], dim=-1)
            indices = self._index_of_row[rows.index].tolist()
            members[number] = _GroupMembers(rows.index.tolist(), indices, position_masks)
        return members

    def _position_mask(self, row: int, n_columns: int) -> Bool[Tensor, "#row pos"]:
        """Return the batch's columns at which an edge enters the circuit's unit `row`: its position, or else all."""
        positions = torch.arange(n_columns, device="cpu")[None]
        offsets = self.patcher.batch.prefix_lengths
        if offsets is not None:  # The batch starts after a shared prefix, whose length differs from row to row.
            positions = positions + offsets[:, None]
        unit_position = self._table["position"][row]
        return positions >= 0 if pd.isna(unit_position) else positions == unit_position
