"""Means and standard errors of effects over examples, in memory that doesn't grow with them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from lch_lens.data.distributed import Processes
from lch_lens.engine.modes import widened


def added(total: Tensor | None, more: Tensor | None) -> Any:
    """Return the sum of two tensors, in the memory of the longer. The other's missing rows count as zero."""
    if total is None or more is None:
        return more if total is None else total
    longer, shorter = (total, more) if len(total) >= len(more) else (more, total)
    longer[: len(shorter)] += shorter
    return longer


@dataclass
class EffectTotals:
    """Running sums, on the effects' device."""

    count: int = 0
    total: Any = None
    squares: Any = None

    def add(self, effects: Float[Tensor, "example ..."]) -> None:
        """Take in a batch. One of shorter prompts has fewer effects by position, and the rest are zero."""
        self.count += len(effects)
        for rows in effects.flatten(1).split(max(1, 2**20 // effects[0].numel())):
            rows = widened(rows)
            self.total, self.squares = added(self.total, rows.sum(0)), added(self.squares, rows.square().sum(0))

    def gathered(self, processes: Processes) -> EffectTotals:
        """Return the sums over all processes, on the CPU."""
        found, own = EffectTotals(), [each if each is None else each.cpu() for each in (self.total, self.squares)]
        for count, (total, squares) in processes.gather((self.count, own)):
            found = EffectTotals(found.count + count, added(found.total, total), added(found.squares, squares))
        return found

    @property
    def mean(self) -> Float[np.ndarray, " unit"]:
        """Each unit's mean effect."""
        return (self.total / self.count).cpu().numpy()

    @property
    def stderr(self) -> Float[np.ndarray, " unit"]:
        """Its standard error, which is NaN for one example."""
        n = self.count
        spread = (self.squares - self.total.square() / n).clamp(min=0)
        return (spread / (n * (n - 1)) if n > 1 else spread * math.nan).sqrt().cpu().numpy()
