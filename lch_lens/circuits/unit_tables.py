"""The table of a circuit, which has a row for each unit or for each edge."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd

from lch_lens.errors import CentroidError
from lch_lens.models.parts.layer_units import SAE_KINDS
from lch_lens.patching.kinds import SELECTABLE_KINDS
from lch_lens.patching.units.edge_graph import are_edges, node_of
from lch_lens.patching.units.unit_set import UNIT_COLUMNS

EDGE_COLUMNS = ["source", "target"]
"""The columns that name an edge."""
_EFFECT_COLUMNS = ["effect", "stderr"]
_KINDS_IN_A_CIRCUIT = (*SELECTABLE_KINDS, *SAE_KINDS)
_MOST_POSITIONS = 2**17
"""A mask has a row for every position up to the circuit's last, so an absurd position would exhaust the memory."""


def as_circuit_table(rows: pd.DataFrame | Sequence[tuple[Any, ...]]) -> pd.DataFrame:
    """Check what a user gave as a circuit, and return it as a table with the usual columns and no repeated unit."""
    if isinstance(rows, pd.DataFrame) and rows.empty:
        raise CentroidError("A circuit is one or more units or edges, and this table has no rows. Check its filter.")
    try:
        table = _as_frame(rows)
        if _is_of_edges(table):
            return _distinct_rows(table, EDGE_COLUMNS)
        table = _distinct_rows(table, [*UNIT_COLUMNS, "site"] if "site" in table else UNIT_COLUMNS)
        # The cast to "Int64" refuses a fraction, and the cast to int refuses a missing value.
        table = table.astype({"layer": "Int64", "index": "Int64", "position": "Int64"})
        table = table.astype({"layer": int, "index": int, "kind": str})
    except (TypeError, ValueError, OverflowError):
        raise _not_a_circuit() from None

    all_or_none_have_positions = table["position"].isna().nunique() == 1  # This is False for an empty table too.
    has_known_kinds = table["kind"].isin(_KINDS_IN_A_CIRCUIT).all()
    has_negative_number = (table[["layer", "index", "position"]] < 0).any(axis=None)
    if not all_or_none_have_positions or not has_known_kinds or has_negative_number:
        raise _not_a_circuit()
    if (table["position"] >= _MOST_POSITIONS).any():
        raise CentroidError(f"A unit's position is past the limit of {_MOST_POSITIONS:,}. Count tokens from 0.")
    return table


def _as_frame(rows: pd.DataFrame | Sequence[tuple[Any, ...]]) -> pd.DataFrame:
    """Return the rows given as a circuit as a DataFrame, naming the columns of tuples or of a sweep's neurons."""
    if not isinstance(rows, pd.DataFrame):
        records = []
        for row in rows:
            columns = EDGE_COLUMNS if len(row) == len(EDGE_COLUMNS) else UNIT_COLUMNS
            records.append(dict(zip(columns, row, strict=False)))  # The position may be left out.
        return pd.DataFrame(records)
    if "neuron" in rows:
        neurons = rows[["layer", "neuron"]].dropna()  # `latent_neurons` has one row that is no neuron.
        return neurons.rename(columns={"neuron": "index"}).assign(kind="neurons")
    return rows


def _is_of_edges(table: pd.DataFrame) -> bool:
    """Return whether the rows given as a circuit are edges: one or more, in MIB's names, and without positions."""
    has_edge_columns = all(column in table for column in EDGE_COLUMNS)
    return has_edge_columns and len(table) > 0 and are_edges(table) and "position" not in table


def _distinct_rows(table: pd.DataFrame, name_columns: Sequence[str]) -> pd.DataFrame:
    """Normalise the rows given as a circuit, so that every circuit's table has the same columns and no unit twice.

    A unit's first row is kept, with only `name_columns`, `effect` and `stderr`. A missing column is all NaN.
    """
    table = table.reindex(columns=[*name_columns, *_EFFECT_COLUMNS])
    return table.drop_duplicates(name_columns).reset_index(drop=True)


def _not_a_circuit() -> CentroidError:
    """Return the error that tells a user which tables and lists make a circuit."""
    kinds = " or ".join(repr(kind) for kind in _KINDS_IN_A_CIRCUIT)
    return CentroidError(
        f"A circuit is a table, or a list of one or more tuples, of kind ({kinds}), layer, index and perhaps position, "
        "each from 0. A whole MLP or stream has the index 0. Either every unit has a position, or none. "
        "A circuit of edges has a source and a target in MIB's names, as in ('a2.h11', 'a3.h2<k>'), and no positions."
    )


def kinds_in(table: pd.DataFrame) -> pd.Series:
    """Return each row's kind of unit. A table of edges has no column for that, and all its rows are "edges"."""
    return table["kind"] if "kind" in table else pd.Series("edges", table.index)


def nodes_in(edges: pd.DataFrame) -> pd.DataFrame:
    """Return the input, heads and MLPs that some edges join, as a table of units that is indexed by MIB's names.

    A head is one node, whether an edge enters its query, its key or its value. The logits are left out.
    """
    target_nodes = edges["target"].str.partition("<")[0]
    names = [name for name in pd.unique(pd.concat([edges["source"], target_nodes])) if name != "logits"]
    nodes = pd.DataFrame([node_of(name) for name in names], index=names, columns=["kind", "layer", "index"])
    return nodes.assign(position=pd.array([None] * len(names), "Int64"))
