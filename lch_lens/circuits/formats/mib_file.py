"""The JSON file of Mueller et al., *MIB: A Mechanistic Interpretability Benchmark*.

It has the model's sizes as `cfg`, and lists all of its `nodes` and `edges`. Each may have a `score`, and says
whether it is `in_graph`, which means in the circuit; or it is only that boolean. A method that chooses nodes scores
only those, and leaves every edge at 0.

MIB itself ignores `in_graph`. It takes the edges with the highest signed scores, and prunes those that dangle: those on
no path from the input to the logits.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

from lch_lens.calls import warn
from lch_lens.circuits.circuit_definition import CircuitDefinition
from lch_lens.circuits.measuring.effect_table import EffectTable
from lch_lens.circuits.provenance import Provenance
from lch_lens.circuits.unit_tables import nodes_in
from lch_lens.data.readers.text_files import TextFile
from lch_lens.errors import CentroidError, DataError
from lch_lens.files import write_atomically
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.edge_graph import EdgeGraph, best_edges_on_paths
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.unit_names import EdgeNames, LayerUnitNames
from lch_lens.patching.units.unit_set import labels

_MOST_LAYERS_OR_HEADS = 10**4
"""A file's sizes are cut to this, so that an absurd one is refused for its many edges before it fills the memory."""
_NODE_KINDS = ["heads", "mlps"]


def write_mib(path: str | os.PathLike[str], graph: EdgeGraph, table: pd.DataFrame, *, in_graph: bool) -> None:
    """Write MIB's JSON file of all a model's edges. Those in `table` have their `score`, and others have 0.

    Args:
        table: Edges with their `source`, `target` and `score`.
        in_graph: Whether the table is a circuit, so that its edges and their nodes are marked as `in_graph`. Its edges
            then also keep their `effect`, under a key that MIB ignores.
    """
    if len(set(graph.heads)) > 1 or not all(graph.has_mlp):
        raise CentroidError("MIB's file is for models whose layers are all alike. Use save, or to_frame.")
    graph.require_known_to_mib("Use save, or to_frame")
    ids = graph.ids(table)
    scores = np.zeros(graph.count)
    scores[ids] = table["score"]
    is_in_circuit = np.zeros(graph.count, dtype=bool)
    is_in_circuit[ids] = in_graph
    circuit_nodes = {*nodes_in(table).index, "logits"} if in_graph else set()
    edge_names = labels(graph.to_frame(np.arange(graph.count)))
    edges = zip(edge_names, scores.tolist(), is_in_circuit.tolist(), strict=True)
    content: dict[str, Any] = {
        "cfg": {
            "n_layers": len(graph.heads),
            "n_heads": graph.heads[0],
            "parallel_attn_mlp": graph.is_parallel,
            "d_model": graph.d_model,
        },
        "nodes": {name: {"in_graph": name in circuit_nodes} for name in (*graph.sources, "logits")},
        "edges": {name: {"score": score, "in_graph": is_in} for name, score, is_in in edges},
    }
    if in_graph:
        for edge_id, effect in zip(ids, table["effect"], strict=True):
            content["edges"][edge_names[edge_id]]["effect"] = None if pd.isna(effect) else effect
    write_atomically(path, json.dumps(content, allow_nan=False).encode())


def write_mib_circuit(
    path: str | os.PathLike[str], circuit: CircuitDefinition, model: nn.Module | None, by_rank: bool
) -> None:
    """Write a circuit of edges, for `Circuit.to_mib`. The other edges are `model`'s, or else those on record."""
    if "edges" not in circuit.kinds:
        raise CentroidError('MIB\'s file is of edges. Find a circuit with units="edges".')
    units = None if model is None else circuit.units_in(model)
    graph = units.graph if isinstance(units, EdgeTable) else circuit.provenance.graph
    if graph is None:
        raise CentroidError("MIB's file lists all of a model's edges, so a circuit made by hand needs model=.")
    table = circuit.table
    # An edge that was listed by hand has no effect, and gets the score 1 so that it ranks above the edges outside.
    scores = range(len(table), 0, -1) if by_rank else table["effect"].fillna(1)
    write_mib(path, graph, table.assign(score=scores), in_graph=True)
    dangling = table.drop(index=table.index[best_edges_on_paths(table, len(table))])
    if len(dangling):
        warn(
            f"MIB will prune {len(dangling)} of this circuit's {len(table)} edges, such as {labels(dangling)[0]}. "
            "They lie on no path from the input to the logits. Add the edges that join them to both, or drop them."
        )


# ---- Reading


@dataclass(frozen=True)
class _MibFile:
    """What a file says. Both tables are in the model's order, and have a `score`, an `effect` and `in_graph`.

    A score is NaN where the file has none. The effect is the score, unless the file is a circuit of ours.
    """

    graph: EdgeGraph
    edges: pd.DataFrame
    """With each one's `source` and `target`."""
    nodes: pd.DataFrame
    """The heads and MLPs, as a table of units that is indexed by their names."""

    @property
    def is_of_nodes(self) -> bool:
        """Whether the file chooses nodes: no edge has a score, and the edges `in_graph` follow from the nodes."""
        if _has_scores(self.edges):
            return False
        if not self.edges["in_graph"].any():
            return True
        kept_nodes = ["input", *self.nodes.index[self.nodes["in_graph"]], "logits"]
        target_nodes = self.edges["target"].str.partition("<")[0]
        joins_kept_nodes = self.edges["source"].isin(kept_nodes) & target_nodes.isin(kept_nodes)
        return _has_scores(self.nodes) and bool(self.edges["in_graph"][joins_kept_nodes].all())


class MibScores(NamedTuple):
    """The scores in a file, for `Effects.from_mib`."""

    table: EffectTable
    """A row for each scored edge or node, with the score as its `effect`."""
    graph: EdgeGraph | None
    """All the model's edges, or None if the scores are of nodes."""


def read_mib_scores(path: str | os.PathLike[str]) -> MibScores:
    """Return the scores of a file's edges, or else those of its nodes. Refuse a file that has neither."""
    file = _read_file(path)
    are_of_edges = _has_scores(file.edges)
    table = file.edges if are_of_edges else file.nodes.dropna(subset="score")
    if not _has_scores(table):
        raise DataError(f"{path} has no scores. Read the circuit that it marks with Circuit.from_mib.")
    scores = EffectTotals(count=1, means=torch.tensor(table["score"].to_numpy(), device="cpu"))
    if are_of_edges:
        ids = torch.from_numpy(file.graph.ids(table))
        return MibScores(EffectTable(EdgeNames(file.graph, by_position=False), scores, listed_ids=ids), file.graph)
    groups_of_one = table[["kind", "layer", "index"]].reset_index(drop=True)
    names = LayerUnitNames(groups_of_one, starts=np.arange(len(table) + 1), by_position=False)
    return MibScores(EffectTable(names, scores), graph=None)


def read_mib_circuit(path: str | os.PathLike[str], size: int | None) -> CircuitDefinition:
    """Return the circuit in a file, for `Circuit.from_mib`: its best `size` edges or nodes, or those `in_graph`."""
    file = _read_file(path)
    is_of_nodes = file.is_of_nodes
    table = file.nodes if is_of_nodes else file.edges
    if not _has_scores(table):
        if size is not None:
            raise DataError(f"{path} has no scores to choose the best by. Leave out size=.")
        if not table["in_graph"].any():
            raise DataError(f"{path} has no scores, and nothing in it is in_graph. Check how it was saved.")
        table = table.assign(effect=table["effect"].where(table["effect"] != 0))  # Zeros stand for no score.
    ranked = table.sort_values("score", key=abs, ascending=False, kind="stable")
    if size is None:
        chosen = ranked[ranked["in_graph"]]
    elif is_of_nodes:
        chosen = ranked.dropna(subset="score")[:size]
    else:
        chosen = ranked.iloc[best_edges_on_paths(ranked, size)]
    if chosen.empty:
        raise CentroidError(f"{path} has scores, but nothing is in_graph. Pass size=, or use Effects.from_mib.")
    if is_of_nodes:
        return CircuitDefinition.checked(chosen, _NODE_KINDS, None, None, Provenance(counts=_unit_counts(file.graph)))
    return CircuitDefinition.checked(chosen, "edges", None, None, Provenance(graph=file.graph))


def _unit_counts(graph: EdgeGraph) -> dict[str, int]:
    """Return how many heads and MLPs each layer has, by which a circuit of nodes refuses a model of other sizes."""
    heads = {f"heads.{layer}": n_heads for layer, n_heads in enumerate(graph.heads)}
    return heads | {f"mlps.{layer}": 1 for layer in range(len(graph.heads))}


def _has_scores(table: pd.DataFrame) -> bool:
    """Return whether any of a file's edges, or of its nodes, has a score other than 0."""
    return bool((table["score"].abs() > 0).any())


def _read_file(path: str | os.PathLike[str]) -> _MibFile:
    """Read MIB's JSON file, and refuse one that is malformed, or that keeps only a part of some node."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise DataError(f"There is no file {str(path)!r}. Check the path.")
    content = TextFile(file, file.name).json()
    try:
        graph = _parse_graph(content["cfg"])
        edges = _parse_edges(content.get("edges", {}))
        nodes = _parse_entries(content.get("nodes", {}))
        has_partial_node = not all(all(neurons or ()) for neurons in _neuron_masks(content))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DataError(
            f"{file.name} isn't MIB's file ({error!r:.200}). That has a cfg, and nodes and edges by their names, each "
            "with its in_graph and any score."
        ) from error
    if has_partial_node:
        raise DataError(f"{file.name} keeps only some neurons of its nodes. Save it with whole nodes.")
    graph = graph.within_size_limit()
    unknown_nodes = nodes.index.difference([*graph.sources, "logits"])
    if len(unknown_nodes):
        raise DataError(f"{file.name} has a node {unknown_nodes[0]!r:.80}, which its cfg's model lacks. Check the cfg.")
    names = graph.sources[1:]  # The input comes first, and is in every circuit.
    units = nodes_in(pd.DataFrame({"source": names, "target": "logits"}))
    edges_in_order = edges.iloc[np.argsort(graph.ids(edges))].reset_index(drop=True)
    return _MibFile(graph, edges_in_order, units.join(nodes, how="inner"))


def _parse_graph(cfg: Mapping[str, Any]) -> EdgeGraph:
    """Return the edges of the model that a file's `cfg` describes, in which every layer has heads and an MLP."""
    n_layers = min(int(cfg["n_layers"]), _MOST_LAYERS_OR_HEADS)
    n_heads = min(int(cfg["n_heads"]), _MOST_LAYERS_OR_HEADS)
    if n_layers < 1 or n_heads < 1:
        raise ValueError("its model has no layers or no heads")
    d_model = int(cfg.get("d_model") or 0)
    return EdgeGraph([n_heads] * n_layers, [True] * n_layers, bool(cfg["parallel_attn_mlp"]), d_model)


def _parse_edges(edges: Mapping[str, Any]) -> pd.DataFrame:
    """Return a file's `edges`, which are named as in "a0.h1->m2", as a table. Raise `ValueError` for a bad one."""
    entries = _parse_entries(edges)
    if _has_scores(entries) and entries["score"].isna().any():
        raise ValueError(f"{entries['score'].isna().idxmax()} has no score, and other edges have one")
    ends = pd.DataFrame([_ends_of(name) for name in edges], index=entries.index, columns=["source", "target"])
    return ends.join(entries)


def _ends_of(edge_name: str) -> tuple[str, str]:
    """Return the source and the target in an edge's name. Raise `ValueError` if it hasn't just those two."""
    source, target = edge_name.split("->")
    return source, target


def _parse_entries(entries: Mapping[str, Any]) -> pd.DataFrame:
    """Return the `score`, `effect` and `in_graph` of a file's nodes or edges, by name. Raise `ValueError` if bad."""
    rows = []
    for name, entry in entries.items():
        fields = entry if isinstance(entry, Mapping) else {"in_graph": entry}
        score = math.nan if fields.get("score") is None else float(fields["score"])
        effect = fields.get("effect", score)
        in_graph = fields.get("in_graph", False)
        if math.isinf(score) or in_graph not in (False, True):
            raise ValueError(f"{name} has an infinite score, or an in_graph that isn't true or false")
        rows.append((score, effect, in_graph))
    table = pd.DataFrame(rows, index=list(entries), columns=["score", "effect", "in_graph"])
    return table.astype({"score": float, "effect": float, "in_graph": bool})


def _neuron_masks(content: Mapping[str, Any]) -> list[list[bool] | None]:
    """Return the lists that say which of a node's neurons are kept. A file has them in its nodes, or beside them."""
    within_nodes = [node.get("neurons") for node in content.get("nodes", {}).values() if isinstance(node, Mapping)]
    return [*within_nodes, *(content.get("neurons") or {}).values()]
