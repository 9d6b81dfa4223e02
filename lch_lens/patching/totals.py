"""Means and standard errors of effects over examples, in memory that doesn't grow with the number of examples."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.data.distributed import Processes
from lch_lens.engine.modes import to_float64

_ENTRIES_AT_ONCE = 2**20
"""About how many effects are copied to float64 at a time."""


def add_padded(first: Float[Tensor, "row ..."], second: Float[Tensor, "other_row ..."]) -> Tensor:
    """Add two tensors of sums by position, as if the shorter ended in rows of zeros. The longer one is overwritten."""
    if len(first) < len(second):
        return add_padded(second, first)
    if len(second):  # An empty tensor may be on another device.
        first[: len(second)] += second
    return first


def _no_sums() -> Float[Tensor, " 0"]:
    """Return an empty tensor for a running sum to start from. `add_padded` grows it to fit the first effects."""
    return torch.zeros(0, dtype=torch.float64, device="cpu")


@dataclass
class EffectTotals:
    """Running sums of each unit's effects over examples. They are in float64, on the effects' device if it has that."""

    count: int = 0
    """The number of examples so far."""
    total: Float[Tensor, " unit"] = field(default_factory=_no_sums)
    """The sum of each unit's effects."""
    squares: Float[Tensor, " unit"] = field(default_factory=_no_sums)
    """The sum of their squares."""

    def add(self, effects: Float[Tensor, "example ..."]) -> None:
        """Add a batch's effects, flattened for each example.

        By position, a batch of shorter prompts has fewer effects. Those at the positions that it lacks count as zero.
        """
        self.count += len(effects)
        examples_at_once = max(1, _ENTRIES_AT_ONCE // effects[0].numel())
        for chunk in effects.flatten(1).split(examples_at_once):
            rows = to_float64(chunk)
            self.total = add_padded(self.total, rows.sum(0))
            self.squares = add_padded(self.squares, rows.square().sum(0))

    def gather(self, processes: Processes) -> EffectTotals:
        """Return the sums over the examples of all processes, on the CPU. Every process must make this call."""
        combined = EffectTotals()
        for share in processes.gather(EffectTotals(self.count, self.total.cpu(), self.squares.cpu())):
            combined.count += share.count
            combined.total = add_padded(combined.total, share.total)
            combined.squares = add_padded(combined.squares, share.squares)
        return combined

    @property
    def mean(self) -> Float[np.ndarray, " unit"]:
        """Each unit's mean effect."""
        return (self.total / self.count).cpu().numpy()

    @property
    def stderr(self) -> Float[np.ndarray, " unit"]:
        """The standard error of each unit's mean effect. It is NaN if there is only one example."""
        if self.count < 2:
            return np.full(len(self.total), math.nan)
        # Rounding can take this sum a little below zero.
        squared_deviations = (self.squares - self.total.square() / self.count).clamp(min=0)
        return (squared_deviations / (self.count * (self.count - 1))).sqrt().cpu().numpy()
