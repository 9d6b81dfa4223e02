"""Writing a graph in the JSON format of Neuronpedia's attribution graphs.

Its server and its viewer ask more than its schema does. Each such rule is noted where it is followed.
"""

from __future__ import annotations

import ast
import json
import os
import re
from collections.abc import Mapping

import pandas as pd

from lch_lens.errors import CentroidError
from lch_lens.files import json_checksum, write_atomically
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.unit_set import label
from lch_lens.tasks.displayed_example import DisplayedExample

_LOGITS = -1
"""The `target` of an edge that leads to the logits."""
_FORBIDDEN_IN_NAMES = r"[^a-zA-Z0-9_.-]+"
_SCANS = {"gpt2": "gpt2-small"}
"""Neuronpedia's ids that aren't the last part of the model's name on the Hugging Face hub."""


def check_names(scan: str | None, slug: str | None) -> None:
    """Refuse a model's id or a graph's name that Neuronpedia's server would refuse. None stands for the default."""
    for argument, name in {"scan": scan, "slug": slug}.items():
        if name is not None and (not name or re.search(_FORBIDDEN_IN_NAMES, name)):
            raise CentroidError(
                f"Neuronpedia takes only letters, digits, '_', '.' and '-' in {argument}=, as in 'gpt2-small', and "
                f"not {name!r:.80}."
            )


def write_neuronpedia(
    path: str | os.PathLike[str],
    model: str,
    nodes: pd.DataFrame,
    edges: pd.DataFrame,
    example: DisplayedExample,
    probability: float,
    finding: str,
    *,
    scan: str | None,
    slug: str | None,
) -> None:
    """Write a graph as Neuronpedia's JSON.

    The format has one link between two nodes, so the edges into a head's query, key and value are summed. Each
    figure is the measured one where there is one, and the groups are the file's supernodes.

    Args:
        model: The model's name or folder.
        example: The prompt and its answer.
        finding: The graph's description.
        scan: Neuronpedia's id of the model, or None to make one from its name.
        slug: The graph's name on Neuronpedia, or None to make one from its content.
    """
    check_names(scan, slug)
    # The viewer fails if the highest layer is 0, so a graph that lies wholly in that layer is drawn one row higher.
    highest_layer = int(nodes.loc[nodes["kind"] != "tokens", "layer"].to_numpy().max(initial=0))
    lift = 1 if highest_layer == 0 else 0
    # A node's "influence" is the share of all absolute effect that it and the stronger nodes have between them.
    magnitudes = nodes.get("measured", nodes["effect"]).abs().sort_values(ascending=False)
    influence = magnitudes.cumsum() / magnitudes.sum()
    entries = {row: _unit_entry(row, node, float(influence[row]), lift) for row, node in nodes.iterrows()}
    entries[_LOGITS] = _logit_entry(highest_layer + lift + 1, example, probability)
    effects = edges["measured"].fillna(edges["effect"]) if "measured" in edges else edges["effect"]
    weights = effects.groupby([edges["source"], edges["target"]]).sum()
    scan = scan or _default_scan(model)
    metadata = {
        "scan": scan,
        "prompt_tokens": example.tokens,
        "prompt": "".join(example.tokens),
        "info": {"description": finding},
    }
    content = {
        "metadata": metadata,
        "qParams": _viewer_state(nodes, {row: str(entry["node_id"]) for row, entry in entries.items()}),
        "nodes": [entry | {"jsNodeId": entry["node_id"]} for entry in entries.values()],
        "links": [
            {"source": entries[source]["node_id"], "target": entries[target]["node_id"], "weight": weight}
            for (source, target), weight in weights.items()
        ],
    }
    # The server takes no slug twice.
    metadata["slug"] = slug or f"lch-lens-{json_checksum(content)[:12]}"
    write_atomically(path, json.dumps(content, allow_nan=False).encode())


def _viewer_state(nodes: pd.DataFrame, ids: Mapping[int, str]) -> dict[str, object]:
    """Return the subgraph that the viewer opens with. A supernode is a group's name, followed by its nodes' ids."""
    supernodes = [[name, *(ids[row] for row in members.index)] for name, members in nodes.groupby("group", sort=False)]
    return {"pinnedIds": list(ids.values()), "supernodes": supernodes}


def _default_scan(model: str) -> str:
    """Return the id that Neuronpedia is likely to have for a model: "google/Gemma-2-2B" gives "gemma-2-2b"."""
    last_part = re.split(r"[/\\]", model.rstrip("/\\"))[-1]
    name = re.sub(_FORBIDDEN_IN_NAMES, "-", last_part).lower() or "model"
    return _SCANS.get(name, name)


def _unit_entry(row: int, node: pd.Series, influence: float, lift: int) -> dict[str, object]:
    """Return Neuronpedia's entry for one row of a graph's nodes. "clerp" is its word for the label that is shown.

    The node is drawn `lift` rows above its layer, and its label has its true layer.
    """
    is_token = node["kind"] == "tokens"
    layer = "E" if is_token else str(node["layer"] + lift)  # "E" is the embedding.
    position = 0 if pd.isna(node["position"]) else int(node["position"])  # An image's nodes have none.
    return {
        "node_id": f"{layer}_{node['index']}_{position}_{row}",
        "feature": None,  # The viewer would take a number for a transcoder's feature, and show that one's dashboard.
        "layer": layer,
        "ctx_idx": position,
        "feature_type": KINDS[node["kind"]].description,
        "clerp": node["token"] if is_token else label(node["kind"], node["layer"], node["index"]),
        "influence": influence,
        "activation": float(node["activation"]),
    }


def _logit_entry(layer: int, example: DisplayedExample, probability: float) -> dict[str, object]:
    """Return Neuronpedia's entry for the answer's logit, which is drawn at the last position of the given layer."""
    position = len(example.tokens) - 1
    answer = _logit_label(example.toward or "")
    return {
        "node_id": f"{layer}_logit_{position}",
        "feature": None,
        "layer": str(layer),
        "ctx_idx": position,
        "feature_type": "logit",
        "clerp": f'Output "{answer}" (p={probability:.3f})',
        "token_prob": probability,
    }


def _logit_label(quoted_answer: str) -> str:
    """Return the answer's text for the viewer, which reads it from between double quotes, so it can hold none."""
    try:
        text = ast.literal_eval(quoted_answer)
    except (SyntaxError, ValueError):  # Several alternatives, each of which keeps its quotes.
        text = quoted_answer
    return text.replace('"', "\N{RIGHT DOUBLE QUOTATION MARK}")
