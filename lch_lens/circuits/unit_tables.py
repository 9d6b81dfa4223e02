"""The table of a circuit: its units, or its edges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd

from lch_lens.errors import CentroidError
from lch_lens.models.parts.layer_units import CODED
from lch_lens.patching.kinds import SELECTABLE_KINDS
from lch_lens.patching.units.edge_graph import are_edges, node_of
from lch_lens.patching.units.unit_set import NAME

ENDS = ["source", "target"]
_FIGURES = ["effect", "stderr"]
_MOST_POSITIONS = 2**17
_KINDS_IN_A_CIRCUIT = (*SELECTABLE_KINDS, *CODED)


def checked(table: pd.DataFrame | Sequence[tuple[Any, ...]]) -> pd.DataFrame:
    """Return what a user gave as a circuit, with the columns of `Circuit.to_frame`."""
    refusal = CentroidError(
        "A circuit is a table, or a list of one or more tuples, of kind "
        f"({' or '.join(map(repr, _KINDS_IN_A_CIRCUIT))}), "
        "layer, index and perhaps position, each from 0. Either every unit has a position, or none. A circuit of edges "
        "has a source and a target in MIB's names, as in ('a2.h11', 'a3.h2<k>'), and no positions."
    )
    try:
        if not isinstance(table, pd.DataFrame):
            table = pd.DataFrame([dict(zip(ENDS if len(unit) == 2 else NAME, unit, strict=False)) for unit in table])
        elif "neuron" in table:
            table = table[["layer", "neuron"]].dropna().set_axis(["layer", "index"], axis=1).assign(kind="neurons")
        if {*ENDS} <= {*table} and len(table) and are_edges(table) and "position" not in table:
            return table.reindex(columns=[*ENDS, *_FIGURES]).drop_duplicates(ENDS).reset_index(drop=True)
        names = [*NAME, *["site"] * ("site" in table)]
        table = table.reindex(columns=[*names, *_FIGURES]).drop_duplicates(names).reset_index(drop=True)
        table = table.astype(dict.fromkeys(NAME[1:], "Int64")).astype({"layer": int, "index": int, "kind": str})
    except (TypeError, ValueError, OverflowError):
        raise refusal from None
    is_mixed = table["position"].isna().nunique() != 1
    if is_mixed or not table["kind"].isin(_KINDS_IN_A_CIRCUIT).all() or (table[NAME[1:]] < 0).any(axis=None):
        raise refusal
    if (table["position"] >= _MOST_POSITIONS).any():
        raise CentroidError(f"A unit's position is past the limit of {_MOST_POSITIONS:,}. Count tokens from 0.")
    return table


def kinds_in(table: pd.DataFrame) -> pd.Series:
    """Return each row's kind."""
    return table["kind"] if "kind" in table else pd.Series("edges", table.index)


def nodes_in(edges: pd.DataFrame) -> pd.DataFrame:
    """Return the kind, layer and index of the nodes that some edges join, by their names. The logits are left out."""
    names = pd.unique(pd.concat([edges["source"], edges["target"].str.partition("<")[0]]))
    nodes = {name: node_of(name) for name in names if name != "logits"}
    return pd.DataFrame(nodes.values(), list(nodes), NAME[:3]).assign(position=pd.array([None] * len(nodes), "Int64"))
