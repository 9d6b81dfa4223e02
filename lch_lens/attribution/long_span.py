"""Scores inside a longer span, where removing a neuron moves later activations and no closed form exists.

A neuron is removed at the scored position only, and the centroid ``mu`` is the one at that position. The span is
replayed on a batch of *copies* of one example, each with its own offset in the ball and its own factor ``m`` on every
neuron. There are two methods.

- Exact: each removal is one copy, in which the removed neurons' factors are 0.
- The *screen* estimates all scores at once. With every factor at 1 and a Gaussian vector ``u``, one double backward
  pass gives ``∂(u·mu)/∂m`` for all neurons. Its mean size over draws of ``u`` is ``sqrt(2/π) ‖∂mu/∂m‖``, and that
  length is how far a removal moves the centroid, to first order.

`make_top_exact` joins the two, by really removing the neurons that the screen ranks highest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange, reduce, repeat
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.attribution.running_stats import ScoreChunk, Scores
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.span_pass import SpanPass
from lch_lens.calls import warn
from lch_lens.engine.centroids.replay import Replay

CopyCounter = Callable[[int], None]
"""Is told how many copies a pass has just run, for the progress bar."""

_ACTIVATIONS_AT_ONCE = {"cpu": 2**23, "cuda": 2**25}
"""How many neuron activations one batch of copies may have. Its graph holds about fifteen times as many numbers."""
_MOST_COPIES = 4096
_SCREEN_MEMORY_FACTOR = 3
"""A copy that is differentiated twice is allowed this many times the memory of one that is differentiated once."""

_RESCALING = 0.7
"""The factor on the screen's repeated direction. It isn't a power of two, which would leave the rounding the same."""
_TOLERATED_ROUNDING = 0.05
"""The relative rounding error above which the screen isn't trusted. It is low because the measurement sees only the
second backward pass, so the estimates can be much further off than it shows."""
_TOLERATED_ROUNDING_IN_HALF_PRECISION = 0.2

_N_TOP = 20
"""How many of the highest scores `make_top_exact` makes sure of, at most."""
_ESTIMATE_MARGIN = 1.5
"""A neuron may belong in the top if its estimate, times this, is above the top's lowest exact score."""
_MOST_DISAGREEMENT = 2
"""If the top's estimates are typically off by more than this factor, the user is warned."""


@dataclass(frozen=True)
class Removals:
    """Sets of neurons, each of which is removed on its own. Neurons are numbered as in `SpanPass.layer_slices`."""

    n_sets: int
    sets: Int[Tensor, " member"]
    """For each entry of `neurons`, the number of the set that it is in."""
    neurons: Int[Tensor, " member"]
    """The neurons of all the sets, one set after another."""

    @classmethod
    def of_neurons(cls, neurons: Int[Tensor, " neuron"]) -> Removals:
        """Return a set for each neuron, so that each is removed alone."""
        return cls(len(neurons), torch.arange(len(neurons), device="cpu"), neurons)

    @classmethod
    def of_groups(cls, groups: Sequence[Sequence[int]]) -> Removals:
        """Return a set for each group, so that a group's neurons are removed together."""
        sets = [number for number, group in enumerate(groups) for _ in group]
        neurons = [neuron for group in groups for neuron in group]
        return cls(len(groups), torch.tensor(sets, device="cpu"), torch.tensor(neurons, device="cpu"))

    def factors(self, sets: range, n_neurons: int, centroid: Tensor) -> Float[Tensor, "copy neuron"]:
        """Return the factors by which a replay scales neurons: a row for each set to remove, 0 at its neurons, else 1.

        A last row of ones gives the intact centroid to compare with. `centroid` gives only the dtype and the device.
        """
        is_wanted = (self.sets >= sets.start) & (self.sets < sets.stop)
        factors = centroid.new_ones(len(sets) + 1, n_neurons)
        factors[self.sets[is_wanted] - sets.start, self.neurons[is_wanted]] = 0
        return factors


def exact_chunks(
    span_pass: SpanPass, count_copies: CopyCounter, *, ball: Ball, removals: Removals | None
) -> Iterator[ScoreChunk]:
    """Yield how far a span's centroid moves when neurons are really removed, at each scored token and sample.

    Each set of neurons in `removals` is removed on its own. With None, every neuron is removed alone.
    """
    n_neurons = span_pass.n_neurons
    if removals is None:
        removals = Removals.of_neurons(torch.arange(n_neurons, device="cpu"))
    all_sets = range(removals.n_sets)
    for rows, replay in span_pass.replays():
        capacity = _copies_per_pass(replay)
        # The sets are spread evenly over the fewest passes. If there is room to spare, a pass takes several samples.
        n_passes = math.ceil(removals.n_sets / capacity)
        sets_per_pass = math.ceil(removals.n_sets / n_passes)
        for first_sample, offsets in _offset_chunks(ball, replay, capacity // sets_per_pass):
            shifts = []
            for first_set in all_sets[::sets_per_pass]:
                sets = all_sets[first_set : first_set + sets_per_pass]
                centroids = _replay_all_pairs(replay, offsets, removals.factors(sets, n_neurons, replay.centroid))
                # The intact centroid comes from the same pass as the others, so that it is rounded as they are.
                without_set, intact = centroids.split(len(sets), dim=1)
                shifts.append((without_set - intact).norm(dim=-1))
                count_copies(len(offsets) * (len(sets) + 1))
            lengths = intact[:, 0].norm(dim=-1)
            yield ScoreChunk(rows, first_sample, torch.cat(shifts, dim=1)[None], lengths[None])


def _replay_all_pairs(
    replay: Replay, offsets: Float[Tensor, "sample d"], factors: Float[Tensor, "row neuron"]
) -> Float[Tensor, "sample row d"]:
    """Replay a span for every pairing of a ball's offset with a row of factors on neurons, and return the centroids."""
    centroids = replay.centroids(
        repeat(offsets, "sample d -> (sample row) d", row=len(factors)),
        repeat(factors, "row neuron -> (sample row) neuron", sample=len(offsets)),
    )
    return rearrange(centroids, "(sample row) d -> sample row d", row=len(factors))


def _copies_per_pass(replay: Replay) -> int:
    """Return how many copies of the replay's example fit in one pass, by the memory that their activations take."""
    budget = _ACTIVATIONS_AT_ONCE.get(replay.v.device.type, _ACTIVATIONS_AT_ONCE["cpu"])
    n_neurons = sum(units.count for units in replay.units)
    activations_per_copy = replay.cost * n_neurons + replay.centroid.numel()
    return min(_MOST_COPIES, max(1, int(budget / activations_per_copy)))


def _offset_chunks(ball: Ball, replay: Replay, size: int) -> Iterator[tuple[int, Float[Tensor, "sample d"]]]:
    """Yield the ball's offsets, as many at a time (`size`) as one pass of a replay takes, after the first's index."""
    offsets = ball.offsets(replay.centroid.numel(), replay.centroid.device)
    for first_sample in range(0, len(offsets), size):
        yield first_sample, offsets[first_sample : first_sample + size]


def screened_chunks(
    span_pass: SpanPass, count_copies: CopyCounter, *, ball: Ball, n_draws: int, rounding_errors: list[float]
) -> Iterator[ScoreChunk]:
    """Yield a first-order estimate of how far removing each neuron moves the centroid, at each token and sample.

    Args:
        n_draws: How many Gaussian directions each token gets. They are shared out among its samples, rounding up.
        rounding_errors: Each pass's rounding error is appended to this list, as a multiple of what is tolerated.
    """
    n_neurons = span_pass.n_neurons
    draws_per_sample = math.ceil(n_draws / len(ball))
    for rows, replay in span_pass.replays():
        capacity = max(1, _copies_per_pass(replay) // _SCREEN_MEMORY_FACTOR)
        dtype = torch.promote_types(replay.centroid.dtype, torch.float32)
        tolerated = _TOLERATED_ROUNDING if dtype == replay.centroid.dtype else _TOLERATED_ROUNDING_IN_HALF_PRECISION
        # Each token has a generator to itself, so that its draws don't depend on how examples are batched.
        generator = np.random.default_rng([ball.seed, span_pass.batch.first + int(rows.example), int(rows.position)])
        for first_sample, offsets in _offset_chunks(ball, replay, max(1, capacity // draws_per_sample)):
            summed_sizes = replay.centroid.new_zeros(len(offsets), n_neurons, dtype=dtype)
            for first_draw in range(0, draws_per_sample, capacity):
                draws = min(capacity, draws_per_sample - first_draw)
                screened = _screen_once(replay, offsets, draws, n_neurons, generator)
                if screened.rounding_error is not None:
                    rounding_errors.append(screened.rounding_error / tolerated)
                sizes = screened.slopes.abs().to(dtype)
                summed_sizes += reduce(sizes, "(sample draw) neuron -> sample neuron", "sum", draw=draws)
                count_copies(len(screened.slopes) + 1)
            shifts = summed_sizes * (math.sqrt(math.pi / 2) / draws_per_sample)
            lengths = screened.centroids.to(dtype).norm(dim=-1)
            yield ScoreChunk(rows, first_sample, shifts[None], lengths[None])


class _ScreenPass(NamedTuple):
    """What one double backward pass gives."""

    slopes: Float[Tensor, "sample*draw neuron"]
    """``∂(u·mu)/∂m`` for each sample and each draw of ``u``."""
    centroids: Float[Tensor, "sample d"]
    rounding_error: float | None
    """The slopes' relative rounding error, as measured on the first copy. It is None if that copy's slopes are zero."""


def _screen_once(
    replay: Replay, offsets: Float[Tensor, "sample d"], n_draws: int, n_neurons: int, generator: np.random.Generator
) -> _ScreenPass:
    """Differentiate each sample's centroid in a factor on each neuron, to estimate all removals from one pass.

    Each centroid is projected on `n_draws` Gaussian directions. One extra copy repeats the first, with its direction
    rescaled. In exact arithmetic its slopes would be rescaled alike, so any other difference is rounding error.
    """
    copy_offsets = torch.cat([repeat(offsets, "sample d -> (sample draw) d", draw=n_draws), offsets[:1]])
    factors = replay.centroid.new_ones(len(copy_offsets), n_neurons, requires_grad=True)
    centroids = replay.centroids(copy_offsets, factors, differentiable=True)

    normal = generator.standard_normal((len(offsets) * n_draws, offsets.shape[1]))
    directions = torch.from_numpy(normal).to(centroids)
    directions = torch.cat([directions, _RESCALING * directions[:1]])
    (slopes,) = torch.autograd.grad(centroids, factors, directions, materialize_grads=True)

    discrepancy = (slopes[-1] / _RESCALING - slopes[0]).float().norm()
    size = slopes[0].float().norm()
    rounding_error = float(discrepancy / size) if size > 0 else None
    return _ScreenPass(slopes[:-1], centroids.detach()[:-1:n_draws], rounding_error)


def make_top_exact(scores: Scores, n_exact: int, score_exactly: Callable[[Int[Tensor, " neuron"]], Scores]) -> None:
    """Overwrite the highest estimated scores with exact ones, until no remaining estimate is near the exact top.

    Args:
        scores: First-order estimates for all neurons. They are changed in place.
        n_exact: How many neurons the first round removes. The top is a third as many, and at most `_N_TOP`.
        score_exactly: Returns the exact scores of some neurons, by really removing each.
    """
    estimates = scores.mean.clone()
    n_top = min(_N_TOP, math.ceil(n_exact / 3), len(estimates))
    candidates = estimates.argsort(descending=True)[:n_exact]
    while len(candidates):
        scores.overwrite(candidates, score_exactly(candidates))
        lowest_in_top = scores.mean[scores.exact].topk(n_top).values[-1]
        may_be_in_top = _ESTIMATE_MARGIN * estimates > lowest_in_top
        candidates = (~scores.exact & may_be_in_top).nonzero()[:, 0]
    top = scores.mean.topk(n_top).indices
    _warn_if_screen_misleads(estimates[top], scores.mean[top])


def _warn_if_screen_misleads(estimates: Float[Tensor, " top"], exact_scores: Float[Tensor, " top"]) -> None:
    """Warn if the top neurons' estimates are far from their exact scores, since other estimates may be as wrong."""
    typical_factor = (estimates / exact_scores).log().abs().nanmedian().exp()
    if typical_factor > _MOST_DISAGREEMENT:
        warn(
            f"The exact top scores contradict the screen, typically by a factor of {typical_factor:.1f}, so a neuron "
            'that it ranked low may be missing from the top. Pass method="exact" to be sure.'
        )
