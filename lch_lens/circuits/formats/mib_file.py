"""The file of Mueller et al., *MIB: A Mechanistic Interpretability Benchmark*: every node and edge of a model."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path

import numpy as np
import pandas as pd

from lch_lens.circuits.unit_tables import nodes_in
from lch_lens.data.readers.text_files import TextFile
from lch_lens.errors import CentroidError, DataError
from lch_lens.files import write_atomically
from lch_lens.patching.units.edge_graph import EdgeGraph
from lch_lens.patching.units.unit_set import labels


def write_mib(path: str | os.PathLike[str], graph: EdgeGraph, table: pd.DataFrame, *, in_graph: bool) -> None:
    """Write a table's edges with their `effect` as the score. All other edges have the score 0, and aren't in."""
    if len(set(graph.heads)) > 1 or not all(graph.has_mlp):
        raise CentroidError("MIB's file is for models whose layers are all alike. Use save, or to_frame.")
    scores, is_in, ids = np.zeros(graph.count), np.zeros(graph.count, dtype=bool), graph.ids(table)
    scores[ids], is_in[ids] = table["effect"], in_graph
    nodes = {*nodes_in(table).index, "logits"} if in_graph else set()
    sizes = {"n_layers": len(graph.heads), "n_heads": graph.heads[0]}
    edges = zip(labels(graph.to_frame(np.arange(graph.count))), scores.tolist(), is_in.tolist(), strict=True)
    content = {
        "cfg": sizes | {"parallel_attn_mlp": graph.is_parallel, "d_model": graph.d_model},
        "nodes": {name: {"in_graph": name in nodes} for name in (*graph.sources, "logits")},
        "edges": {name: {"score": score, "in_graph": own} for name, score, own in edges},
    }
    write_atomically(path, json.dumps(content, allow_nan=False).encode())


def read_mib(path: str | os.PathLike[str]) -> tuple[EdgeGraph, pd.DataFrame]:
    """Return a file's graph, and the `source`, `target`, `effect` and `in_graph` of the edges that it lists."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise DataError(f"There is no file {str(path)!r}. Check the path.")
    content = TextFile(file, file.name).json()
    try:
        cfg, edges = content["cfg"], content["edges"]
        n_layers, n_heads = (range(min(int(cfg[name]), 10**4)) for name in ("n_layers", "n_heads"))
        sizes = [len(n_heads) for _ in n_layers], [True for _ in n_layers]
        graph = EdgeGraph(*sizes, bool(cfg["parallel_attn_mlp"]), int(cfg.get("d_model") or 0))
        rows = [(*name.split("->"), float(own["score"]), own["in_graph"]) for name, own in edges.items()]
        if not (n_layers and n_heads and rows and all(math.isfinite(row[2]) and row[3] in (0, 1) for row in rows)):
            raise ValueError("it has no edges, or a score that isn't finite, or an in_graph that isn't true or false")
        table = pd.DataFrame(rows, columns=["source", "target", "effect", "in_graph"]).astype({"in_graph": bool})
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DataError(
            f"{file.name} isn't MIB's file of edges ({error!r:.200}). That has a cfg, and a score and in_graph for "
            "each of its edges."
        ) from error
    if any(own.get("neurons") and not all(own["neurons"]) for own in content.get("nodes", {}).values()):
        raise DataError(f"{file.name} keeps only some neurons of its nodes. Save it with whole nodes.")
    return graph.checked(), table.iloc[np.argsort(graph.ids(table))].reset_index(drop=True)
