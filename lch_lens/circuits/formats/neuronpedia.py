"""Writing a graph in the JSON format of Neuronpedia's attribution graphs."""

from __future__ import annotations

import json
import os

import pandas as pd

from lch_lens.files import write_atomically
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.unit_set import label
from lch_lens.tasks.displayed_example import DisplayedExample

_LOGITS = -1
"""The `target` of an edge that leads to the logits."""


def write_neuronpedia(
    path: str | os.PathLike[str],
    slug: str,
    model: str,
    nodes: pd.DataFrame,
    edges: pd.DataFrame,
    example: DisplayedExample,
    probability: float,
) -> None:
    """Write a graph as Neuronpedia's JSON.

    The format has one link between two nodes, so the edges into a head's query, key and value are summed.

    Args:
        slug: The graph's name on Neuronpedia.
        example: The prompt and its answer.
    """
    # A node's "influence" is the share of all absolute effect that it and the stronger nodes have between them.
    magnitudes = nodes["effect"].abs().sort_values(ascending=False)
    influence = magnitudes.cumsum() / magnitudes.sum()
    entries = {row: _unit_entry(row, node, float(influence[row])) for row, node in nodes.iterrows()}
    entries[_LOGITS] = _logit_entry(int(nodes["layer"].max()) + 1, example, probability)
    weights = edges.groupby(["source", "target"])["effect"].sum()
    content = {
        "metadata": {"slug": slug, "scan": model, "prompt_tokens": example.tokens, "prompt": "".join(example.tokens)},
        "qParams": {},
        "nodes": [entry | {"jsNodeId": entry["node_id"]} for entry in entries.values()],
        "links": [
            {"source": entries[source]["node_id"], "target": entries[target]["node_id"], "weight": weight}
            for (source, target), weight in weights.items()
        ],
    }
    write_atomically(path, json.dumps(content, allow_nan=False).encode())


def _unit_entry(row: int, node: pd.Series, influence: float) -> dict[str, object]:
    """Return Neuronpedia's entry for one row of a graph's nodes. "clerp" is its word for the label that is shown."""
    is_token = node["kind"] == "tokens"
    layer = "E" if is_token else str(node["layer"])  # "E" is the embedding.
    return {
        "node_id": f"{layer}_{node['index']}_{node['position']}_{row}",
        "feature": int(node["index"]),
        "layer": layer,
        "ctx_idx": int(node["position"]),
        "feature_type": KINDS[node["kind"]].description,
        "clerp": node["token"] if is_token else label(node["kind"], node["layer"], node["index"]),
        "influence": influence,
        "activation": float(node["activation"]),
    }


def _logit_entry(layer: int, example: DisplayedExample, probability: float) -> dict[str, object]:
    """Return Neuronpedia's entry for the answer's logit, which is drawn at the last position of the given layer."""
    position = len(example.tokens) - 1
    return {
        "node_id": f"{layer}_logit_{position}",
        "feature": None,
        "layer": str(layer),
        "ctx_idx": position,
        "feature_type": "logit",
        "clerp": f"Output {example.toward} (p={probability:.3f})",
    }
