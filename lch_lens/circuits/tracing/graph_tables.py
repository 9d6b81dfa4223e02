"""A graph's tables of nodes and edges: as gradients predict them, or as removals and swaps measure them.

For a measured graph, the gradient only proposes. The steps are: list promising units (`shortlist`), remove each
(`removals.variants`), choose the strongest (`node_selection`), add what their heads read (`upstream`), and swap the
tokens (`removals.token_swaps`). An image's units are pooled, and its token nodes are its `regions`.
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
from lch_lens.circuits.tracing.node_edges import direct_edges, renumbered, without_dead_ends
from lch_lens.circuits.tracing.node_gradients import Node, PromptEffects
from lch_lens.circuits.tracing.node_selection import UnitEffects, choose_measured, select_nodes
from lch_lens.circuits.tracing.removals.token_swaps import (
    TokenSwaps,
    draw_swaps,
    measure_region_swaps,
    measure_swaps,
    swappable,
)
from lch_lens.circuits.tracing.removals.variants import Variant, VariantRunner
from lch_lens.circuits.tracing.shortlist import shortlist_tokens, shortlist_units
from lch_lens.circuits.tracing.upstream import Reading, find_readings
from lch_lens.models.pretrained.tokens import vocabulary_texts
from lch_lens.patching.baselines import Baseline
from lch_lens.patching.units.unit_set import UnitTable
from lch_lens.tasks.pair_batch import PairBatch

_AGREES_WITHIN = 1 / 3
"""A predicted and a measured effect agree if they differ by no more than this share of the larger."""
_PLACES_PER_SOURCE = 5
"""One of this many places in a graph is open to a unit that a head reads."""
_PLACES_PER_FOLLOWED_HEAD = 4
"""For so many places in a graph, one of its heads is followed upstream."""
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
    effects = PromptEffects(units, runner.experiment.baseline, runner.batch)
    chosen = _choose_units(runner, effects, size)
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
    edges = _with_measured_paths(direct_edges(units, runner.batch, unit_nodes), chosen)
    edges = _with_token_edges(edges, swapped, unit_nodes, table["measured"])
    return _sorted_by("measured", GraphTables(runner.metric, table, edges, _swap_table(runner, swapped), nodes))


class _ChosenUnits(NamedTuple):
    """The units of a measured graph."""

    units: UnitEffects
    """With their measured effects."""
    source_ids: set[int]
    """Those that are there only because a head reads them."""
    readings: list[Reading]
    """The measured paths among them."""
    head_ids: Mapping[Node, int]
    """The id of each head that was followed upstream."""


def _choose_units(runner: VariantRunner, effects: PromptEffects, size: int) -> _ChosenUnits:
    """Remove each shortlisted unit, take the strongest, and give some places to what the heads among them read."""
    units = runner.units
    measured = _removed_alone(runner, shortlist_units(units, effects, size))
    n_sources = size // _PLACES_PER_SOURCE
    core = choose_measured(units, measured, effects.is_readout, size, room=size - n_sources)

    is_head = torch.tensor([units.groups[number].kind == "heads" for number in units.group_of(core.ids)], device="cpu")
    heads = core.select(is_head & (core.effects > 0))
    heads = heads.select(heads.effects.argsort(descending=True)[: size // _PLACES_PER_FOLLOWED_HEAD])
    head_nodes = effects.nodes(heads.ids)
    readings = find_readings(runner, effects, dict(zip(head_nodes, heads.effects.tolist(), strict=True)), size)

    by_effect = set(choose_measured(units, measured, effects.is_readout, size, room=size).ids.tolist())
    source_ids = list(dict.fromkeys(reading.source_id for reading in readings))
    source_ids = [unit_id for unit_id in source_ids if unit_id not in core.ids][:n_sources]
    unmeasured = torch.tensor(
        [unit_id for unit_id in source_ids if unit_id not in measured.ids], dtype=torch.long, device="cpu"
    )
    measured = UnitEffects.joined([measured, _removed_alone(runner, unmeasured)])
    chosen = choose_measured(
        units, measured, effects.is_readout, size, room=size, first=[*core.ids.tolist(), *source_ids]
    )
    readings = [reading for reading in readings if reading.source_id in chosen.ids]
    head_ids = dict(zip(head_nodes, heads.ids.tolist(), strict=True))
    return _ChosenUnits(chosen, set(source_ids) - by_effect, readings, head_ids)


def _removed_alone(runner: VariantRunner, ids: Int[Tensor, " chosen"]) -> UnitEffects:
    """Return some units with how far the metric falls when each is removed alone."""
    return UnitEffects(ids, runner.falls([Variant(unit_id[None]) for unit_id in ids]))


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


def _with_measured_paths(edges: pd.DataFrame, chosen: _ChosenUnits) -> pd.DataFrame:
    """Return the predicted edges with the `measured` effect and the `share` of those that heads were found to read."""
    row_by_id = {unit_id: row for row, unit_id in enumerate(chosen.units.ids.tolist())}
    rows = []
    for reading in chosen.readings:
        target = row_by_id[chosen.head_ids[reading.head]]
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
