"""Where in each example a circuit's nodes matter: their effects token by token, and where its heads attend.

A *node* is one of the circuit's units. In a circuit of edges it is the input, a head or an MLP that the edges join, and
its effect is the sum over the circuit's edges that leave it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import torch
from einops import einsum, reduce
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.circuits.measuring.integrated_gradients import DEFAULT_STEPS, integrate_batch
from lch_lens.engine.attention import Pattern
from lch_lens.engine.flow.model_heads import ends_of
from lch_lens.engine.forward import run
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.sparse_masks import SparseMask
from lch_lens.patching.units.unit_set import UnitTable
from lch_lens.tasks.displayed_example import display_example
from lch_lens.tasks.pair_batch import PairBatch
from lch_lens.tasks.pairs import Pair


class HeadAttention(NamedTuple):
    """Where a head attends in one example."""

    query: int
    """The position at which the head's effect is largest."""
    weights: list[float]
    """The head's attention from that position to each token."""


@dataclass(frozen=True)
class ExampleEffects:
    """One example's effects at each of its positions, by integrated gradients."""

    index: int
    """The example's number in the task."""
    tokens: list[str]
    """The prompt's tokens, and then "…" for each token of an answer that is run after the prompt."""
    n_prompt_tokens: int
    node_effects: Float[Tensor, "node position"]
    """The effect of each of the circuit's nodes."""
    group_effects: Float[Tensor, "group position"]
    """The summed effect of all units, in the circuit or not, of each kind and layer."""
    attention: dict[int, HeadAttention]
    """By row of the table of nodes, for each head whose attention pattern can be read."""


def example_effects(
    experiment: Experiment, pairs: Sequence[Pair], table: pd.DataFrame, nodes: pd.DataFrame
) -> list[ExampleEffects]:
    """Return each pair's effects by token, which `explain` builds its tables from, in the order of the examples.

    Args:
        table: The circuit's units or edges.
        nodes: The units to report on: `table` again or, for edges, the input, heads and MLPs that they join.
    """
    local_examples = []
    for of_batch in experiment.map(lambda patcher: _examples_of_batch(experiment, patcher, table, nodes), pairs):
        local_examples += of_batch
    examples = [example for share in experiment.processes.gather(local_examples) for example in share]
    return sorted(examples, key=lambda example: example.index)


def _examples_of_batch(
    experiment: Experiment, patcher: PairPatcher, table: pd.DataFrame, nodes: pd.DataFrame
) -> list[ExampleEffects]:
    """Run one batch, and cut its effects and attention patterns into one record for each pair, without padding."""
    batch = patcher.batch
    node_effects, group_effects = _effects_by_position(experiment, patcher, table, nodes)
    queries = node_effects.abs().argmax(dim=-1)
    attention_weights = _attention_weights(experiment, patcher.batch, nodes, queries)

    examples = []
    for number, pair in enumerate(batch.pairs):
        prompt_tokens = display_example(experiment.data, pair).tokens
        n_answer_tokens = max(len(tail) for tail in pair.tails)
        tokens = prompt_tokens + ["…"] * n_answer_tokens
        # The copies let the batch's tensors be freed, and keep them out of what is sent to other processes.
        pair_node_effects = node_effects[number, :, : len(tokens)].clone()
        pair_group_effects = group_effects[number, :, : len(tokens)].clone()
        attention = {
            node: HeadAttention(int(queries[number, node]), weights[number, : len(tokens)].tolist())
            for node, weights in attention_weights.items()
        }
        examples.append(
            ExampleEffects(
                pair.case.index, tokens, len(prompt_tokens), pair_node_effects, pair_group_effects, attention
            )
        )
    return examples


def heads_with_patterns(groups: Sequence[Units], nodes: pd.DataFrame) -> dict[Units, pd.DataFrame]:
    """Return the nodes that are heads with an attention pattern, by group, each with its `index` within that group."""
    heads = {}
    for group in groups:
        if group.kind == "heads" and group.has_pattern:
            in_layer = nodes[(nodes["kind"] == "heads") & (nodes["layer"] == group.layer)]
            rows = in_layer[in_layer["index"].isin(group.indices)]
            if len(rows):
                heads[group] = rows.assign(index=rows["index"] - group.first)
    return heads


def _attention_weights(
    experiment: Experiment, batch: PairBatch, nodes: pd.DataFrame, queries: Int[Tensor, "pair node"]
) -> dict[int, Float[Tensor, "pair key"]]:
    """Return where each head among the nodes attends from its query in each pair, if its pattern can be read."""
    anatomy = experiment.units.anatomy
    n_pairs = len(batch.pairs)
    heads_by_group = heads_with_patterns(experiment.units.groups, nodes)
    reads = {}
    for group, heads in heads_by_group.items():
        rows = (heads["index"].tolist() * n_pairs, queries[:, heads.index.tolist()].flatten().tolist())
        reads[group] = Pattern(ends_of(anatomy, group), rows)
    patterns = run(anatomy, batch.whole_prompts, reads) if reads else {}

    weights: dict[int, Tensor] = {}
    for group, heads in heads_by_group.items():
        if patterns[group] is not None:
            # Each pair was read at the queries of all pairs, of which only its own are wanted.
            at_all_queries = patterns[group][:: batch.rows_per_example].cpu().unflatten(1, (n_pairs, -1))
            weights |= zip(heads.index, einsum(at_all_queries, "pair pair node key -> node pair key"), strict=True)
    return weights


def _effects_by_position(
    experiment: Experiment, patcher: PairPatcher, table: pd.DataFrame, nodes: pd.DataFrame
) -> tuple[Float[Tensor, "pair node position"], Float[Tensor, "pair group position"]]:
    """Return a batch's integrated gradients by position: for each circuit node, and summed for each kind and layer.

    A node is one of the circuit's units or, in a circuit of edges, the sum of its edges that leave one source.
    """
    units = experiment.units
    n_positions = experiment.n_positions(patcher.batch)
    effects = integrate_batch(patcher, n_positions, DEFAULT_STEPS)  # By position, even where the circuit isn't.
    if isinstance(units, EdgeTable):
        all_nodes = units.sources
        is_in_circuit = units.dense(SparseMask.keeping(units.ids(table)))
        circuit_effects = units.by_source(effects * is_in_circuit)
        effects = units.by_source(effects)
    else:
        assert isinstance(units, UnitTable)
        all_nodes = units
        circuit_effects = effects

    node_ids = all_nodes.ids(nodes)
    node_columns = (node_ids % all_nodes.count).to(effects.device)
    node_effects = circuit_effects[..., node_columns].mT.cpu()
    if units.by_position:
        node_positions = node_ids // units.count
        node_effects = node_effects * (torch.arange(n_positions, device="cpu") == node_positions[:, None])
    group_sums = [reduce(group, "pair pos unit -> pair pos", "sum") for group in all_nodes.split(effects)]
    return node_effects, torch.stack(group_sums, dim=1).cpu()
