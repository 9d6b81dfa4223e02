"""A graph's tables of nodes and edges: as gradients predict them, or as removals and swaps measure them.

A measured graph has the units that `measured_units` chooses, and tokens that are swapped (`removals.token_swaps`).
An image's units are pooled, and its token nodes are its `regions`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.circuits.tracing.images.image_regions import Region, region_node
from lch_lens.circuits.tracing.measured_units import ChosenUnits, choose_units
from lch_lens.circuits.tracing.node_edges import direct_edges, renumbered, without_dead_ends
from lch_lens.circuits.tracing.node_gradients import Node, PromptEffects
from lch_lens.circuits.tracing.node_selection import select_nodes
from lch_lens.circuits.tracing.removals.token_swaps import (
    TokenSwaps,
    draw_swaps,
    measure_region_swaps,
    measure_swaps,
    swappable,
)
from lch_lens.circuits.tracing.removals.variants import VariantRunner
from lch_lens.circuits.tracing.shortlist import shortlist_tokens
from lch_lens.models.pretrained.tokens import vocabulary_texts
from lch_lens.patching.baselines import Baseline
from lch_lens.patching.units.unit_set import UnitTable
from lch_lens.tasks.pair_batch import PairBatch

_AGREES_WITHIN = 1 / 3
"""A predicted and a measured effect agree if they differ by no more than this share of the larger."""
_SWAP_COLUMNS = ["node", "token", "token_id", "measured"]


class GraphTables(NamedTuple):
    """What `Graph` has under these names, and the vectors behind its nodes."""

    metric: float
    nodes: pd.DataFrame
    edges: pd.DataFrame
    swaps: pd.DataFrame
    node_vectors: list[Node]
    """One for each row of `nodes`."""


def predicted_graph(
    units: UnitTable,
    baseline: Baseline,
    batch: PairBatch,
    token_positions: Sequence[int],
    regions: Sequence[Region],
    size: int,
) -> GraphTables:
    """Choose up to `size` units and as many tokens by their predicted effects, and compute the edges among them."""
    effects = PromptEffects(units, baseline, batch)
    metric = effects.metric
    ids = select_nodes(units, effects.effects_by_group(), effects.is_readout, token_positions, size)
    table, nodes = _predicted_nodes(units, effects, ids, regions)
    del effects  # It holds several tensors for every unit, and the edges' pass needs the memory.
    edges = direct_edges(units, batch, nodes)
    connected = table.loc[without_dead_ends(edges)]
    return _sorted_by("effect", GraphTables(metric, connected, edges, pd.DataFrame(columns=_SWAP_COLUMNS), nodes))


def measured_graph(
    runner: VariantRunner, token_positions: Sequence[int], regions: Sequence[Region], size: int, seed: int
) -> GraphTables:
    """Choose up to `size` units by really removing them, and up to as many tokens, and measure what joins them."""
    units = runner.units
    effects = PromptEffects(units, runner.experiment.baseline, runner.metric_batch)
    runner.metric = effects.metric
    chosen = choose_units(runner, effects, size)
    swaps = draw_swaps(runner, shortlist_tokens(units, effects, swappable(runner.batch, token_positions), size), seed)
    token_ids = torch.tensor(list(swaps), dtype=torch.long, device="cpu") * units.count
    table, nodes = _predicted_nodes(units, effects, torch.cat([chosen.units.ids, token_ids]), regions)
    del effects  # It holds several tensors for every unit, and the later passes need the memory.

    unit_nodes = nodes[: len(chosen.units.ids)]
    token_swaps = list(measure_swaps(runner, swaps, unit_nodes).values())
    if regions:
        token_swaps += measure_region_swaps(runner, regions, seed, unit_nodes)
    swapped = dict(enumerate(token_swaps, start=len(unit_nodes)))
    reasons = ["path" if unit_id in chosen.source_ids else "effect" for unit_id in chosen.units.ids.tolist()]
    table = table.assign(
        measured=[*chosen.units.effects.tolist(), *(token.mean_fall for token in swapped.values())],
        stderr=pd.Series({row: token.stderr for row, token in swapped.items()}, dtype=float),
        chosen_for=reasons + ["effect"] * len(swapped),
    )
    larger = np.maximum(table["measured"].abs(), table["effect"].abs())
    table["disagrees"] = (table["effect"] - table["measured"]).abs() > _AGREES_WITHIN * larger
    edges = _with_measured_paths(direct_edges(units, runner.metric_batch, unit_nodes), chosen)
    edges = _with_token_edges(edges, swapped, unit_nodes, table["measured"])
    return _sorted_by("measured", GraphTables(runner.metric, table, edges, _swap_table(runner, swapped), nodes))


def _predicted_nodes(
    units: UnitTable, effects: PromptEffects, ids: Int[Tensor, " chosen"], regions: Sequence[Region]
) -> tuple[pd.DataFrame, list[Node]]:
    """Return the columns of `Graph.nodes` that follow from the gradient's pass, and the nodes. Regions come last."""
    with_regions = torch.cat([ids, ids.new_zeros(len(regions))])  # Pooled, the id 0 is the tokens at all positions.
    nodes = effects.nodes(with_regions)
    table = units.to_frame(with_regions)
    for index, region in enumerate(regions):
        row = len(ids) + index
        nodes[row] = region_node(nodes[row], region)
        table.loc[row, "index"] = index
    table = table.assign(
        activation=[_as_number(node.value) for node in nodes],
        baseline=[_as_number(node.baseline) for node in nodes],
        effect=[node.effect for node in nodes],
    )
    return table, nodes


def _as_number(values: Float[Tensor, "*position width"]) -> float:
    """Return a neuron's or a latent's value, or a wider unit's norm. For a pooled one, its mean over the positions."""
    return float((values if values.shape[-1] == 1 else values.norm(dim=-1)).mean())


def _with_measured_paths(edges: pd.DataFrame, chosen: ChosenUnits) -> pd.DataFrame:
    """Return the predicted edges with the `measured` effect and the `share` of those that heads were found to read."""
    row_by_id = {unit_id: row for row, unit_id in enumerate(chosen.units.ids.tolist())}
    rows = []
    for reading in chosen.readings:
        target = row_by_id[reading.head_id]
        rows.append((row_by_id[reading.source_id], target, reading.via, reading.measured, reading.share))
    paths = pd.DataFrame(rows, columns=["source", "target", "via", "measured", "share"])
    dtypes = {"source": int, "target": int, "via": object}
    merged = edges.astype(dtypes).merge(paths.astype({**dtypes, "measured": float, "share": float}), how="outer")
    return merged.fillna({"effect": 0.0})


def _with_token_edges(
    edges: pd.DataFrame, swapped: Mapping[int, TokenSwaps], unit_nodes: Sequence[Node], measured: pd.Series
) -> pd.DataFrame:
    """Add an edge from each token to each unit that its swaps move. Its effect is that share of the unit's own."""
    rows = edges.to_dict("records")
    for source, token in swapped.items():
        for node, share in token.moved_nodes().items():
            target = unit_nodes.index(node)
            rows.append({"source": source, "target": target, "effect": share * measured[target], "share": share})
    return pd.DataFrame(rows, columns=edges.columns)


def _swap_table(runner: VariantRunner, swapped: Mapping[int, TokenSwaps]) -> pd.DataFrame:
    """Return `Graph.swaps`, given each token node's swaps by its row."""
    tokenizer = runner.experiment.data.preprocessor.known_tokenizer
    rows = []
    for node, token in swapped.items():
        if runner.batch.prompts.is_text:
            texts = vocabulary_texts(tokenizer, token.tokens)
        else:
            texts = [runner.patch_swapper.name(number) for number in token.tokens]
        for text, token_id, outcome in zip(texts, token.tokens, token.outcomes, strict=True):
            rows.append((node, text, token_id, outcome.fall))
    return pd.DataFrame(rows, columns=_SWAP_COLUMNS)


def _sorted_by(column: str, tables: GraphTables) -> GraphTables:
    """Return the tables with the nodes sorted by the size of a column and numbered anew, and with their `rest`."""
    nodes = tables.nodes.sort_values(column, key=abs, ascending=False, kind="stable")
    new_rows = {old_row: new_row for new_row, old_row in enumerate(nodes.index)}
    edges = renumbered(tables.edges, new_rows)
    swaps = tables.swaps.assign(node=tables.swaps["node"].map(new_rows)).sort_values("node", kind="stable")
    node_vectors = [tables.node_vectors[row] for row in nodes.index]
    nodes = nodes.reset_index(drop=True)
    rest = nodes["effect"] - edges.groupby("source")["effect"].sum().reindex(nodes.index, fill_value=0)
    # A swapped token's edges are by any route, so they are no parts of its effect.
    nodes.insert(nodes.columns.get_loc("effect") + 1, "rest", rest.mask(nodes.index.isin(swaps["node"])))
    return GraphTables(tables.metric, nodes, edges, swaps.reset_index(drop=True), node_vectors)
