"""The direct effects among a circuit's units, by path patching.

An edge's effect is how far the metric falls when its target alone sees its source at the baseline. For each source, a
pass puts that unit at its baseline while every other unit of the circuit's kinds is held at its clean value, and
reads what each later unit would then have been. That change, times the metric's gradient at the later unit, estimates
the edge. For the largest edges, one more pass gives the target its changed value and lets the rest of the model run,
which is exact. For an edge into a head, three more estimates each hold two of its query, key and value, and so show the
third one's part.

Kinds and layers that the circuit leaves running run here too. So among neurons, an edge may pass through attention.

This module chooses the edges and builds their table. `path_patcher` runs the passes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.circuits.explaining.path_patcher import LOGITS, Edge, HeadInputs, PathPatcher, sites_to_hold
from lch_lens.circuits.measuring.exact_ablation import exact_effects, replace_estimates
from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.circuits.measuring.integrated_gradients import cheapest_estimates
from lch_lens.circuits.unit_tables import nodes_in
from lch_lens.engine.edges.projection_search import search_projections
from lch_lens.models.parts.stream import VIAS, has_keys
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.one_sequence import require_one_sequence
from lch_lens.patching.patcher import require_finite
from lch_lens.patching.precision import N_LARGEST, TrialResult
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.unit_set import UnitTable, labels
from lch_lens.tasks.pairs import Pair


def edge_effects(experiment: Experiment, table: pd.DataFrame, pairs: Sequence[Pair], n_exact: int) -> pd.DataFrame:
    """Return the table of `Circuit.edges` for the circuit in `table`, with the `n_exact` largest edges patched."""
    require_one_sequence(experiment.units.anatomy, "An edge")
    measure_edges = _edges_among_units if isinstance(experiment.units, UnitTable) else _edges_of_edge_circuit

    def precision_trial(trial_pairs: Sequence[Pair]) -> TrialResult:
        """Return the edges' effects on a few pairs, to be compared between half precision and float32."""
        trial_edges = measure_edges(experiment, table, trial_pairs, min(n_exact, N_LARGEST))
        return TrialResult.of_effects(trial_edges["effect"].to_numpy())

    experiment.choose_precision(precision_trial, pairs)
    edges = measure_edges(experiment, table, pairs, n_exact)
    if experiment.data.target is not None:
        edges.loc[edges["target"] == LOGITS, "target_name"] = experiment.data.target.name
    edges = edges.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)
    return edges.assign(computed_in=experiment.data.precision.computed_in)


def _edges_among_units(
    experiment: Experiment, table: pd.DataFrame, pairs: Sequence[Pair], n_exact: int
) -> pd.DataFrame:
    """Return the edges among a circuit's units and to the logits: all estimated, and the `n_exact` largest patched."""
    units = experiment.units
    assert isinstance(units, UnitTable)
    edges = _possible_edges(units, table)
    held_sites = sites_to_hold(units, experiment.data.left_out)
    head_inputs = _find_head_inputs(experiment, table, pairs)
    is_splittable_head = _are_attention_heads(units, table) & table["layer"].isin(list(head_inputs))
    splittable_heads = set(table.index[is_splittable_head])
    rows_into_heads = [row for row, edge in enumerate(edges) if edge.target in splittable_heads]
    into_heads = [edges[row] for row in rows_into_heads]
    vias = range(len(VIAS)) if into_heads else ()

    def estimate(patcher: PairPatcher) -> Float[Tensor, "pair edge"]:
        path_patcher = PathPatcher(experiment, patcher, table, held_sites, head_inputs)
        effects = [path_patcher.estimate_effects(edges, via=None)]
        effects += [path_patcher.estimate_effects(into_heads, via) for via in vias]
        return torch.cat(effects, dim=1)

    result = _table_of_estimates(edges, rows_into_heads, _totals_over_pairs(experiment, pairs, estimate), table)

    largest_rows = result["effect"][~result["exact"]].abs().nlargest(n_exact).index
    if len(largest_rows) == 0:
        return result
    exact_rows = largest_rows.sort_values()  # Edges of one source are then adjacent, and share that source's pass.

    def patch(patcher: PairPatcher) -> Float[Tensor, "pair edge"]:
        path_patcher = PathPatcher(experiment, patcher, table, held_sites, head_inputs={})
        return path_patcher.exact_effects([edges[row] for row in exact_rows])

    replace_estimates(result, exact_rows, _totals_over_pairs(experiment, pairs, patch))
    return result


def _possible_edges(units: UnitTable, table: pd.DataFrame) -> list[Edge]:
    """Return every edge by which a unit of the table can directly affect another or the logits, sorted by source."""
    anatomy = units.anatomy
    groups = units.group_of(units.ids(table))  # Groups are numbered in the order in which the model computes them.
    positions = table["position"].fillna(0).tolist()
    layers = table["layer"].tolist()
    kinds = table["kind"].tolist()
    layers_with_held_heads = set(units.layers or range(anatomy.n_layers)) if "heads" in units.kinds else set()

    def reaches(source: int, target: int) -> bool:
        """Return whether the target comes after the source, and can see the source's position."""
        if groups[source] >= groups[target]:
            return False
        if positions[source] == positions[target]:
            return True
        if anatomy.is_causal and positions[source] > positions[target]:
            return False
        # Only attention moves a change to another position: the target's own, or a layer's that isn't held.
        layers_on_the_way = set(range(layers[source] + 1, layers[target] + 1))
        return KINDS[kinds[target]].mixes_positions or not layers_on_the_way <= layers_with_held_heads

    edges = []
    for source in table.index:
        edges += [Edge(source, target) for target in table.index if reaches(source, target)]
        edges.append(Edge(source, LOGITS))
    return edges


def _are_attention_heads(units: UnitTable, table: pd.DataFrame) -> pd.Series:
    """Return whether each row is a head of its layer's own attention. Other mixers have no query, key and value."""
    groups = [units.groups[number] for number in units.group_of(units.ids(table))]
    return pd.Series([group.kind == "heads" and not group.mixer for group in groups], index=table.index)


def _find_head_inputs(experiment: Experiment, table: pd.DataFrame, pairs: Sequence[Pair]) -> HeadInputs:
    """Locate queries, keys and values in the circuit's layers of heads, so that an edge can be split among the three.

    A layer where they can't all be found is left out.
    """
    assert isinstance(experiment.units, UnitTable)
    head_layers = set(table.loc[_are_attention_heads(experiment.units, table), "layer"])
    if not head_layers:
        return {}
    search, results = search_projections(
        experiment.units.anatomy, head_layers, experiment.data.batch(pairs[:1]).prompts
    )
    return {
        layer: projections for layer, projections in search.projections_in(results).items() if has_keys(projections)
    }


def _table_of_estimates(
    edges: Sequence[Edge], rows_into_heads: Sequence[int], estimates: EffectTotals, nodes: pd.DataFrame
) -> pd.DataFrame:
    """Return a row for each edge with its estimated effect, and its parts through a head's query, key and value.

    Args:
        rows_into_heads: The indices of the edges whose parts were estimated.
        estimates: An effect for every edge, and then for each of `rows_into_heads` by query, by key and by value.
        nodes: The circuit's units, which name the edges' ends.
    """
    n_edges = len(edges)
    table = _with_names(pd.DataFrame(edges, columns=["source", "target"]), nodes)
    table = table.assign(
        effect=estimates.mean[:n_edges], stderr=estimates.stderr[:n_edges], exact=table["target"] == LOGITS
    )
    effects_by_via = estimates.mean[n_edges:].reshape(len(VIAS), -1)
    parts = pd.DataFrame(effects_by_via.T, index=rows_into_heads, columns=list(VIAS))
    largest_part = parts.abs().idxmax(axis=1).astype(object)
    return table.assign(via=largest_part).join(parts)


def _totals_over_pairs(
    experiment: Experiment, pairs: Sequence[Pair], effects_of: Callable[[PairPatcher], Float[Tensor, "pair edge"]]
) -> EffectTotals:
    """Return the totals of some edges' effects over all the pairs, given a function that measures one batch."""
    totals = EffectTotals()
    for effects in experiment.map(effects_of, pairs):
        totals.add(require_finite(effects))
    return totals.gather(experiment.processes)


def _edges_of_edge_circuit(
    experiment: Experiment, table: pd.DataFrame, pairs: Sequence[Pair], n_exact: int
) -> pd.DataFrame:
    """Return the table of `Circuit.edges` for a circuit whose units are edges, and so need no path patching."""
    nodes = nodes_in(table)
    ids = experiment.units.ids(table)
    # A target such as "a3.h2<k>" is a node and one of its inputs. The logits are no node, and get the index -1.
    target_parts = table["target"].str.partition("<")
    target_nodes = target_parts[0]
    target_inputs = target_parts[2].to_numpy()
    ends = {"source": nodes.index.get_indexer(table["source"]), "target": nodes.index.get_indexer(target_nodes)}
    estimates = cheapest_estimates(experiment, pairs).totals
    result = _with_names(pd.DataFrame(ends), nodes)
    result = result.assign(effect=estimates.mean[ids.numpy()], stderr=estimates.stderr[ids.numpy()], exact=False)

    largest_rows = result["effect"].abs().nlargest(n_exact).index
    if len(largest_rows):
        replace_estimates(result, largest_rows, exact_effects(experiment, pairs, ids[largest_rows.tolist()]))
    via_by_suffix = {f"{via[0]}>": via for via in VIAS}
    result["via"] = pd.Series(target_inputs).map(via_by_suffix)
    for via in VIAS:
        result[via] = result["effect"].where(result["via"] == via)
    return result


def _with_names(edges: pd.DataFrame, nodes: pd.DataFrame) -> pd.DataFrame:
    """Add `source_name` and `target_name`, such as "head 9.6", to edges whose ends are numbers of rows of `nodes`."""
    names = pd.Series([*labels(nodes), "logits"], index=[*range(len(nodes)), LOGITS])
    return edges.assign(source_name=edges["source"].map(names), target_name=edges["target"].map(names))
