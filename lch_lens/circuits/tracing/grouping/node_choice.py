"""Reading the nodes and the groups that a user names, for a graph's `knockout`, `regroup` and `rename`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from torch import Tensor

from lch_lens.errors import CentroidError

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

NodeChoice = int | str | Iterable[int | str]
"""A row of a graph's nodes, a group's name, several of either, or a boolean mask over the rows."""


def chosen_rows(graph: Graph, choice: NodeChoice) -> list[int]:
    """Return the rows of the nodes that a user chose, in order. Refuse an unknown row or name, and an empty choice."""
    rows: set[int] = set()
    for item in _items(graph, choice):
        if isinstance(item, str):
            _require_group(graph, item)
            rows.update(graph.nodes.index[graph.nodes["group"] == item])
        elif isinstance(item, Integral) and not isinstance(item, bool) and item in graph.nodes.index:
            rows.add(int(item))
        else:
            raise CentroidError(
                f"{item!r:.60} is no row of graph.nodes. Give numbers from 0 to {len(graph.nodes) - 1}, as in a "
                "filtered table's .index, a boolean mask, or a group's name."
            )
    if not rows:
        raise CentroidError("No nodes are chosen. Give some rows of graph.nodes, or a group's name.")
    return sorted(rows)


def _items(graph: Graph, choice: NodeChoice) -> list[object]:
    """Return each row or name in a user's choice. A mask gives the rows where it is true, and not where it is NA."""
    if isinstance(choice, pd.Series) and pd.api.types.is_bool_dtype(choice):
        return list(choice.index[choice.fillna(False)])  # It may be of a sorted or a filtered table.
    given = choice.tolist() if isinstance(choice, Tensor) else choice
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    items = list(given)
    if not items or not all(isinstance(item, bool | np.bool_) for item in items):
        return items
    if len(items) != len(graph.nodes):
        raise CentroidError(
            f"The mask has {len(items)} entries, and graph.nodes has {len(graph.nodes)} rows. Give one for each row."
        )
    return list(graph.nodes.index[items])


def regrouped(graph: Graph, groups: Mapping[str, NodeChoice]) -> dict[str, list[int]]:
    """Return the rows of each of a graph's groups, once the user's nodes have moved. A group left empty is gone."""
    if not isinstance(groups, Mapping):
        raise CentroidError('Give the groups as a dictionary from names to rows, such as {"the sport": [3, 7]}.')
    moved: dict[int, str] = {}
    for name, choice in groups.items():
        _require_name(name)
        for row in chosen_rows(graph, choice):
            if moved.setdefault(row, name) != name:
                raise CentroidError(f"Node {row} is in both {moved[row]!r} and {name!r}. Put it in one group.")
    members: dict[str, list[int]] = {}
    for row, name in sorted((graph.nodes["group"].dropna().to_dict() | moved).items()):
        members.setdefault(name, []).append(row)
    return members


def new_names(graph: Graph, names: Mapping[str, str]) -> dict[str, str]:
    """Return the name of each of a graph's groups after the user's renaming, by its present name."""
    if not isinstance(names, Mapping):
        raise CentroidError('Give the names as a dictionary, such as {"the old name": "the new name"}.')
    for old_name, new_name in names.items():
        _require_group(graph, old_name)
        _require_name(new_name)
    renamed = {name: names.get(name, name) for name in graph.groups.index}
    if len(set(renamed.values())) < len(renamed):
        raise CentroidError("Two groups would have one name. Choose another, or merge and measure them with regroup.")
    return renamed


def _require_group(graph: Graph, name: str) -> None:
    """Refuse a name that none of a graph's groups has."""
    if name not in graph.groups.index:
        raise CentroidError(f"This graph has no group {name!r:.80}. Choose from {graph.groups.index.tolist()}.")


def _require_name(name: object) -> None:
    """Refuse what can't name a group."""
    if not isinstance(name, str) or not name.strip():
        raise CentroidError(f"A group's name is a text that isn't empty, such as \"the sport\", and not {name!r:.60}.")
