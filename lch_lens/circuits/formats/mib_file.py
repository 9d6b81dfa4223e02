"""The JSON file of Mueller et al., *MIB: A Mechanistic Interpretability Benchmark*.

It has the model's sizes as `cfg`, and lists all of its `nodes` and `edges`. Each edge has a `score`, and each node and
edge says whether it is `in_graph`, which means in the circuit.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from lch_lens.circuits.circuit_definition import CircuitDefinition
from lch_lens.circuits.provenance import Provenance
from lch_lens.circuits.unit_tables import nodes_in
from lch_lens.data.readers.text_files import TextFile
from lch_lens.errors import CentroidError, DataError
from lch_lens.files import write_atomically
from lch_lens.patching.units.edge_graph import EdgeGraph, best_edges_on_paths
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.unit_set import labels

_MOST_LAYERS_OR_HEADS = 10**4
"""A file's sizes are cut to this, so that an absurd one is refused for its many edges before it fills the memory."""
_NO_USABLE_EDGES = "it has no edges, or a score that isn't finite, or an in_graph that isn't true or false"


def write_mib(path: str | os.PathLike[str], graph: EdgeGraph, table: pd.DataFrame, *, in_graph: bool) -> None:
    """Write MIB's JSON file of all a model's edges. Those in `table` have their `effect` as score, and others have 0.

    Args:
        table: Edges with their `source`, `target` and `effect`.
        in_graph: Whether the table is a circuit, so that its edges and their nodes are marked as `in_graph`.
    """
    if len(set(graph.heads)) > 1 or not all(graph.has_mlp):
        raise CentroidError("MIB's file is for models whose layers are all alike. Use save, or to_frame.")
    graph.require_known_to_mib("Use save, or to_frame")
    ids = graph.ids(table)
    scores = np.zeros(graph.count)
    scores[ids] = table["effect"]
    is_in_circuit = np.zeros(graph.count, dtype=bool)
    is_in_circuit[ids] = in_graph
    circuit_nodes = {*nodes_in(table).index, "logits"} if in_graph else set()
    edge_names = labels(graph.to_frame(np.arange(graph.count)))
    edges = zip(edge_names, scores.tolist(), is_in_circuit.tolist(), strict=True)
    content = {
        "cfg": {
            "n_layers": len(graph.heads),
            "n_heads": graph.heads[0],
            "parallel_attn_mlp": graph.is_parallel,
            "d_model": graph.d_model,
        },
        "nodes": {name: {"in_graph": name in circuit_nodes} for name in (*graph.sources, "logits")},
        "edges": {name: {"score": score, "in_graph": is_in} for name, score, is_in in edges},
    }
    write_atomically(path, json.dumps(content, allow_nan=False).encode())


def read_mib(path: str | os.PathLike[str]) -> tuple[EdgeGraph, pd.DataFrame]:
    """Read MIB's JSON file: the model's graph, and its edges' `source`, `target`, `effect` and `in_graph`, in order."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise DataError(f"There is no file {str(path)!r}. Check the path.")
    content = TextFile(file, file.name).json()
    try:
        graph = _parse_graph(content["cfg"])
        table = _parse_edges(content["edges"])
        has_partial_node = any(not all(node.get("neurons") or ()) for node in content.get("nodes", {}).values())
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DataError(
            f"{file.name} isn't MIB's file of edges ({error!r:.200}). That has a cfg, and a score and in_graph for "
            "each of its edges."
        ) from error
    if has_partial_node:
        raise DataError(f"{file.name} keeps only some neurons of its nodes. Save it with whole nodes.")
    graph = graph.within_size_limit()
    return graph, table.iloc[np.argsort(graph.ids(table))].reset_index(drop=True)


def _parse_graph(cfg: Mapping[str, Any]) -> EdgeGraph:
    """Return the edges of the model that a file's `cfg` describes, in which every layer has heads and an MLP."""
    n_layers = min(int(cfg["n_layers"]), _MOST_LAYERS_OR_HEADS)
    n_heads = min(int(cfg["n_heads"]), _MOST_LAYERS_OR_HEADS)
    if n_layers < 1 or n_heads < 1:
        raise ValueError(_NO_USABLE_EDGES)
    d_model = int(cfg.get("d_model") or 0)
    return EdgeGraph([n_heads] * n_layers, [True] * n_layers, bool(cfg["parallel_attn_mlp"]), d_model)


def _parse_edges(edges: Mapping[str, Any]) -> pd.DataFrame:
    """Return a file's `edges`, which are named as in "a0.h1->m2", as a table. Raise `ValueError` for a bad one."""
    rows = []
    for name, edge in edges.items():
        source, target = name.split("->")
        score = float(edge["score"])
        if not math.isfinite(score) or edge["in_graph"] not in (False, True):
            raise ValueError(_NO_USABLE_EDGES)
        rows.append((source, target, score, bool(edge["in_graph"])))
    if not rows:
        raise ValueError(_NO_USABLE_EDGES)
    return pd.DataFrame(rows, columns=["source", "target", "effect", "in_graph"])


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
    write_mib(path, graph, table.assign(effect=scores), in_graph=True)


def read_mib_circuit(path: str | os.PathLike[str], size: int | None) -> CircuitDefinition:
    """Return the circuit in a file, for `Circuit.from_mib`: its best `size` edges, or else those `in_graph`."""
    graph, edges = read_mib(path)
    ranked = edges.sort_values("effect", key=abs, ascending=False, kind="stable")
    chosen = ranked[ranked["in_graph"]] if size is None else ranked.iloc[best_edges_on_paths(ranked, size)]
    if chosen.empty:
        raise CentroidError(f"{path} has scores, but no edge is in_graph. Pass size=, or use Effects.from_mib.")
    return CircuitDefinition.checked(chosen, "edges", baseline=None, layers=None, provenance=Provenance(graph=graph))
