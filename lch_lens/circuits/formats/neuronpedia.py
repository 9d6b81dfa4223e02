"""The JSON format of Neuronpedia's attribution graphs."""

from __future__ import annotations

import json
import os
from typing import Any

import pandas as pd

from lch_lens.files import write_atomically
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.unit_set import label
from lch_lens.tasks.displayed_example import Shown


def write_neuronpedia(
    path: str | os.PathLike[str],
    slug: str,
    model: str,
    nodes: pd.DataFrame,
    edges: pd.DataFrame,
    seen: Shown,
    probability: float,
) -> None:
    """Write a graph. Its format has one link between two nodes, so those through a head's three inputs are summed."""
    sizes = nodes["effect"].abs().sort_values(ascending=False)
    influence, listed = sizes.cumsum() / sizes.sum(), dict[int, dict[str, Any]]()
    for row, own in nodes.iterrows():
        layer = "E" if own["kind"] == "tokens" else str(own["layer"])
        listed[row] = {
            "node_id": f"{layer}_{own['index']}_{own['position']}_{row}",
            "feature": int(own["index"]),
            "layer": layer,
            "ctx_idx": int(own["position"]),
            "feature_type": KINDS[own["kind"]].description,
            "clerp": own["token"] if own["kind"] == "tokens" else label(own["kind"], own["layer"], own["index"]),
            "influence": float(influence[row]),
            "activation": float(own["activation"]),
        }
    top, last = int(nodes["layer"].max()) + 1, len(seen.tokens) - 1
    logits = {"node_id": f"{top}_logit_{last}", "feature": None, "layer": str(top), "ctx_idx": last}
    listed[-1] = logits | {"feature_type": "logit", "clerp": f"Output {seen.toward} (p={probability:.3f})"}
    content = {
        "metadata": {"slug": slug, "scan": model, "prompt_tokens": seen.tokens, "prompt": "".join(seen.tokens)},
        "qParams": {},
        "nodes": [own | {"jsNodeId": own["node_id"]} for own in listed.values()],
        "links": [
            {"source": listed[source]["node_id"], "target": listed[target]["node_id"], "weight": weight}
            for (source, target), weight in edges.groupby(["source", "target"])["effect"].sum().items()
        ],
    }
    write_atomically(path, json.dumps(content, allow_nan=False).encode())
