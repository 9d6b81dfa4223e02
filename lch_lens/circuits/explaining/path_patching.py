"""Direct effects among a circuit's units, by path patching.

One pass for each source puts it at its baseline while every other unit of the circuit's kinds is held at its own value,
and reads what each later unit would then have been. That change, times the metric's gradient there, estimates the edge.
For the largest edges, one more pass gives the target that value and lets the rest of the model run, which is exact.

Kinds and layers that the circuit leaves running run here too. So among neurons, an edge may pass through attention.

For an edge into a head, three more such passes each hold two of its query, key and value, and so show the third's part.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lch_lens.circuits.measuring.exact_ablation import exact_effects
from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.circuits.measuring.integrated_gradients import STEPS, integrate
from lch_lens.circuits.unit_tables import nodes_in
from lch_lens.engine.edges.wiring import projections_of
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import VIAS, Projection
from lch_lens.patching.one_sequence import require_one_sequence
from lch_lens.patching.patcher import finite
from lch_lens.patching.precision import N_LARGEST, Figures
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.unit_set import UnitTable, labels
from lch_lens.tasks.pairs import Pair


def edges_of(experiment: Experiment, table: pd.DataFrame, pairs: Sequence[Pair], n_exact: int) -> pd.DataFrame:
    """Return the edges among the units of a table, and from each to the logits, largest first."""
    require_one_sequence(experiment.units.anatomy, "An edge")
    find_edges = _edges_among_units if isinstance(experiment.units, UnitTable) else _own_edges

    def trial(few: Sequence[Pair]) -> Figures:
        return Figures.of_effects(find_edges(experiment, table, few, min(n_exact, N_LARGEST))["effect"].to_numpy())

    experiment.choose_precision(trial, pairs)
    edges = find_edges(experiment, table, pairs, n_exact)
    edges = edges.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)
    edges.attrs["computed_in"] = experiment.data.precision.computed_in
    return edges


def _edges_among_units(
    experiment: Experiment, table: pd.DataFrame, pairs: Sequence[Pair], n_exact: int
) -> pd.DataFrame:
    """Return those of a circuit of neurons, heads, experts or latents."""
    units, processes, anatomy = experiment.units, experiment.processes, experiment.units.anatomy
    assert isinstance(units, UnitTable)
    groups, held = units.group_of(units.ids(table)), _held_sites(units)
    positions, layers, is_causal = table["position"].fillna(0).tolist(), table["layer"].tolist(), anatomy.is_causal
    kinds = table["kind"].tolist()
    still = set(units.layers or range(anatomy.n_layers)) if "heads" in units.kinds else set()

    def reaches(source: int, target: int) -> bool:
        is_mixed = kinds[target] == "heads" or set(range(layers[source] + 1, layers[target] + 1)) - still
        moves = bool(is_mixed) and (positions[source] < positions[target] or not is_causal)
        return groups[source] < groups[target] and (positions[source] == positions[target] or moves)

    edges = [(s, t) for s in table.index for t in (*table.index, -1) if t < 0 or reaches(s, t)]
    found, heads = _named(pd.DataFrame(edges, columns=["source", "target"]), table), table[table["kind"] == "heads"]
    inputs = (
        projections_of(anatomy, set(heads["layer"]), experiment.data.batch(pairs[:1]).prompts) if len(heads) else {}
    )
    split = [
        row
        for row, (_, target) in enumerate(edges)
        if target >= 0 and kinds[target] == "heads" and layers[target] in inputs
    ]
    rounds = [(None, edges), *((via, [edges[row] for row in split]) for via in range(len(VIAS)))]
    asked = [
        ((source, via), [target for _, target in own])
        for via, some in rounds
        for source, own in groupby(some, itemgetter(0))
    ]

    # One batch is kept between the two rounds, so that it needn't be run again.
    totals = EffectTotals()
    last = None
    for patcher in experiment.patchers(pairs):
        last = _DirectPaths(experiment, patcher, table, held, inputs)
        totals.add(finite(torch.cat([last.estimates(*key, targets) for key, targets in asked], dim=1)))
    is_one_batch, totals = (
        totals.count == len(pairs) == len(last.patcher.batch if last else ()),
        totals.gathered(processes),
    )
    found = found.assign(
        effect=totals.mean[: len(edges)], stderr=totals.stderr[: len(edges)], exact=found["target"] < 0
    )
    parts = pd.DataFrame(totals.mean[len(edges) :].reshape(len(VIAS), -1).T, split, list(VIAS))
    found = found.assign(via=parts.abs().idxmax(axis=1).astype(object)).join(parts)
    best = found["effect"][~found["exact"]].abs().nlargest(n_exact).index.sort_values()
    if len(best):
        totals = EffectTotals()
        again: Any = (_DirectPaths(experiment, patcher, table, held, {}) for patcher in experiment.patchers(pairs))
        for paths in [last] if last and is_one_batch else again:
            totals.add(finite(torch.stack([paths.exact(*edges[i]) for i in best], dim=1)))
        totals = totals.gathered(processes)
        found.loc[best, "effect"], found.loc[best, "stderr"], found.loc[best, "exact"] = (
            totals.mean,
            totals.stderr,
            True,
        )
    return found


def _named(edges: pd.DataFrame, nodes: pd.DataFrame) -> pd.DataFrame:
    names = pd.Series([*labels(nodes), "logits"], [*range(len(nodes)), -1])
    return edges.assign(source_name=edges["source"].map(names), target_name=edges["target"].map(names))


def _own_edges(experiment: Experiment, table: pd.DataFrame, pairs: Sequence[Pair], n_exact: int) -> pd.DataFrame:
    """Return those of a circuit of edges, in the same form."""
    nodes, ids, (targets, _, letters) = (
        nodes_in(table),
        experiment.units.ids(table),
        table["target"].str.partition("<").T.values,
    )
    ends = {"source": nodes.index.get_indexer(table["source"]), "target": nodes.index.get_indexer(targets)}
    totals = integrate(experiment, pairs, STEPS if experiment.data.metric == "kl" else 0).totals
    found = _named(pd.DataFrame(ends), nodes)
    found = found.assign(effect=totals.mean[ids.numpy()], stderr=totals.stderr[ids.numpy()], exact=False)
    if len(best := found["effect"].abs().nlargest(n_exact).index):
        totals = exact_effects(experiment, pairs, ids[best.tolist()])
        found.loc[best, "effect"], found.loc[best, "stderr"], found.loc[best, "exact"] = (
            totals.mean,
            totals.stderr,
            True,
        )
    found["via"] = pd.Series(letters).map({f"{via[0]}>": via for via in VIAS})
    return found.assign(**{via: found["effect"].where(found["via"] == via) for via in VIAS})


def _held_sites(units: UnitTable) -> list[Site]:
    """Return the units' sites, and those of whatever does their job in their layers without being a unit."""
    anatomy, found = units.anatomy, [each.site for each in units.groups if each.kind == "error"]
    has_mlps = not {"neurons", "experts"}.isdisjoint(units.kinds)
    for layer in units.layers or range(anatomy.n_layers):
        own = [each for each in units.groups if each.layer == layer and not each.coding]
        # An expert's bias, which is no neuron, is held with its expert.
        found += [anatomy.units("experts", layer).site for each in own if each.kind == "neurons" and each.site.derived]
        found += [each.site for each in own]
        if "heads" in units.kinds:
            found += anatomy.other_parts(layer)
        if has_mlps and layer in anatomy.mlp_layers() and all(each.kind == "heads" for each in own):
            found.append(anatomy.mlp(layer).end)
    return found


class _DirectPaths:
    """One batch's. Their effects are on the device."""

    def __init__(
        self,
        experiment: Experiment,
        patcher: PairPatcher,
        table: pd.DataFrame,
        held: Sequence[Site],
        inputs: Mapping[int, Sequence[Projection]],
    ) -> None:
        assert isinstance(experiment.units, UnitTable)
        self.patcher, self._units, self._table, self._data = patcher, experiment.units, table, experiment.data
        self._inputs = list(inputs.values())
        self._ids, self._length = self._units.ids(table), experiment.n_positions(patcher.batch)
        self._groups = self._units.group_of(self._ids)
        self._sites = {group: self._units.groups[group].site for group in self._groups}
        # A part that this model never calls needs no holding.
        reads = {site: Activation(site, optional=True) for site in held}
        reads |= {each.linear.site: Activation(each.linear.site, optional=True) for own in self._inputs for each in own}
        self._read_at = [site for group in self._sites for site in self._units.groups[group].read_at]
        reads |= {site: Activation(site, optional=True) for site in self._read_at}
        clean = run(self._units.anatomy, patcher.batch.prompts, reads)
        self._projected = {each.linear.site: clean[each.linear.site].tensor for own in self._inputs for each in own}
        self._clean = {site: clean[site].tensor for site in held if site in clean}
        self._seen = {site: clean[site].tensor for site in self._read_at}
        self._values = {group: self._units.groups[group].values(self._seen).detach() for group in self._sites}
        self._clean_metric = patcher.under([])[0][0]
        self._latest: dict[tuple[int, int | None], tuple[Tensor, dict[int, Tensor]]] = {}

    def _is_at(self, target: int, length: int) -> Bool[Tensor, "#row pos"]:
        """Return where a unit is: at every position, or at its own."""
        offsets, position = self.patcher.batch.offsets, self._table["position"][target]
        positions = torch.arange(length, device="cpu")[None] + (0 if offsets is None else offsets[:, None])
        return positions >= 0 if pd.isna(position) else positions == position

    def _all_but(self, via: int) -> list[Edit]:
        """Return the edits that hold all of the heads' inputs but one."""
        free = {site: torch.zeros(value.shape[-1], device="cpu") for site, value in self._projected.items()}
        for own in self._inputs:
            free[own[via].linear.site][own[via].columns] = 1
        return [Edit(site, free[site], value) for site, value in self._projected.items()]

    def _changes(self, source: int, via: int | None) -> tuple[Float[Tensor, " pair"], dict[int, Tensor]]:
        """Return the metric, and the change at each site, when the source is removed and the others are held."""
        if (source, via) not in self._latest:
            edits: list[Any] = [Edit(site, baseline=value) for site, value in self._clean.items()]
            edits += [] if via is None else self._all_but(via)
            edits += self.patcher.edits(self._units.mask(self._ids[[source]], self._length, inside=0)[None, None])
            reads = {site: Activation(site, before_edits=True) for site in self._read_at}
            metric, found = self.patcher.under(edits, reads=reads)
            seen = {site: own.tensor for site, own in found.items()}
            moved = {
                group: self._units.groups[group].values(seen).detach() - own for group, own in self._values.items()
            }
            self._latest = {(source, via): (metric[0], moved)}
        return self._latest[source, via]

    @cached_property
    def _gradients(self) -> dict[int, Tensor]:
        leaves = {group: torch.zeros_like(self._clean[site], requires_grad=True) for group, site in self._sites.items()}
        metric = self.patcher.under([Edit(self._sites[group], shift=leaf) for group, leaf in leaves.items()])[0]
        slopes = torch.autograd.grad(metric.sum(), list(leaves.values()), materialize_grads=True)
        pairs = zip(leaves, slopes, strict=True)
        return {group: self._units.groups[group].pulled(slope, self._seen) for group, slope in pairs}

    def estimates(self, source: int, via: int | None, targets: Sequence[int]) -> Float[Tensor, "pair target"]:
        """Return some edges' effects to first order in the target's change; exactly, if the target is the logits."""
        metric, moved = self._changes(source, via)
        if self._data.metric == "kl":  # It is flat at the whole model, so there is no first order.
            own = [self._clean_metric - metric if target < 0 else self.exact(source, target, via) for target in targets]
            return torch.stack(own, dim=1)
        found = (self._clean_metric - metric)[:, None].repeat(1, len(self._table) + 1)
        for group, (units, indices, is_at) in self._members.items():
            products = self._units.groups[group].summed(self._gradients[group].to(metric) * moved[group].to(metric))
            products = products.reshape(len(products), -1, products.shape[-1])[..., indices] * is_at.to(metric)
            found[:, units] = -products.reshape(len(metric), -1, len(units)).sum(dim=1)
        return found[:, list(targets)]

    @cached_property
    def _members(self) -> dict[int, tuple[list[int], list[int], Bool[Tensor, "#row pos unit"]]]:
        """For each site: the table's rows there, their indices, and their positions."""
        found = {}
        for group, own in self._table.groupby(self._groups):
            length = math.prod(self._clean[self._sites[group]].shape[1:-1])
            is_at = torch.stack([self._is_at(unit, length) for unit in own.index], dim=-1)
            found[group] = own.index.tolist(), own["index"].tolist(), is_at
        return found

    def exact(self, source: int, target: int, via: int | None = None) -> Float[Tensor, " pair"]:
        """Return an edge's effect."""
        units, moved = self._units.groups[self._groups[target]], self._changes(source, via)[1][self._groups[target]]
        is_own = units.spread(torch.arange(units.count, device="cpu") == self._table["index"][target])
        is_own = is_own & self._is_at(target, math.prod(moved.shape[1:-1]))[..., None]
        shift = (moved.reshape(len(moved), -1, moved.shape[-1]) * is_own.to(moved)).view(moved.shape)
        return self._clean_metric - self.patcher.under([Edit(units.site, shift=units.pushed(shift, self._seen))])[0][0]
