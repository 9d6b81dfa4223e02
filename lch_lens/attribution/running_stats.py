"""Running means of scores, and their standard errors, in memory that doesn't grow with the data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.modes import widened
from lch_lens.errors import CentroidError

Keep = Literal["position", "example", "sample"] | None
KEYS = {"position": ("position",), "example": ("example",), "sample": ("example", "position", "sample")}
MOST_KEPT = 2**28
"""Scores that `keep=` may hold: 1 GB."""
_BUCKETS = 256


@dataclass(frozen=True)
class ScoredRows:
    """Some of a batch's scored positions."""

    index: Int[Tensor, " row"]
    """Where each lies among the batch's flattened positions."""
    example: Int[Tensor, " row"]
    position: Int[Tensor, " row"]
    """Its place among its example's real tokens."""

    @classmethod
    def where_scored(cls, positions: Int[Tensor, "batch pos"]) -> ScoredRows:
        """Return the rows whose position isn't -1."""
        example, column = (positions >= 0).nonzero(as_tuple=True)
        return cls(example * positions.shape[1] + column, example, positions[example, column])

    def split(self, size: int) -> Iterator[ScoredRows]:
        """Yield the rows, `size` at a time."""
        for first in range(0, len(self.index), size):
            yield ScoredRows(*(column[first : first + size] for column in (self.index, self.example, self.position)))


@dataclass(frozen=True)
class ScoreChunk:
    """How far each removal moves the centroid, for some rows and a run of samples."""

    rows: ScoredRows
    first_sample: int
    shifts: Float[Tensor, "row sample neuron"]
    lengths: Float[Tensor, "row sample"]
    """The centroid's own length."""


@dataclass(frozen=True)
class Scores:
    """Finished scores, on the CPU."""

    mean: Float[Tensor, " neuron"]
    stderr: Float[Tensor, " neuron"]
    exact: Tensor
    kept: Float[Tensor, "key neuron"] | None = None
    keys: Int[Tensor, "key part"] | None = None

    def columns(self, which: slice | Tensor) -> Scores:
        """Return the scores of some neurons."""
        kept = None if self.kept is None else self.kept[:, which]
        return Scores(self.mean[which], self.stderr[which], self.exact[which], kept, self.keys)


class RunningStats:
    """Scores so far. Each row of sums ends with the count of the samples in it."""

    def __init__(self, name: str, n_samples: int, keep: Keep = None, *, sharing: int = 1) -> None:
        """`sharing` is the number of such tables among which the limit on kept scores is divided."""
        self.name, self.n_samples, self.keep, self.most_kept = name, n_samples, keep, MOST_KEPT // sharing
        self.skipped = self._n_kept = 0
        self._moments: Tensor | int = 0
        self._by_offset: Tensor | int = 0
        self._kept: list[tuple[Tensor, Tensor]] = []

    def add(self, chunks: Iterable[ScoreChunk], first_example: int, n_examples: int) -> None:
        """Take in every chunk of a batch."""
        by_example = None
        for chunk in chunks:
            # Where the centroid is zero, as when every ReLU is off, a relative change has no meaning.
            valid = chunk.lengths != 0
            scores = chunk.shifts.mul_((1 / chunk.lengths).where(valid, 0)[..., None])
            self.skipped += int((~valid).sum())
            by_row, by_sample = (_with_count(scores.sum(dim=dim), valid.sum(dim=dim)) for dim in (1, 0))
            if by_example is None:
                by_example = widened(by_row.new_zeros(n_examples, by_row.shape[1]))
            by_example.index_add_(0, chunk.rows.example.to(by_example.device), widened(by_row))
            samples = chunk.first_sample + torch.arange(len(by_sample), device=by_sample.device)
            if isinstance(self._by_offset, int):
                self._by_offset = by_sample.new_zeros(min(self.n_samples, _BUCKETS), by_sample.shape[1])
            self._by_offset.index_add_(0, samples % _BUCKETS, by_sample)
            if self.keep is not None:
                self._retain(chunk.rows, first_example, samples, _with_count(scores, valid))
        if by_example is not None:
            self._moments = self._moments + _moments(by_example)

    def _retain(
        self, rows: ScoredRows, first_example: int, samples: Tensor, sums: Float[Tensor, "row sample n"]
    ) -> None:
        assert self.keep is not None
        parts = {"example": first_example + rows.example[:, None], "position": rows.position[:, None]}
        if self.keep == "sample":
            parts["sample"] = samples
        else:
            sums = sums.sum(dim=1, keepdim=True)
        keys = torch.stack([parts[name].expand(sums.shape[:2]) for name in KEYS[self.keep]], dim=-1)
        new = keys.flatten(end_dim=1).cpu(), sums.flatten(end_dim=1).cpu()
        self._kept = [_summed([*self._kept, new])] if self.keep == "position" else [*self._kept, _summed([new])]
        self._n_kept = self._kept[-1][1].numel() + (0 if self.keep == "position" else self._n_kept)
        if self._n_kept > self.most_kept:
            raise CentroidError(
                f"keep={self.keep!r} would hold more than {MOST_KEPT:,} scores. Score fewer layers, examples or "
                "samples (radius=0 has one sample for each position)."
            )

    def cpu(self) -> RunningStats:
        """Move the sums to the CPU, where they can pass between processes."""
        if isinstance(self._moments, Tensor) and isinstance(self._by_offset, Tensor):
            self._moments, self._by_offset = self._moments.cpu(), self._by_offset.cpu()
        return self

    def merge(self, other: RunningStats) -> None:
        """Take in the scores of other examples."""
        self._moments, self._by_offset = self._moments + other._moments, self._by_offset + other._by_offset
        self._kept += other._kept
        self.skipped += other.skipped

    def scores(self, *, exact: bool = True) -> Scores:
        """Return the means and their standard errors, which are NaN for a single sample."""
        if isinstance(self._moments, int) or isinstance(self._by_offset, int) or not self._moments[0, -1]:
            raise CentroidError(
                f"The centroid is identically zero, so {self.name} has no scores. A hook may overwrite the span, "
                "every ReLU may be off, or pos may lie outside end_pos. A vision transformer's logits read pos=0."
            )
        moments = self._moments.cpu()
        if not moments.isfinite().all():
            raise CentroidError(
                f"The scores of {self.name} are not finite. Check the input, the weights and your hooks."
            )
        mean = (moments[0, :-1] / moments[0, -1]).float()
        # Every example meets the same offsets, so the two sources of variance are crossed, and add.
        sources = torch.stack([_variance(moments), _variance(_moments(widened(self._by_offset)).cpu())])
        stderr = sources.nansum(dim=0).where(~sources.isnan().all(dim=0), torch.nan).sqrt().float()
        flags = torch.full(mean.shape, exact, device="cpu")
        if not self._kept:
            return Scores(mean, stderr, flags)
        keys, sums = _summed(self._kept)
        return Scores(mean, stderr, flags, (sums[:, :-1] / sums[:, -1:]).float(), keys)


def _with_count(sums: Tensor, count: Tensor) -> Tensor:
    return torch.cat([sums, count[..., None].to(sums)], dim=-1)


def _summed(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return each key once, in order, with the sum of its rows."""
    keys, where = torch.cat([keys for keys, _ in parts]).unique(dim=0, return_inverse=True)
    sums = torch.cat([sums for _, sums in parts])
    return keys, sums.new_zeros(len(keys), sums.shape[1]).index_add_(0, where, sums)


def _moments(units: Float[Tensor, "unit n"]) -> Float[Tensor, "4 n"]:
    counts = units[:, -1]
    n_units = (counts > 0).sum().expand(units.shape[1])
    return torch.stack([units.sum(dim=0), units.square().sum(dim=0), counts @ units, n_units])


def _variance(moments: Float[Tensor, "4 n"]) -> Float[Tensor, " neuron"]:
    """Return the variance of a ratio of sums over independent units, which may differ in size."""
    total, squares, products, n_units = moments
    mean = total / total[-1]
    spread = (squares - 2 * mean * products + mean.square() * squares[-1]).clamp(min=0)
    return (spread * n_units / (n_units - 1) / total[-1].square()).where(n_units > 1, torch.nan)[:-1]
