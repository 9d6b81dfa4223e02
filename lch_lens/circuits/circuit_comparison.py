"""`compare`: what two circuits share, against what chance would give them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from torch import nn

from lch_lens.calls import public
from lch_lens.circuits.circuit import Circuit
from lch_lens.circuits.unit_tables import ENDS
from lch_lens.errors import CentroidError
from lch_lens.latents.marks import are_nested, matching_key, without_mark
from lch_lens.models import anatomy_of
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.unit_set import NAME


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two circuits, `a` and `b`. By chance, each would have random units of the same kinds, layers and positions.

    Attributes:
        shared: The units of both: kind, layer, index, position, `effect_a` and `effect_b`.
        only_a: Those of `a` alone, likewise.
        only_b: Those of `b` alone.
        overlap: The shared units as a share of the units in either, which is the Jaccard index.
        expected: How many units they would share by chance. NaN if neither circuit knows its model's size.
        p_value: How often chance would give them at least as many shared units.
    """

    shared: pd.DataFrame
    only_a: pd.DataFrame
    only_b: pd.DataFrame
    overlap: float
    expected: float
    p_value: float

    def __repr__(self) -> str:
        text = f"{len(self.shared):,} units are shared, an overlap of {self.overlap:.0%}. "
        text += f"{len(self.only_a):,} are only in the first circuit, and {len(self.only_b):,} only in the second. "
        if math.isnan(self.expected):
            return text + "For what chance would give, pass the model."
        return text + f"Random units of the same layers would share {self.expected:.2g} (p = {self.p_value:.2g})."


@public
def compare(a: Circuit, b: Circuit, model: nn.Module | None = None) -> Comparison:
    """Return the units that two circuits share, those that each has alone, and their overlap against chance.

    Args:
        a: A circuit.
        b: Another, of the same model. Unless both are by position, positions are left out. If only one
            was found with a BOS token, the other's positions are counted as if it had been too.
        model: That model. It is needed only for the figures of chance, and only if neither circuit is from `find`.

    Returns:
        The tables `shared`, `only_a` and `only_b`; the `overlap`; and from chance, `expected` and `p_value`.

    Example:
        >>> lch.circuits.compare(circuit, circuit.top(2)).shared
    """
    if not (isinstance(a, Circuit) and isinstance(b, Circuit)):
        raise CentroidError("compare takes two circuits. For a table of units, pass Circuit(table).")
    first, second = a._provenance.counts, b._provenance.counts
    if any(first[key] != second[key] for key in first.keys() & second.keys()):
        raise CentroidError(f"These circuits are of {a.model} and {b.model}, whose units don't correspond.")
    if ("edges" in a.units) != ("edges" in b.units):
        raise CentroidError("One of these is a circuit of edges, and the other isn't. Compare two of one kind.")
    if _have_different_saes(a, b):
        raise CentroidError("These circuits are of different SAEs, whose latents don't correspond.")
    columns = ENDS if "edges" in a.units else [*NAME, *["site"] * ("latents" in a.units + b.units)]
    tables = [circuit.to_frame().reindex(columns=[*columns, "effect"]) for circuit in (a, b)]
    tables = [own.astype({"site": object}) for own in tables] if "site" in columns else tables
    if a.by_position != b.by_position:
        tables = [
            own.groupby([*NAME[:3], *columns[4:]], as_index=False, sort=False, dropna=False)["effect"]
            .sum(min_count=1)
            .assign(position=pd.NA)
            for own in tables
        ]
    elif a.by_position and {a._provenance.had_bos, b._provenance.had_bos} == {True, False}:
        tables[bool(a._provenance.had_bos)]["position"] += 1
    both = pd.merge(
        *(own.astype(dict.fromkeys(columns[3:4], "Int64")) for own in tables),
        "outer",
        columns,
        suffixes=("_a", "_b"),
        indicator="side",
    )
    shared, only_a, only_b = (
        both.loc[both["side"] == side, [*columns, "effect_a", "effect_b"]].reset_index(drop=True)
        for side in ("both", "left_only", "right_only")
    )
    counts = {**first, **second}
    if columns == ENDS:  # By chance, a circuit would have other edges into the same targets.
        graph = a._provenance.graph or b._provenance.graph or (model and EdgeTable(anatomy_of(model), False).graph)
        counts = (
            {f"{name}.0": count for name, count in zip(graph.targets, np.diff(graph.firsts), strict=True)}
            if graph
            else {}
        )
        both = both.assign(kind=both["target"], layer=0, position=0)
    elif model is not None:
        anatomy, groups = anatomy_of(model), both[["kind", "layer"]].drop_duplicates().itertuples(index=False)
        for kind, layer in groups:
            find_units = KINDS[kind].find
            if find_units is not None and layer < anatomy.n_layers:
                counts |= {group.key: group.count for group in find_units(anatomy, [layer])}
    chances = _chances(both, counts)
    expected, p_value = float(chances @ np.arange(len(chances))), float(chances[len(shared) :].sum().clip(max=1))
    return Comparison(
        shared, only_a, only_b, len(shared) / len(both), expected, math.nan if math.isnan(expected) else p_value
    )


def _have_different_saes(a: Circuit, b: Circuit) -> bool:
    """Return whether two circuits have different SAEs at one place."""
    first, second = a._provenance, b._provenance
    if first.counts and second.counts:
        sites = set(map(without_mark, second.counts))
        return any(without_mark(key) in sites and matching_key(key, second.counts) is None for key in first.counts)
    # A circuit made by hand knows its SAEs, but not which is where.
    return not _latents_places(a).isdisjoint(_latents_places(b)) and not are_nested(first.sae_marks, second.sae_marks)


def _latents_places(circuit: Circuit) -> set[tuple[int, str]]:
    """Return the layer of each of its latents, with the site if the table names one."""
    table = circuit.to_frame().reindex(columns=["kind", "layer", "site"])
    latents = table[table["kind"] == "latents"]
    return set(zip(latents["layer"], latents["site"].astype(object).fillna(""), strict=True))


def _chances(both: pd.DataFrame, counts: Mapping[str, int]) -> np.ndarray:
    """Return the probability of each number of shared units, which is a sum of hypergeometric ones."""
    chances = np.ones(1)
    counts = {without_mark(key): count for key, count in counts.items()}
    for (kind, layer, _, site), own in both.assign(site=both.get("site")).groupby(
        [*NAME[:2], "position", "site"], dropna=False
    ):
        key = f"{kind}.{layer}" + f".{site}" * isinstance(site, str)
        in_a, in_b = (int((own["side"] != other).sum()) for other in ("right_only", "left_only"))
        if in_a and in_b:
            count, shared = counts.get(key, math.nan), np.arange(min(in_a, in_b) + 1)
            chances = np.convolve(chances, stats.hypergeom.pmf(shared, count, in_a, in_b))
    return chances
