"""Means and standard errors of effects over examples, in memory that doesn't grow with the number of examples.

By position there can be a billion effects. So they are worked on in float64 one *piece* at a time, and many effects are
held in float32 on their own device, from which only the chosen ones come to the CPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from lch_lens.data.distributed import Processes
from lch_lens.engine.modes import to_float64

_ENTRIES_AT_ONCE = 2**20
"""About how many effects are copied to float64 at a time."""
_MOST_IN_FLOAT64 = 2**22
"""Up to this many units' totals are held in float64, and are brought to the CPU when they are gathered."""


def add_padded(first: Float[Tensor, "row ..."], second: Float[Tensor, "other_row ..."]) -> Tensor:
    """Add two tensors of sums by position, as if the shorter ended in rows of zeros. The longer one is overwritten."""
    if len(first) < len(second):
        return add_padded(second, first)
    if len(second):  # An empty tensor may be on another device.
        first[: len(second)] += second
    return first


class Largest(NamedTuple):
    """The entries with the highest scores, highest first, on the CPU."""

    scores: Float[Tensor, " chosen"]
    indices: Int[Tensor, " chosen"]


def _no_effects() -> Float[Tensor, " 0"]:
    """Return an empty tensor for totals to start from."""
    return torch.zeros(0, dtype=torch.float64, device="cpu")


@dataclass
class EffectTotals:
    """Each unit's running mean effect over examples, and the spread of its effects.

    They are updated as in Chan's form of Welford's method. Unlike a sum of squares, that stays accurate in float32.
    """

    count: int = 0
    """The number of examples so far."""
    means: Float[Tensor, " unit"] = field(default_factory=_no_effects)
    deviations: Float[Tensor, " unit"] = field(default_factory=_no_effects)
    """The sum of each unit's squared deviations from its mean. It may be empty while there is only one example."""

    def __len__(self) -> int:
        return len(self.means)

    def add(self, effects: Float[Tensor, "example ..."]) -> None:
        """Add a batch's effects, flattened for each example. The tensor may be kept and overwritten.

        By position, a batch of shorter prompts has fewer effects. Those at the positions that it lacks count as zero.
        """
        rows = effects.detach().flatten(1)
        if self.count == 0 and len(rows) == 1:
            self.means = _as_held(rows[0].contiguous())
        else:
            self._make_room(rows.shape[1], rows.device)
            for piece in _pieces(len(self), len(rows)):
                batch = _padded(to_float64(rows[:, piece]), piece.stop - piece.start)
                means = batch.mean(dim=0)
                batch_totals = EffectTotals(len(batch), means, (batch - means).square().sum(dim=0))
                self._store(piece, self._piece(piece)._merged(batch_totals))
        self.count += len(rows)

    def gather(self, processes: Processes) -> EffectTotals:
        """Add the examples of all other processes, and return these totals. Every process must make this call."""
        if processes.world > 1:
            counts, lengths = zip(*processes.gather((self.count, len(self))), strict=True)
            self._make_room(max(lengths), self.means.device)
            for piece in _pieces(len(self)):
                shares = processes.gather(self._piece(piece)._copy_on_cpu())
                self._store(piece, reduce(EffectTotals._merged, (share for share in shares if share.count)))
            self.count = sum(counts)
        return self if len(self) > _MOST_IN_FLOAT64 else self._copy_on_cpu()

    def _make_room(self, length: int, device: torch.device) -> None:
        """Lengthen the means and the deviations to at least `length` units, with zeros for the new ones."""
        length = max(length, len(self))

        def lengthened(values: Tensor) -> Tensor:
            if not len(values):
                values = torch.zeros(0, dtype=torch.float32, device=device)
            return _as_held(_padded(values, length))

        self.means = lengthened(self.means)
        self.deviations = lengthened(self.deviations)

    def _piece(self, index: slice | Int[Tensor, " chosen"]) -> EffectTotals:
        """Return some units' totals in float64, on their device if it has that."""
        means = to_float64(self.means[index])
        deviations = (
            to_float64(self.deviations[index]) if len(self.deviations) else means.new_zeros(()).expand_as(means)
        )
        return EffectTotals(self.count, means, deviations)

    def _copy_on_cpu(self) -> EffectTotals:
        """Return a copy that shares no memory with larger totals, so that it is small when it is pickled."""
        return EffectTotals(self.count, self.means.to("cpu", copy=True), self.deviations.to("cpu", copy=True))

    def _merged(self, other: EffectTotals) -> EffectTotals:
        """Return the same units' totals over the examples of both."""
        count = self.count + other.count
        difference = other.means - self.means
        between = difference.square() * (self.count * other.count / count)
        means = self.means + difference * (other.count / count)
        return EffectTotals(count, means, self.deviations + other.deviations + between)

    def _store(self, index: slice | Int[Tensor, " chosen"], totals: EffectTotals) -> None:
        """Overwrite some units' means and deviations."""
        self.means[index] = totals.means.to(self.means.dtype).to(self.means.device)
        if len(self.deviations):
            self.deviations[index] = totals.deviations.to(self.means.dtype).to(self.means.device)

    def select(self, ids: Int[Tensor, " chosen"]) -> EffectTotals:
        """Return the totals of some units, in float64 on the CPU."""
        return self._piece(ids.to(self.means.device))._copy_on_cpu()

    def replace(self, ids: Int[Tensor, " chosen"], totals: EffectTotals) -> None:
        """Overwrite some units' totals with others over the same examples, as when estimates are measured exactly."""
        self._store(ids.to(self.means.device), totals._piece(slice(None)))

    def largest(self, n: int, score: Callable[[EffectTotals], Float[Tensor, " unit"]] | None = None) -> Largest:
        """Return the `n` units with the highest scores. Of units with equal scores, the earlier comes first.

        `score` scores each unit of a piece of the totals. It defaults to the absolute value of the mean.
        """
        best = Largest(_no_effects(), torch.zeros(0, dtype=torch.long, device="cpu"))
        for piece in _pieces(len(self)):
            totals = self._piece(piece)
            scores = totals.means.abs() if score is None else score(totals)
            indices = _indices_of_largest(scores, n)
            candidates = torch.cat([best.indices, piece.start + indices.cpu()])
            ranking = torch.cat([best.scores, scores[indices].cpu()]).sort(descending=True, stable=True)
            best = Largest(ranking.values[:n], candidates[ranking.indices[:n]])
        return best

    def ids_where(self, condition: Callable[[EffectTotals], Bool[Tensor, " unit"]]) -> Int[Tensor, " chosen"]:
        """Return the units that meet a condition, in order. It is given one piece of the totals at a time."""
        pieces = _pieces(len(self))
        return torch.cat([piece.start + condition(self._piece(piece)).nonzero()[:, 0].cpu() for piece in pieces])

    @property
    def sum_of_all(self) -> float:
        """The sum of every unit's effect in every example."""
        return self.count * float(sum(self._piece(piece).means.sum() for piece in _pieces(len(self))))

    @property
    def mean_squares(self) -> Float[Tensor, " unit"]:
        """The mean of each unit's squared effects."""
        whole = self._piece(slice(None))
        return whole.means.square() + whole.deviations / self.count

    @property
    def mean(self) -> Float[np.ndarray, " unit"]:
        """Each unit's mean effect. If there may be many, `select` some first."""
        return self.means.cpu().double().numpy()

    @property
    def stderr(self) -> Float[np.ndarray, " unit"]:
        """The standard error of each unit's mean effect. It is NaN if there is only one example."""
        if self.count < 2:
            return np.full(len(self), math.nan)
        return (self.deviations.cpu().double() / (self.count * (self.count - 1))).sqrt().numpy()


def _pieces(length: int, n_rows: int = 1) -> Iterator[slice]:
    """Yield the slices in which `length` units are worked on, if each has `n_rows` numbers."""
    step = max(1, _ENTRIES_AT_ONCE // n_rows)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _padded(values: Float[Tensor, "*rows unit"], length: int) -> Float[Tensor, "*rows longer"]:
    """Return values with zeros for further units, up to `length`. If none is lacking, they aren't copied."""
    return values if values.shape[-1] == length else functional.pad(values, (0, length - values.shape[-1]))


def _as_held(values: Float[Tensor, " unit"]) -> Float[Tensor, " unit"]:
    """Return values in the dtype in which so many totals are held."""
    return values.float() if len(values) > _MOST_IN_FLOAT64 else to_float64(values)


def _indices_of_largest(scores: Float[Tensor, " unit"], n: int) -> Int[Tensor, " chosen"]:
    """Return the indices of up to `n` highest scores. Equal scores are in order, which `topk` doesn't promise."""
    lowest = scores.topk(min(n, len(scores))).values[-1]
    above = (scores > lowest).nonzero()[:, 0]
    tied = (scores == lowest).nonzero()[:, 0]
    return torch.cat([above, tied[: n - len(above)]])
