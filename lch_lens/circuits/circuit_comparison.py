"""`compare`: what two circuits share, against what chance would give them.

By chance, each circuit would have as many units in each *pool* as it does, but drawn at random. A pool is all units of
one kind, layer and position, or all edges into one target. The number that two circuits then share within a pool is
hypergeometric, and the total over the pools is the convolution of those distributions.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats
from torch import nn

from lch_lens.calls import public
from lch_lens.circuits.circuit import Circuit
from lch_lens.circuits.circuit_definition import CircuitDefinition, counts_without_marks
from lch_lens.circuits.table_origin import with_origin
from lch_lens.circuits.unit_tables import EDGE_COLUMNS
from lch_lens.errors import CentroidError
from lch_lens.latents.marks import are_nested, matching_key, without_mark
from lch_lens.models import anatomy_of
from lch_lens.models.parts.layer_units import SAE_KINDS
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.unit_set import UNIT_COLUMNS

# The values that pandas's merge gives its indicator column, which is called "side" here.
_IN_BOTH = "both"
_ONLY_IN_A = "left_only"
_ONLY_IN_B = "right_only"


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two circuits, `a` and `b`. By chance, each would have random units of the same kinds, layers and positions.

    Attributes:
        shared: The units of both: kind, layer, index, position, `effect_a` and `effect_b`. If the two circuits are run
            in the same way, it also has their `circuit_origin`, so that a `Circuit` of these rows is run so too.
        only_a: The units of `a` alone, with the same columns.
        only_b: The units of `b` alone, with the same columns.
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
    return _compare_definitions(a._definition, b._definition, model)


def _compare_definitions(a: CircuitDefinition, b: CircuitDefinition, model: nn.Module | None) -> Comparison:
    """Do the work of `compare`: match up two circuits' units, and work out how many they would share by chance."""
    _require_comparable(a, b)
    if "edges" in a.kinds:
        name_columns = EDGE_COLUMNS
        union = _union(a.table, b.table, name_columns)
        # The edges into one target are a pool, so the target stands in for a unit's kind.
        pools = union.assign(kind=union["target"], layer=0, position=0)
        pool_sizes = _edge_pool_sizes(a, b, model)
    else:
        name_columns = [*UNIT_COLUMNS, "site"] if "latents" in a.kinds + b.kinds else UNIT_COLUMNS
        union = _union(_comparable_units(a, b, name_columns), _comparable_units(b, a, name_columns), name_columns)
        pools = union
        pool_sizes = _unit_pool_sizes(a, b, model, union)

    def rows_on(side: str) -> pd.DataFrame:
        """Return the units that are in both circuits or in only one, with the circuits' origin if it is the same."""
        rows = union.loc[union["side"] == side, [*name_columns, "effect_a", "effect_b"]].reset_index(drop=True)
        return with_origin(rows, a.origin) if a.origin == b.origin else rows

    shared = rows_on(_IN_BOTH)
    probabilities = _overlap_distribution(pools, pool_sizes)
    expected = float(probabilities @ np.arange(len(probabilities)))
    p_value = math.nan if math.isnan(expected) else float(probabilities[len(shared) :].sum().clip(max=1))
    return Comparison(shared, rows_on(_ONLY_IN_A), rows_on(_ONLY_IN_B), len(shared) / len(union), expected, p_value)


def _require_comparable(a: CircuitDefinition, b: CircuitDefinition) -> None:
    """Refuse to compare circuits whose layers differ in size, or of different SAEs, or of which only one has edges."""
    counts_a = a.provenance.counts
    counts_b = b.provenance.counts
    if any(counts_a[key] != counts_b[key] for key in counts_a.keys() & counts_b.keys()):
        raise CentroidError(
            f"These circuits are of {a.provenance.model} and {b.provenance.model}, whose units don't correspond."
        )
    if ("edges" in a.kinds) != ("edges" in b.kinds):
        raise CentroidError("One of these is a circuit of edges, and the other isn't. Compare two of one kind.")
    if _have_different_saes(a, b):
        raise CentroidError("These circuits are of different SAEs, whose latents don't correspond.")


def _have_different_saes(a: CircuitDefinition, b: CircuitDefinition) -> bool:
    """Return whether two circuits have different SAEs at one site, so that a latent's index means two things."""
    keys_a = a.provenance.counts.keys()
    keys_b = b.provenance.counts.keys()
    if keys_a and keys_b:
        sites_b = {without_mark(key) for key in keys_b}
        at_shared_sites = [key for key in keys_a if without_mark(key) in sites_b]
        return any(matching_key(key, keys_b) is None for key in at_shared_sites)
    # A circuit made by hand knows its SAEs, but not which is where.
    share_a_site = bool(_sites_of_latents(a.table) & _sites_of_latents(b.table))
    return share_a_site and not are_nested(a.provenance.sae_marks, b.provenance.sae_marks)


def _sites_of_latents(table: pd.DataFrame) -> set[tuple[int, str]]:
    """Return the layer and site ("" if unnamed) of a circuit's latents, to tell if two circuits' SAEs share a site."""
    table = table.reindex(columns=["kind", "layer", "site"])
    latents = table[table["kind"] == "latents"]
    return set(zip(latents["layer"], latents["site"].astype(object).fillna(""), strict=True))


def _comparable_units(circuit: CircuitDefinition, other: CircuitDefinition, name_columns: list[str]) -> pd.DataFrame:
    """Return a circuit's units and effects, with positions that mean the same as those of the other circuit.

    If only one circuit is by position, a unit's effects are summed over its positions. If only the other circuit's
    prompts had a BOS token, this one's positions move up by one.
    """
    table = circuit.table.reindex(columns=[*name_columns, "effect"])
    if "site" in name_columns:  # A column of only NaN is of floats, which can't be merged with one of texts.
        table = table.astype({"site": object})
    if circuit.by_position != other.by_position:
        without_position = [column for column in name_columns if column != "position"]
        by_unit = table.groupby(without_position, as_index=False, sort=False, dropna=False)
        table = by_unit["effect"].sum(min_count=1).assign(position=pd.NA)
    elif circuit.by_position and circuit.provenance.had_bos is False and other.provenance.had_bos:
        table["position"] += 1
    return table.astype({"position": "Int64"})


def _union(table_a: pd.DataFrame, table_b: pd.DataFrame, name_columns: list[str]) -> pd.DataFrame:
    """Match up two circuits' tables: a row for each unit of either, with both effects and the `side` that has it."""
    columns = [*name_columns, "effect"]
    return pd.merge(
        table_a[columns], table_b[columns], how="outer", on=name_columns, suffixes=("_a", "_b"), indicator="side"
    )


def _unit_pool_sizes(
    a: CircuitDefinition, b: CircuitDefinition, model: nn.Module | None, union: pd.DataFrame
) -> dict[str, int]:
    """Return how many units each kind and layer has, by keys such as "heads.3", for the overlap expected by chance.

    The numbers are those that the circuits recorded, and the model's if it is given. A layer may be in neither.
    """
    sizes = {**a.provenance.counts, **b.provenance.counts}
    if model is not None:
        anatomy = anatomy_of(model)
        for kind, layer in union[["kind", "layer"]].drop_duplicates().itertuples(index=False):
            find_units = KINDS[kind].find
            if find_units is not None and layer < anatomy.n_layers:
                sizes |= {group.key: group.count for group in find_units(anatomy, [layer])}
    pool_sizes: Counter[str] = Counter()
    for key, count in counts_without_marks(sizes).items():
        kind, layer, *_ = key.split(".")  # A layer's second group of a kind has a third part to its key.
        pool_sizes[key if kind in SAE_KINDS else f"{kind}.{layer}"] += count
    return dict(pool_sizes)


def _edge_pool_sizes(a: CircuitDefinition, b: CircuitDefinition, model: nn.Module | None) -> dict[str, int]:
    """Return how many edges enter each target, for the overlap expected by chance. Empty if no graph is known.

    The keys are "TARGET.0", since `_overlap_distribution` takes a target for a kind of unit in layer 0.
    """
    graph = a.provenance.graph or b.provenance.graph
    if graph is None and model is not None:
        graph = EdgeTable(anatomy_of(model), by_position=False).graph
    if graph is None:
        return {}
    return {f"{target}.0": count for target, count in zip(graph.targets, np.diff(graph.first_edge_ids), strict=True)}


def _overlap_distribution(union: pd.DataFrame, pool_sizes: Mapping[str, int]) -> Float[np.ndarray, " n_shared"]:
    """Return the probability that two circuits share 0, 1, 2 or more units by chance, for `compare`'s p-value.

    Each draws as many units as it really has from each pool, which is all units of one kind, layer and position. The
    result is NaN if `pool_sizes` lacks a pool that both draw from.
    """
    probabilities = np.ones(1)
    pools = union.assign(site=union.get("site")).groupby(["kind", "layer", "position", "site"], dropna=False)
    for (kind, layer, _, site), rows in pools:
        n_in_a = int((rows["side"] != _ONLY_IN_B).sum())
        n_in_b = int((rows["side"] != _ONLY_IN_A).sum())
        if n_in_a == 0 or n_in_b == 0:
            continue
        key = f"{kind}.{layer}.{site}" if isinstance(site, str) else f"{kind}.{layer}"
        possible_overlaps = np.arange(min(n_in_a, n_in_b) + 1)
        in_pool = stats.hypergeom.pmf(possible_overlaps, pool_sizes.get(key, math.nan), n_in_a, n_in_b)
        probabilities = np.convolve(probabilities, in_pool)
    return probabilities
