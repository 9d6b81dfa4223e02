"""The tables that lay a graph's nodes over its image: each region's patches, and where each pooled unit acts."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from lch_lens.circuits.tracing.images.image_regions import Region
from lch_lens.circuits.tracing.node_gradients import Node

_EVERYWHERE = "all patches"


def place_names(nodes: pd.DataFrame, regions: Sequence[Region]) -> list[str]:
    """Return the `token` column of an image's nodes. A region's `index` is its place in `regions`."""
    kinds_and_indices = zip(nodes["kind"], nodes["index"], strict=True)
    return [regions[index].name if kind == "tokens" else _EVERYWHERE for kind, index in kinds_and_indices]


def region_table(nodes: pd.DataFrame, regions: Sequence[Region]) -> pd.DataFrame:
    """Return `Graph.regions`: a row with the `node` and the `position` of each patch of each region."""
    indices = nodes["index"][nodes["kind"] == "tokens"]
    rows = [(node, position) for node, index in indices.items() for position in regions[index].positions]
    return pd.DataFrame(rows, columns=["node", "position"])


def patch_table(vectors: Sequence[Node]) -> pd.DataFrame:
    """Return `Graph.patches`: each pooled unit's `change` from its baseline, and its guessed `effect`, by position."""
    tables = []
    for row, node in enumerate(vectors):
        if node.group.kind != "tokens":
            departure = node.value - node.baseline
            change = departure[:, 0] if node.group.width == 1 else departure.norm(dim=1)
            effect = (departure * node.gradient).sum(dim=1)
            columns = {"position": range(len(change)), "change": change.tolist(), "effect": effect.tolist()}
            tables.append(pd.DataFrame({"node": row, **columns}))
    return pd.concat(tables, ignore_index=True)
