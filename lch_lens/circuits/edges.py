"""Direct effects among a circuit's units, by path patching.

One pass for each source puts it at its baseline while every other unit is held at its own value, and reads what each
later unit would then have been. That change, times the metric's gradient there, estimates the edge. For the largest
edges, one more pass gives the target that value and lets the rest of the model run, which is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.circuits.pairs import Pair
from lch_lens.circuits.patching import PatchedBatch, Patching, require_one_sequence
from lch_lens.circuits.unit_effects import Sums
from lch_lens.circuits.unit_table import NAME, label
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.models.sites import Site


def edges_of(setting: Patching, table: pd.DataFrame, pairs: Sequence[Pair], n_exact: int) -> pd.DataFrame:
    """Return the edges among the units of a table, and from each to the logits."""
    require_one_sequence(setting.anatomy, "An edge")
    groups = setting.table.group_of(setting.table.ids(table))
    positions, is_causal = table["position"].fillna(0).tolist(), setting.anatomy.is_causal

    def reaches(source: int, target: int) -> bool:
        moves = table["kind"][target] == "heads" and (positions[source] < positions[target] or not is_causal)
        return groups[source] < groups[target] and (positions[source] == positions[target] or moves)

    edges = [(s, t) for s in table.index for t in (*table.index, -1) if t < 0 or reaches(s, t)]
    found = pd.DataFrame(edges, columns=["source", "target"])
    names = pd.Series([*(label(*unit) for unit in table[NAME].itertuples(index=False)), "logits"], [*table.index, -1])
    found = found.assign(source_name=found["source"].map(names), target_name=found["target"].map(names))

    # One batch is kept between the two rounds, so that it needn't be run again.
    sums, last = Sums(), None
    for batch in setting.batches(pairs):
        last = _Paths(setting, batch, table, groups)
        sums.add(torch.stack([last.estimate(*edge) for edge in edges], dim=1), batch.whole, batch.whole)
    is_one_batch, sums = last is not None and len(last.batch.pairs) == len(pairs), sums.gathered(setting)
    found = found.assign(effect=sums.mean, stderr=sums.stderr, exact=found["target"] < 0)
    best = found["effect"][~found["exact"]].abs().nlargest(n_exact).index.sort_values()
    if len(best):
        sums = Sums()
        again: Any = [last] if is_one_batch else (_Paths(setting, b, table, groups) for b in setting.batches(pairs))
        for paths in again:
            sums.add(torch.stack([paths.exact(*edges[i]) for i in best], dim=1), paths.batch.whole, paths.batch.whole)
        sums = sums.gathered(setting)
        found.loc[best, "effect"], found.loc[best, "stderr"], found.loc[best, "exact"] = sums.mean, sums.stderr, True
    return found.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)


class _Paths:
    """One batch's direct paths."""

    def __init__(self, setting: Patching, batch: PatchedBatch, table: pd.DataFrame, groups: Any) -> None:
        self.batch, self._table, self._groups, anatomy = batch, table, groups, setting.anatomy
        self._sites = {group: batch.units[group].site for group in groups}
        every = setting.table.every_kind
        # An MLP without a row of neurons is held as a whole; and an expert's bias, which is no neuron, with its expert.
        whole_mlps = set(anatomy.mlp_layers()) - {units.layer for units in every if units.kind != "heads"}
        mixed = [units.layer for units in every if units.kind == "neurons" and units.site.derived]
        held: list[Site] = [anatomy.units("experts", layer).site for layer in mixed]
        held += [*(units.site for units in every), *(anatomy.mlp(layer).end for layer in whole_mlps)]
        clean = run(anatomy, batch.batch.prompts, {site: Activation(site) for site in held})
        self._clean = {site: found.tensor for site, found in clean.items()}
        self._direct: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def _entries(self, unit: int) -> tuple[Any, ...]:
        """Return the index of a unit in its site's tensor."""
        width, (index, position) = self.batch.units[self._groups[unit]].width, self._table.loc[unit, NAME[2:]]
        columns = slice(index * width, (index + 1) * width)
        return (..., columns) if pd.isna(position) else (slice(None), slice(position, position + 1), columns)

    def _changes(self, source: int) -> tuple[Float[Tensor, " pair"], list[Tensor]]:
        """Return the metric, and the change in each unit, when the source is removed and all else is held."""
        if source not in self._direct:
            site, here = self._sites[self._groups[source]], self._entries(source)
            values = self._clean | {site: self._clean[site].clone()}
            values[site][here] = (
                self.batch.baselines[self._groups[source]].to(values[site]).expand_as(values[site])[here]
            )
            reads = {group: Activation(own, before_edits=True) for group, own in self._sites.items()}
            found = self.batch.logits([Edit(own, baseline=value) for own, value in values.items()], reads=reads)
            moved = {group: found[group].tensor - self._clean[own] for group, own in self._sites.items()}
            changes = [moved[self._groups[unit]][entries].clone() for unit, entries in enumerate(self._all_entries)]
            self._direct[source] = self.batch.measure(found["logits"]).cpu().double(), changes
        return self._direct[source]

    @cached_property
    def _all_entries(self) -> list[tuple[Any, ...]]:
        return list(map(self._entries, self._table.index))

    @cached_property
    def _gradients(self) -> dict[int, Tensor]:
        leaves = {group: torch.zeros_like(self._clean[site], requires_grad=True) for group, site in self._sites.items()}
        logits = self.batch.logits([Edit(self._sites[group], shift=leaf) for group, leaf in leaves.items()])["logits"]
        slopes = torch.autograd.grad(self.batch.measure(logits).sum(), list(leaves.values()), materialize_grads=True)
        return dict(zip(leaves, slopes, strict=True))

    def estimate(self, source: int, target: int) -> Float[Tensor, " pair"]:
        """Return an edge's effect to first order in the target's change; exactly, if the target is the logits."""
        metric, changes = self._changes(source)
        if target < 0:
            return self.batch.whole - metric
        if self.batch.batch.metric == "kl":  # It is flat at the whole model, so there is no first order.
            return self.exact(source, target)
        products = self._gradients[self._groups[target]][self._all_entries[target]].float() * changes[target]
        return -products.reshape(len(metric), -1).sum(dim=1).cpu().double()

    def exact(self, source: int, target: int) -> Float[Tensor, " pair"]:
        """Return an edge's effect."""
        site = self._sites[self._groups[target]]
        shift = torch.zeros_like(self._clean[site])
        shift[self._all_entries[target]] = self._changes(source)[1][target]
        return self.batch.whole - self.batch.measure(self.batch.logits([Edit(site, shift=shift)])["logits"]).cpu()
