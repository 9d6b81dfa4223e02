"""From units' ids to the rows that name them. Nothing here holds a model, so a result can keep it, and be pickled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd
from jaxtyping import Int

from lch_lens.patching.units.edge_graph import EdgeGraph


class UnitNames(Protocol):
    """Names any of a call's units, without a table of them all."""

    @property
    def count(self) -> int:
        """The number of units at one position."""

    @property
    def by_position(self) -> bool:
        """Whether an id has a position too."""

    @property
    def groups(self) -> pd.DataFrame:
        """A row that names each group of units: those of one kind in one layer, or the edges from one source."""

    def group_of(self, ids: Int[np.ndarray, " chosen"]) -> Int[np.ndarray, " chosen"]:
        """Return each unit's row in `groups`."""

    def to_frame(self, ids: Int[np.ndarray, " chosen"]) -> pd.DataFrame:
        """Return a row that names the unit of each id."""


@dataclass(frozen=True)
class LayerUnitNames:
    """The names of units that lie in layers, such as heads, neurons and latents."""

    groups: pd.DataFrame
    """Each group's `kind` and `layer`, the `index` of its first unit, and with SAEs its `site`."""
    starts: Int[np.ndarray, " group_and_end"]
    """The id of each group's first unit, and then the number of units."""
    by_position: bool

    @property
    def count(self) -> int:
        """The number of units at one position."""
        return int(self.starts[-1])

    def group_of(self, ids: Int[np.ndarray, " chosen"]) -> Int[np.ndarray, " chosen"]:
        """Return each unit's row in `groups`."""
        return np.searchsorted(self.starts, ids % self.count, side="right") - 1

    def to_frame(self, ids: Int[np.ndarray, " chosen"]) -> pd.DataFrame:
        """Return each unit's `kind`, `layer`, `index` and `position`. With SAEs, the `site` of each is added."""
        group_numbers = self.group_of(ids)
        positions, units = np.divmod(ids, self.count)
        table = self.groups.take(group_numbers).reset_index(drop=True)
        table["index"] += units - self.starts[group_numbers]
        has_no_position = np.full(len(positions), not self.by_position)
        table.insert(3, "position", pd.arrays.IntegerArray(positions, has_no_position))
        return table


@dataclass(frozen=True)
class EdgeNames:
    """The names of a model's edges."""

    graph: EdgeGraph
    by_position: bool

    @property
    def count(self) -> int:
        """The number of edges at one position."""
        return self.graph.count

    @property
    def groups(self) -> pd.DataFrame:
        """A row with the name of each `source`."""
        return pd.DataFrame({"source": self.graph.sources})

    def group_of(self, ids: Int[np.ndarray, " chosen"]) -> Int[np.ndarray, " chosen"]:
        """Return the row in `groups` of each edge's source."""
        sources, _ = self.graph.ends(ids % self.count)
        return sources

    def to_frame(self, ids: Int[np.ndarray, " chosen"]) -> pd.DataFrame:
        """Return each edge's `source` and `target`, and its `position` if edges are taken by position."""
        positions, edges = np.divmod(ids, self.count)
        table = self.graph.to_frame(edges)
        return table.assign(position=positions) if self.by_position else table
