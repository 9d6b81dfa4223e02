"""`EffectTable`: every unit's effect, from which only the rows that are asked for are made."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.engine.modes import to_float64
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.unit_names import UnitNames

_POSITIONS_AT_ONCE = 8


@dataclass(frozen=True)
class EffectTable:
    """The table of `Effects`, with a row for each unit's id. Many effects stay on the model's device."""

    names: UnitNames
    totals: EffectTotals
    exact_ids: Int[Tensor, " chosen"] | None = None
    """The units whose effects are exact. None if the method has no `exact` column."""
    listed_ids: Int[Tensor, " row"] | None = None
    """The unit of each of the totals, if those aren't of all units in order, as a file's may not be."""

    def __len__(self) -> int:
        return len(self.totals)

    def rows(self, indices: Int[Tensor, " chosen"]) -> pd.DataFrame:
        """Return some rows: the unit's name, its `effect` and `stderr`, and any `exact` column."""
        ids = indices if self.listed_ids is None else self.listed_ids[indices]
        totals = self.totals.select(indices)
        table = self.names.to_frame(ids.numpy()).assign(effect=totals.mean, stderr=totals.stderr)
        return table if self.exact_ids is None else table.assign(exact=np.isin(ids, self.exact_ids))

    def to_frame(self) -> pd.DataFrame:
        """Return every row, in the model's order."""
        return self.rows(torch.arange(len(self), device="cpu"))

    def top(self, n: int, sign: int | None) -> pd.DataFrame:
        """Return the `n` rows whose effects are largest in absolute value, of only one `sign` if that is 1 or -1."""
        if sign is None:
            return self.rows(self.totals.largest(n).indices)
        largest = self.totals.largest(n, lambda piece: sign * piece.means)
        return self.rows(largest.indices[largest.scores > 0])

    def sums_by_group(self) -> pd.DataFrame:
        """Return effects by position summed for a map: a row for each of the names' `groups` at each `position`."""
        groups = self.names.groups
        group_of_unit = torch.from_numpy(self.names.group_of(np.arange(self.names.count)))
        sums = []
        for piece in self.totals.means.view(-1, self.names.count).split(_POSITIONS_AT_ONCE):
            effects = to_float64(piece)
            group_of_unit = group_of_unit.to(effects.device)
            sums.append(effects.new_zeros(len(effects), len(groups)).index_add_(1, group_of_unit, effects))
        by_position = torch.cat(sums).cpu().numpy()
        positions = pd.DataFrame({"position": range(len(by_position))})
        return positions.merge(groups, how="cross").assign(effect=by_position.flatten())
