"""Running means of scores, and their standard errors, in memory that doesn't grow with the data.

A score is the mean of ``shift / length`` over examples, positions and samples, where `shift` is how far a removal moves
the centroid and `length` is the centroid's length. Sums are held as *tallies*: a tally is a vector of each neuron's
summed score, with one more entry at its end that counts the samples in the sum. So tallies can simply be added.

Samples aren't independent: those of one example share its text, and every example meets the same offsets in the ball.
The variance of the mean is therefore estimated twice, from a tally for each example and from a tally for each offset,
and the two estimates are added.

Where groups of neurons are scored, each group takes the place of a neuron.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.engine.modes import to_float64
from lch_lens.errors import CentroidError

Keep = Literal["position", "example", "sample"] | None
"""Which scores are kept beside the means: those of each position, of each example, or of each sample."""
KEY_COLUMNS = {"position": ("position",), "example": ("example",), "sample": ("example", "position", "sample")}
"""For each value of `keep=`, the numbers that identify a row of kept scores. Together they are the row's key."""
MOST_KEPT = 2**28
"""How many scores `keep=` may hold: 1 GB."""
_MOST_OFFSET_TALLIES = 256
"""If the ball has more offsets than this, several share a tally, so that memory doesn't grow with `n_samples`."""


@dataclass(frozen=True)
class ScoredRows:
    """Some of a batch's scored tokens. A row is one position of one example."""

    index: Int[Tensor, " row"]
    """Each row's index, once the axes of examples and positions are flattened into one."""
    example: Int[Tensor, " row"]
    """Each row's example, counted within the batch."""
    position: Int[Tensor, " row"]
    """Each row's position among its example's real tokens."""

    @classmethod
    def from_positions(cls, positions: Int[Tensor, "batch pos"]) -> ScoredRows:
        """List the tokens that a sweep scores: all entries of `positions` but -1, which marks those to skip."""
        example, column = (positions >= 0).nonzero(as_tuple=True)
        return cls(example * positions.shape[1] + column, example, positions[example, column])

    @classmethod
    def single(cls, example: int, position: int, device: torch.device) -> ScoredRows:
        """Return a list of one scored token, for a replay, which runs that token alone. Its `index` is therefore 0."""
        index, examples, positions = torch.tensor([[0], [example], [position]], device=device)
        return cls(index, examples, positions)

    def split(self, size: int) -> Iterator[ScoredRows]:
        """Yield the scored tokens `size` at a time, to bound the memory that scoring them takes."""
        for first in range(0, len(self.index), size):
            part = slice(first, first + size)
            yield ScoredRows(self.index[part], self.example[part], self.position[part])


@dataclass(frozen=True)
class ScoreChunk:
    """How far each removal moves the centroid, for some rows and some consecutive samples of the ball."""

    rows: ScoredRows
    first_sample: int
    """The number, in the ball, of this chunk's first sample."""
    shifts: Float[Tensor, "row sample neuron"]
    """The distance between the centroid with each neuron and the centroid without it."""
    lengths: Float[Tensor, "row sample"]
    """The length of the centroid with nothing removed."""


@dataclass(frozen=True)
class Scores:
    """Finished scores, on the CPU. The fields' names are also those of the tensors in a sweep's file."""

    mean: Float[Tensor, " neuron"]
    stderr: Float[Tensor, " neuron"]
    exact: Bool[Tensor, " neuron"]
    """Whether each score is exact, and not an estimate by the screen."""
    kept: Float[Tensor, "key neuron"] | None = None
    """With `keep=`, the scores of each position, example or sample."""
    keys: Int[Tensor, "key column"] | None = None
    """Which position, example or sample each row of `kept` is, in the columns that `KEY_COLUMNS` lists."""

    def of_neurons(self, neurons: slice) -> Scores:
        """Return the scores of a range of the neurons, such as one layer's among those of a longer span."""
        kept = None if self.kept is None else self.kept[:, neurons]
        return Scores(self.mean[neurons], self.stderr[neurons], self.exact[neurons], kept, self.keys)

    def overwrite(self, neurons: Int[Tensor, " chosen"], replacement: Scores) -> None:
        """Replace some neurons' estimated scores in place with `replacement`, which has just those, in order."""
        self.mean[neurons] = replacement.mean
        self.stderr[neurons] = replacement.stderr
        self.exact[neurons] = replacement.exact
        if self.kept is not None and replacement.kept is not None:
            self.kept[:, neurons] = replacement.kept


@dataclass(frozen=True)
class _Moments:
    """Sums over independent tallies, from which the mean score and the variance of that mean follow.

    As in a tally, the last entry of each vector belongs to the count of samples.
    """

    total: Float[Tensor, " tally"]
    """The sum of the tallies."""
    squares: Float[Tensor, " tally"]
    """The sum of their squares."""
    products: Float[Tensor, " tally"]
    """The sum of the tallies, each multiplied by its count."""
    n_tallies: Int[Tensor, ""]
    """How many of them hold at least one sample."""

    @classmethod
    def of(cls, tallies: Float[Tensor, "independent tally"]) -> _Moments:
        """Return the sums that mean scores and their standard errors need, over independent examples or ball offsets.

        Each row of `tallies` has every neuron's summed score, and then the count of samples in that sum.
        """
        counts = tallies[:, -1]
        return cls(tallies.sum(dim=0), tallies.square().sum(dim=0), counts @ tallies, (counts > 0).sum())

    def __add__(self, other: _Moments) -> _Moments:
        """Pool two sets of examples' sums of scores, from which the mean and its standard error are later taken."""
        return _Moments(
            self.total + other.total,
            self.squares + other.squares,
            self.products + other.products,
            self.n_tallies + other.n_tallies,
        )

    def cpu(self) -> _Moments:
        """Return these sums of scores on the CPU, where they are finished or sent to another process."""
        return _Moments(self.total.cpu(), self.squares.cpu(), self.products.cpu(), self.n_tallies.cpu())

    def is_finite(self) -> bool:
        """Return whether the sums of scores are free of NaN and infinity. A sweep is refused if they aren't."""
        return all(sums.isfinite().all() for sums in (self.total, self.squares, self.products))

    def variance_of_mean(self) -> Float[Tensor, " neuron"]:
        """Return the variance of each neuron's mean score, over examples or ball offsets. It is NaN if there is one.

        Each has a *tally*: its summed scores, and last its count of samples. The counts differ, as texts do in length,
        so this is the variance of a ratio of two sums.
        """
        n_samples = self.total[-1]
        mean = self.total / n_samples
        # This is the sum of (tally - mean * count)² over the tallies, multiplied out.
        residual_squares = (self.squares - 2 * mean * self.products + mean.square() * self.squares[-1]).clamp(min=0)
        variance = residual_squares * self.n_tallies / (self.n_tallies - 1) / n_samples.square()
        return variance.where(self.n_tallies > 1, torch.nan)[:-1]


class _KeyedTallies(NamedTuple):
    """Tallies that `keep=` holds, on the CPU."""

    keys: Int[Tensor, "key column"]
    """Which position, example or sample each tally is of."""
    tallies: Float[Tensor, "key tally"]


class RunningStats:
    """Accumulates the scores of one layer or one span, batch by batch."""

    def __init__(self, name: str, n_samples: int, keep: Keep = None, *, n_layers: int = 1) -> None:
        """Start with no scores.

        Args:
            name: What is scored, for messages.
            n_samples: How many samples the ball has.
            keep: Which scores to keep beside the means.
            n_layers: How many layers have a `RunningStats` in this sweep. Each may keep an equal share of `MOST_KEPT`.
        """
        self._name = name
        self._n_samples = n_samples
        self._keep = keep
        self._most_kept = MOST_KEPT // n_layers
        self._example_moments: _Moments | None = None
        self._offset_tallies: Float[Tensor, "offset tally"] | None = None
        self._kept: list[_KeyedTallies] = []
        self._n_kept = 0
        self.n_skipped = 0
        """How many samples were left out because their centroid was zero."""

    def add(self, chunks: Iterable[ScoreChunk], first_example: int, n_examples: int) -> None:
        """Add one batch's scores, each a centroid's shift over its length. The chunks' `shifts` are overwritten.

        Args:
            first_example: The index, in the whole data, of the batch's first example.
            n_examples: How many examples the batch has.
        """
        example_tallies = None
        for chunk in chunks:
            # Where the centroid is zero, as when every ReLU is off, a relative change has no meaning.
            is_valid = chunk.lengths != 0
            scores = chunk.shifts.mul_((1 / chunk.lengths).where(is_valid, 0)[..., None])
            self.n_skipped += int((~is_valid).sum())

            # A tally is each neuron's summed score, and then the count of samples in the sum.
            row_tallies = _as_tallies(scores.sum(dim=1), is_valid.sum(dim=1))
            if example_tallies is None:
                example_tallies = to_float64(row_tallies.new_zeros(n_examples, row_tallies.shape[1]))
            example_tallies.index_add_(0, chunk.rows.example.to(example_tallies.device), to_float64(row_tallies))

            samples = chunk.first_sample + torch.arange(scores.shape[1], device=scores.device)
            self._add_to_offsets(samples, _as_tallies(scores.sum(dim=0), is_valid.sum(dim=0)))
            if self._keep is not None:
                tallies = _as_tallies(scores, is_valid)
                self._store(_keyed_tallies(self._keep, chunk.rows, first_example, samples, tallies))
        # An example's tally is complete only now, since its samples may be spread over several chunks.
        if example_tallies is not None:
            self._add_moments(_Moments.of(example_tallies))

    def _add_moments(self, moments: _Moments) -> None:
        """Add more examples' sums of scores and of squares to the running ones, for the mean and its standard error."""
        self._example_moments = moments if self._example_moments is None else self._example_moments + moments

    def _add_to_offsets(self, samples: Int[Tensor, " sample"], tallies: Float[Tensor, "sample tally"]) -> None:
        """Add summed scores and counts (`tallies`) to the totals by ball offset, which give the offsets' variance."""
        if self._offset_tallies is None:
            self._offset_tallies = tallies.new_zeros(min(self._n_samples, _MOST_OFFSET_TALLIES), tallies.shape[1])
        self._offset_tallies.index_add_(0, samples % _MOST_OFFSET_TALLIES, tallies)

    def _store(self, new: _KeyedTallies) -> None:
        """Hold the scores by position, example or sample that `keep=` asks for. Refuse if they grow too large."""
        if self._keep == "position":
            # The same positions recur in every batch, so merging at once keeps the memory constant.
            self._kept = [_sum_by_key([*self._kept, new])]
            self._n_kept = self._kept[0].tallies.numel()
        else:
            self._kept.append(_sum_by_key([new]))
            self._n_kept += self._kept[-1].tallies.numel()
        if self._n_kept > self._most_kept:
            raise CentroidError(
                f"keep={self._keep!r} would hold more than {MOST_KEPT:,} scores. Score fewer layers, examples or "
                "samples (radius=0 has one sample for each position)."
            )

    def move_to_cpu(self) -> None:
        """Move the sums to the CPU, so that they can be sent to the job's other processes."""
        if self._example_moments is not None and self._offset_tallies is not None:
            self._example_moments = self._example_moments.cpu()
            self._offset_tallies = self._offset_tallies.cpu()

    def merge(self, other: RunningStats) -> None:
        """Add the scores of other examples: those of another batch, or of another process."""
        if other._example_moments is None or other._offset_tallies is None:
            return
        self._add_moments(other._example_moments)
        if self._offset_tallies is None:
            self._offset_tallies = other._offset_tallies
        else:
            self._offset_tallies += other._offset_tallies
        for tallies in other._kept:
            self._store(tallies)
        self.n_skipped += other.n_skipped

    def scores(self, *, exact: bool = True) -> Scores:
        """Return the mean scores, their standard errors and whatever was kept. Refuse if there is no finite score.

        Args:
            exact: Whether to mark the scores as exact, and not as first-order estimates.
        """
        if self._example_moments is None or self._offset_tallies is None or not self._example_moments.total[-1]:
            raise CentroidError(
                f"The centroid is identically zero, so {self._name} has no scores. A hook may overwrite the span, "
                "every ReLU may be off, or pos may lie outside end_pos. A vision transformer's logits read pos=0."
            )
        by_example = self._example_moments.cpu()
        if not by_example.is_finite():
            raise CentroidError(
                f"The scores of {self._name} are not finite. Check the input, the weights and your hooks."
            )
        mean = _mean_scores(by_example.total)
        stderr = _standard_errors(by_example, _Moments.of(to_float64(self._offset_tallies)).cpu())
        is_exact = torch.full(mean.shape, exact, device="cpu")
        if not self._kept:
            return Scores(mean, stderr, is_exact)
        kept = _sum_by_key(self._kept)
        return Scores(mean, stderr, is_exact, _mean_scores(kept.tallies), kept.keys)


def _as_tallies(sums: Float[Tensor, "*rows neuron"], counts: Tensor) -> Float[Tensor, "*rows tally"]:
    """Append to each vector of summed scores its count of samples, so that one addition accumulates both."""
    return torch.cat([sums, counts[..., None].to(sums)], dim=-1)


def _mean_scores(tallies: Float[Tensor, "*rows tally"]) -> Float[Tensor, "*rows neuron"]:
    """Return mean scores in float32, from vectors that hold summed scores and, last, their count of samples."""
    return (tallies[..., :-1] / tallies[..., -1:]).float()


def _standard_errors(by_example: _Moments, by_offset: _Moments) -> Float[Tensor, " neuron"]:
    """Return the standard error of each mean score, from the variation among examples and that among offsets.

    Every example meets the same offsets, so the two variances add. With one example, or one offset, only the other
    variance counts. With one of each, the standard error is NaN.
    """
    variances = torch.stack([by_example.variance_of_mean(), by_offset.variance_of_mean()])
    is_measured = ~variances.isnan().all(dim=0)
    return variances.nansum(dim=0).where(is_measured, torch.nan).sqrt().float()


def _keyed_tallies(
    keep: str,
    rows: ScoredRows,
    first_example: int,
    samples: Int[Tensor, " sample"],
    tallies: Float[Tensor, "row sample tally"],
) -> _KeyedTallies:
    """Label scores with the position, example or sample that `keep=` keeps them by.

    Each vector of `tallies` has the neurons' scores and then a count. Unless samples are kept, they are summed first.
    """
    columns = {"example": first_example + rows.example[:, None], "position": rows.position[:, None], "sample": samples}
    if keep != "sample":
        tallies = tallies.sum(dim=1, keepdim=True)
    keys = torch.stack([columns[name].expand(tallies.shape[:2]) for name in KEY_COLUMNS[keep]], dim=-1)
    return _KeyedTallies(keys.flatten(end_dim=1).cpu(), tallies.flatten(end_dim=1).cpu())


def _sum_by_key(parts: Sequence[_KeyedTallies]) -> _KeyedTallies:
    """Merge the scores that `keep=` holds: one row for each position, example or sample, sorted and summed."""
    keys, destination = torch.cat([part.keys for part in parts]).unique(dim=0, return_inverse=True)
    tallies = torch.cat([part.tallies for part in parts])
    return _KeyedTallies(keys, tallies.new_zeros(len(keys), tallies.shape[1]).index_add_(0, destination, tallies))
