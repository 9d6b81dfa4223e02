"""Each neuron's usual range, and the examples where it is highest and lowest, in memory that doesn't grow with them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from lch_lens.engine.batch import Batch
from lch_lens.engine.modes import widened
from lch_lens.engine.reads import SiteTensor

N_EXAMPLES, BEFORE, AFTER = 4, 9, 2


class Extremes(NamedTuple):
    """One layer's. The first axis is for the highest values, and then the lowest. An example counts once."""

    values: Float[Tensor, "2 neuron rank"]
    """Negated for the lowest, so that both fall. Minus infinity where there were too few examples."""
    places: Int[Tensor, "2 neuron rank 2"]
    """The example and the position."""
    tokens: Int[Tensor, "2 neuron rank window"]
    """Those around that position; -1 where there are none."""


class NeuronRecord:
    """Takes in one layer's neurons, batch by batch."""

    def __init__(self, first_position: int) -> None:
        self._first, self._count = first_position, 0
        self._sums: Tensor | int = 0
        self.extremes: Extremes | None = None

    def add(self, batch: Batch, read: SiteTensor) -> None:
        """Take in a batch."""
        values, real = read.tensor.float(), read.layout.places(read.tensor) > self._first
        self._count += int(real.sum())
        self._sums += widened(torch.stack([values.where(real, 0).pow(n).sum(dim=(0, 1)) for n in (1, 2)])).cpu()
        peaks, positions = torch.stack([values, -values]).where(real, -torch.inf).max(dim=2)
        peaks, rows = peaks.mT.topk(min(N_EXAMPLES, len(batch)))
        positions, tokens = (
            positions.mT.gather(2, rows),
            batch.input.where(batch.token_mask, -1) if batch.is_text else None,
        )
        tokens = torch.full(values.shape[:2], -1, device=rows.device) if tokens is None else tokens.to(rows.device)
        windows = functional.pad(tokens.int(), (BEFORE, AFTER), value=-1).unfold(1, BEFORE + 1 + AFTER, 1)
        found = Extremes(peaks, torch.stack([rows + batch.first, positions], dim=-1).int(), windows[rows, positions])
        if self.extremes is not None:
            found = Extremes(*(torch.cat(both, dim=2) for both in zip(self.extremes, found, strict=True)))
            peaks, best = found.values.topk(min(N_EXAMPLES, found.values.shape[2]))
            found = Extremes(peaks, *(own.take_along_dim(best[..., None], dim=2) for own in found[1:]))
        self.extremes = found

    @property
    def usual_range(self) -> Float[Tensor, "2 neuron"]:
        """Two standard deviations below and above the mean, but no further than any value went."""
        assert self.extremes is not None
        assert isinstance(self._sums, Tensor)
        (mean, square), (highest, lowest) = self._sums / self._count, self.extremes.values[..., 0].cpu()
        spread = 2 * (square - mean.square()).clamp(min=0).sqrt()
        return torch.stack([(mean - spread).float().maximum(-lowest), (mean + spread).float().minimum(highest)])
