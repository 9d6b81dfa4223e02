"""The passes of path patching on one batch. `path_patching` describes the method.

A source or a target is a row of the circuit's table. A *group* is all units of one kind in one layer, which share one
tensor, and is known by its index in the units' `groups`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import Projection
from lch_lens.patching.units.unit_set import UnitTable

LOGITS = -1
"""The target of an edge to the logits, in place of a row of the circuit's table."""
HeadInputs = Mapping[int, Sequence[Projection]]
"""By layer, where its heads' queries, keys and values are computed, in that order."""


def sites_to_hold(units: UnitTable) -> list[Site]:
    """Return the sites that path patching holds at their clean values, so that a change travels only by direct paths.

    They are the units' own sites, and those of the parts that do the same job in the units' layers without being units.
    """
    anatomy = units.anatomy
    has_mlp_units = "neurons" in units.kinds or "experts" in units.kinds
    sites = [group.site for group in units.groups if group.kind == "error"]  # One for each SAE.
    for layer in units.layers or range(anatomy.n_layers):
        groups = [group for group in units.groups if group.layer == layer and not group.coding]
        for group in groups:
            if group.kind == "neurons" and group.site.derived:
                # These are a mixture's neurons. An expert's bias is no neuron, so it is held with its expert.
                sites.append(anatomy.units("experts", layer).site)
        sites += [group.site for group in groups]
        if "heads" in units.kinds:
            sites += anatomy.other_parts(layer)  # Such as a hybrid model's convolution, which mixes positions too.
        mlp_has_no_units = layer in anatomy.mlp_layers() and all(group.kind == "heads" for group in groups)
        if has_mlp_units and mlp_has_no_units:  # Such as an ordinary MLP in a circuit of experts.
            sites.append(anatomy.mlp(layer).end)
    return sites


class _SourceRemoval(NamedTuple):
    """The result of a pass in which one source is at its baseline, and all other units are held."""

    metric: Float[Tensor, " pair"]
    """The metric, which only the source's direct path to the logits has changed."""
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
        self._head_inputs = head_inputs
        self._is_kl = experiment.data.metric == "kl"
        self._n_positions = experiment.n_positions(patcher.batch)
        self._ids = self._units.ids(table)
        self._group_of_row = self._units.group_of(self._ids)
        self._groups = {number: self._units.groups[number] for number in self._group_of_row}
        # An SAE's latents aren't a tensor of the model, and are computed from the tensors at several sites.
        self._value_sites = [site for group in self._groups.values() for site in group.read_at]
        projection_sites = [projection.linear.site for layer in head_inputs.values() for projection in layer]

        # The reads are optional, because a part that this model never calls needs no holding.
        reads = {site: Activation(site, optional=True) for site in (*held_sites, *projection_sites, *self._value_sites)}
        clean = run(self._units.anatomy, patcher.batch.prompts, reads)
        self._clean_held = {site: clean[site].tensor for site in held_sites if site in clean}
        self._clean_projections = {site: clean[site].tensor for site in projection_sites}
        self._clean_tensors = {site: clean[site].tensor for site in self._value_sites}
        self._clean_values = self._values_by_group(self._clean_tensors)
        self._clean_metric = self._metric_under([])
        self._last_removal: dict[tuple[int, int | None], _SourceRemoval] = {}

    def estimate_effects(self, source: int, via: int | None, targets: Sequence[int]) -> Float[Tensor, "pair target"]:
        """Return the effects of a source's edges, to first order in each target's change. That to the logits is exact.

        Args:
            source: The unit that is put at its baseline.
            via: 0, 1 or 2 to let the change into heads only by their query, key or value. None lets it in by all.
            targets: Rows of the circuit's table, or `LOGITS`.
        """
        removal = self._remove_source(source, via)
        metric = removal.metric
        to_logits = self._clean_metric - metric
        if self._is_kl:  # Its gradient is zero at the whole model, so every edge has to be patched.
            exact = [to_logits if target == LOGITS else self.exact_effect(source, target, via) for target in targets]
            return torch.stack(exact, dim=1)

        # There is a column for each unit, and a last one for the logits, which the index `LOGITS` selects.
        effects = to_logits[:, None].repeat(1, len(self._table) + 1)
        for number, members in self._members.items():
            by_entry = self._metric_gradients[number].to(metric) * removal.changes[number].to(metric)
            by_unit = self._groups[number].sum_over_entries(by_entry)
            by_position = by_unit.reshape(len(by_unit), -1, by_unit.shape[-1])
            in_circuit = by_position[..., members.indices] * members.position_masks.to(metric)
            metric_changes = in_circuit.reshape(len(metric), -1, len(members.rows)).sum(dim=1)
            effects[:, members.rows] = -metric_changes
        return effects[:, list(targets)]

    def exact_effect(self, source: int, target: int, via: int | None = None) -> Float[Tensor, " pair"]:
        """Return an edge's exact effect: the metric's fall when only the target sees the source at its baseline."""
        number = self._group_of_row[target]
        group = self._groups[number]
        change = self._remove_source(source, via).changes[number]
        is_target_entry = group.repeat_over_entries(
            torch.arange(group.count, device="cpu") == self._table["index"][target]
        )
        is_target_position = self._position_mask(target, math.prod(change.shape[1:-1]))
        is_target = is_target_entry & is_target_position[..., None]
        by_position = change.reshape(len(change), -1, change.shape[-1])
        target_change = (by_position * is_target.to(change)).view(change.shape)
        shift = group.change_at_site(target_change, self._clean_tensors)
        return self._clean_metric - self._metric_under([Edit(group.site, shift=shift)])

    def _metric_under(self, edits: Sequence[Edit]) -> Float[Tensor, " pair"]:
        """Run the batch once under some edits, and return each pair's metric."""
        metrics, _ = self.patcher.run_with_edits(edits)
        return metrics[0]

    def _values_by_group(self, tensors: Mapping[Site, Tensor]) -> dict[int, Tensor]:
        """Return the activations of each group that has circuit units, from a pass's tensors, to compare two passes."""
        return {number: group.values(tensors).detach() for number, group in self._groups.items()}

    def _remove_source(self, source: int, via: int | None) -> _SourceRemoval:
        """Ablate one unit with all others held at their clean values, and return the direct changes that it causes.

        They are the metric, and how far each group would have moved if it weren't held. With `via`, heads feel the
        change only through that one of query, key and value. The latest result is cached, as a source's edges share it.
        """
        if (source, via) in self._last_removal:
            return self._last_removal[source, via]
        holding_edits = [Edit(site, baseline=value) for site, value in self._clean_held.items()]
        if via is not None:
            holding_edits += self._hold_other_head_inputs(via)
        without_source = self._units.mask(self._ids[[source]], self._n_positions, inside=0)
        edits = [*holding_edits, *self.patcher.edits(without_source[None, None])]
        # Reading a site before its edits shows what it would have been if it weren't held.
        reads = {site: Activation(site, before_edits=True) for site in self._value_sites}
        metrics, activations = self.patcher.run_with_edits(edits, reads=reads)
        values = self._values_by_group({site: activation.tensor for site, activation in activations.items()})
        changes = {number: values[number] - clean for number, clean in self._clean_values.items()}
        removal = _SourceRemoval(metrics[0], changes)
        self._last_removal = {(source, via): removal}
        return removal

    def _hold_other_head_inputs(self, via: int) -> list[Edit]:
        """Return edits that let a change into heads only by `via` (0 query, 1 key, 2 value), and hold the others."""
        # One linear map may compute all three, so they are held column by column.
        is_live = {site: torch.zeros(clean.shape[-1], device="cpu") for site, clean in self._clean_projections.items()}
        for projections in self._head_inputs.values():
            live = projections[via]
            is_live[live.linear.site][live.columns] = 1
        return [Edit(site, is_live[site], clean) for site, clean in self._clean_projections.items()]

    @cached_property
    def _metric_gradients(self) -> dict[int, Tensor]:
        """By group, the metric's gradient in its units' values in the clean pass. All sources' estimates share it."""
        # The gradient in a zero that is added at a site is the gradient in that site's tensor.
        zeros = {
            number: torch.zeros_like(self._clean_held[group.site], requires_grad=True)
            for number, group in self._groups.items()
        }
        metric = self._metric_under([Edit(self._groups[number].site, shift=zero) for number, zero in zeros.items()])
        site_gradients = torch.autograd.grad(metric.sum(), list(zeros.values()), materialize_grads=True)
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
            members[number] = _GroupMembers(rows.index.tolist(), rows["index"].tolist(), position_masks)
        return members

    def _position_mask(self, row: int, n_columns: int) -> Bool[Tensor, "#row pos"]:
        """Return the batch's columns at which an edge enters the circuit's unit `row`: its position, or else all."""
        positions = torch.arange(n_columns, device="cpu")[None]
        offsets = self.patcher.batch.prefix_lengths
        if offsets is not None:  # The batch starts after a shared prefix, whose length differs from row to row.
            positions = positions + offsets[:, None]
        unit_position = self._table["position"][row]
        return positions >= 0 if pd.isna(unit_position) else positions == unit_position
