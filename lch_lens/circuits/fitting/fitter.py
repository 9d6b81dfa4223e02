"""Fitting a ranking of units whose first `n` meet a goal, for every `n` up to a size.

Each unit has a score, which starts at the logarithm of its effect. In each step, each of a few pairs gets a size of its
own, and the mask that is a sigmoid of the scores, shifted to have that size. Adam then lowers each pair's residual. The
sigmoid sharpens as the steps go on, and in the last of them the pass runs under the hard mask itself. A fifth of the
pairs get the size that was asked for. This follows Arora et al., *Matryoshka Attribution*.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.circuits.fitting.goals import Goal
from lch_lens.circuits.fitting.report import measure
from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.circuits.measuring.gaps import Gaps
from lch_lens.circuits.measuring.integrated_gradients import integrate
from lch_lens.data.batching import chunked
from lch_lens.tasks.pairs import Pair

# These were tuned on pairs that no reported figure uses.
_PAIRS_A_STEP = 8
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 7, 20, 160
_INTEGRATION_STEPS = 3
_CANDIDATES = 16384
_RATE, _BETAS = 0.3, (0.6, 0.99)
_TEMPERATURES = 0.6, 0.2
_PULL = 0.2
"""Under several demands, how strongly scores are drawn back to their start. Of circuits that do about as well, that
prefers the one with the largest effects, and so keeps both a unit and the one that holds it back."""
_HARD_FROM = 0.6
"""The share of the steps after which masks are hard."""
_AT_FULL_SIZE = 0.2
_SMOOTHING = 0.1
"""Within this share of the mean gap, the absolute residual is rounded off."""
_CHECKED_UP_TO, _N_CHECKED, _CHECKING_PAIRS = 64, 6, 32
"""In a circuit up to this size, one unit can matter much. So a few of the run's last circuits are really tried."""
_BYTES_KEPT = 2**28
"""How much of the pairs' baselines is kept from one step to the next, on a CPU. The rest is computed again."""


class Fitter:
    """Fits circuits to some pairs. It knows units only as the entries of a mask."""

    def __init__(self, experiment: Experiment, pairs: Sequence[Pair], goal: Goal, random: np.random.Generator) -> None:
        self.experiment, self.goal, self._random = experiment, goal, random
        self.pairs = [pairs[index] for index in random.permutation(len(pairs))]
        self.effects = integrate(experiment, pairs, _INTEGRATION_STEPS)
        self.effects.gaps.require(experiment.units.anatomy)
        self._gap = float(self.effects.gaps.each.abs().mean())
        self._rows = {place: row for row, place in enumerate(self.effects.gaps.places.tolist())}
        self._kept: dict[tuple[int, int], PairPatcher] = {}
        self._room = _BYTES_KEPT * (8 if experiment.units.anatomy.like.is_cuda else 1)

    @cached_property
    def means(self) -> Float[np.ndarray, " unit"]:
        """Each unit's mean effect, by integrated gradients."""
        return self.effects.totals.mean

    @cached_property
    def stderrs(self) -> Float[np.ndarray, " unit"]:
        """Its standard error."""
        return self.effects.totals.stderr

    def fit(self, size: int) -> Int[Tensor, " chosen"]:
        """Return the ids of a circuit's units, best first."""
        starts, count = self._starting_scores(), -(-len(self.pairs) // _PAIRS_A_STEP)
        scores, candidates = starts.topk(min(max(_CANDIDATES, 8 * size), len(starts)))
        steps = min(max(_EPOCHS * count, _FEWEST_STEPS * (2 if size <= _CHECKED_UP_TO else 1)), _MOST_STEPS)
        return self.learn(
            scores, candidates, size, (step / steps for step in range(steps)), _RATE, _PULL * (len(self.goal) > 1)
        )

    def learn(
        self,
        scores: Float[Tensor, " candidate"],
        candidates: Int[Tensor, " candidate"],
        size: int,
        schedule: Iterable[float],
        rate: float,
        pull: float = 0,
    ) -> Int[Tensor, " chosen"]:
        """Return the best of some units, after a step for each share of the run that the schedule gives."""
        device, largest = self.experiment.units.anatomy.like.device, min(size, len(scores) - 1)
        starts, candidates, batches = scores.to(device), candidates.to(device), self._batches()
        moves = torch.zeros_like(starts)
        optimiser = torch.optim.AdamW([moves], rate, _BETAS, eps=1e-12, weight_decay=pull, foreach=False)
        rankings = []
        for progress in schedule if largest else ():
            optimiser.param_groups[0]["lr"] = rate * min(1, 2 * (1 - progress))
            number, pairs = next(batches)
            chosen, slopes = _relaxed(starts + moves, self._sizes(len(pairs), largest).to(device), largest, progress)
            moves.grad = self._gradient(number, pairs, candidates, chosen, slopes)
            optimiser.step()
            if progress >= _HARD_FROM / 2 and size <= _CHECKED_UP_TO:
                rankings.append(self._best(starts + moves, candidates, size))
        self._kept.clear()
        return self._best_as_used([*rankings, self._best(starts + moves, candidates, size)])

    def _best(self, scores: Float[Tensor, " candidate"], candidates: Int[Tensor, " candidate"], size: int) -> Tensor:
        return self.experiment.units.first(candidates[scores.argsort(descending=True, stable=True)].cpu(), size)

    def _best_as_used(self, rankings: Sequence[Int[Tensor, " chosen"]]) -> Int[Tensor, " chosen"]:
        """Return the circuit with the lowest loss under its hard mask, of the last few different ones."""
        latest: dict[frozenset[int], Tensor] = {}
        for ids in reversed(rankings):
            latest.setdefault(frozenset(ids.tolist()), ids)
        tried = list(latest.values())[:: -(-len(latest) // _N_CHECKED)]
        if len(tried) == 1:
            return tried[0]
        circuits: Any = {number: (ids, self.goal) for number, ids in enumerate(tried)}
        measured = measure(self.experiment, self.pairs[:_CHECKING_PAIRS], circuits, quiet=True)
        return tried[min(circuits, key=lambda number: round(measured.loss(number, self.goal), 3))]

    def _starting_scores(self) -> Float[Tensor, " unit"]:
        """A unit counts for its mean effect, and for its effects on single examples, which may differ in sign."""
        totals = self.effects.totals
        sizes = (totals.total.abs() / totals.count * (totals.squares / totals.count).sqrt()).sqrt() / self._gap
        # One that alone overshoots the gap twice over leaves a larger residual than no unit does.
        return sizes.minimum((2 - sizes).clamp(min=0.05)).clamp(min=1e-9).log().float()

    def _batches(self) -> Iterator[tuple[int, list[Pair]]]:
        """Yield batches of like lengths with their numbers, in a new order each time round."""
        ordered = sorted(self.pairs, key=lambda pair: pair.length - self.experiment.prefix_of(pair))
        # With fewer pairs than a step takes, each gets several sizes.
        ordered *= max(1, _PAIRS_A_STEP // len(ordered))
        parts = np.array_split(np.arange(len(ordered)), -(-len(ordered) // _PAIRS_A_STEP))
        while True:
            for number in self._random.permutation(len(parts)).tolist():
                yield number, [ordered[index] for index in parts[number]]

    def _sizes(self, count: int, largest: int) -> Int[Tensor, "demand pair"]:
        """Return sizes that are spread evenly in their logarithm, with some at the largest."""
        smallest, random = max(1, min(self.experiment.units.fewest, largest // 4)), self._random
        spread = np.stack([random.permutation(count) + random.random(count) for _ in self.goal]) / count
        sizes = smallest * (largest / smallest) ** (spread / (1 - _AT_FULL_SIZE)).clip(max=1)
        return torch.from_numpy(sizes).round().long()

    def _gradient(
        self,
        number: int,
        pairs: Sequence[Pair],
        candidates: Int[Tensor, " candidate"],
        chosen: Float[Tensor, "demand pair candidate"],
        slopes: Float[Tensor, "demand pair candidate"],
    ) -> Float[Tensor, " candidate"]:
        """Return the gradient of a batch's loss in the scores, given its masks and their slopes in the scores."""
        processes, found = self.experiment.processes, {}
        at_once = min(self.experiment.batch_size(pairs), -(-_PAIRS_A_STEP // processes.world))
        for rows in processes.share(chunked(range(len(pairs)), at_once)):
            own = slice(rows[0], rows[-1] + 1)
            costs = self._costs(self._patcher((number, rows[0]), pairs[own]), candidates, chosen[:, own])
            # The size is fixed, so a unit comes in only as others at the threshold go out.
            weights = slopes[:, own]
            price = (costs * weights).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True).clamp(min=1e-30)
            found[rows[0]] = ((costs - price) * weights).sum(dim=(0, 1))
        if processes.world > 1:
            shares = processes.gather({first: part.cpu() for first, part in found.items()})
            found = {first: part.to(chosen.device) for share in shares for first, part in share.items()}
        return torch.stack([found[first] for first in sorted(found)]).sum(dim=0) / len(pairs)

    def _costs(
        self,
        patcher: PairPatcher,
        candidates: Int[Tensor, " candidate"],
        chosen: Float[Tensor, "demand pair candidate"],
    ) -> Float[Tensor, "demand pair candidate"]:
        """Return how each pair's loss changes with how far each candidate is in the circuit."""
        units, rows = self.experiment.units, [self._rows[pair.place] for pair in patcher.batch.pairs]
        shape = units.mask(torch.arange(0, device="cpu"), self.experiment.n_positions(patcher.batch)).shape
        # Units at positions past this batch's end share one spare entry.
        entries = candidates.clamp(max=shape.numel())
        dense = chosen.new_zeros(*chosen.shape[:2], shape.numel() + 1).index_copy_(2, entries, chosen)[..., :-1]
        masks = torch.stack([demand.mask(own) for demand, own in zip(self.goal, dense, strict=True)])
        metrics, gradients = patcher.gradients(masks.unflatten(-1, shape))
        gaps = Gaps(*(each[rows] for each in vars(self.effects.gaps).values()))
        residuals = (metrics - torch.stack([demand.target(gaps) for demand in self.goal])) / self._gap
        residuals = residuals.float().to(chosen.device)[..., None]
        signs = torch.tensor([2.0 * demand.inside - 1 for demand in self.goal], device=chosen.device)[:, None, None]
        changes = gradients.flatten(2)[..., entries.clamp(max=shape.numel() - 1)] * (candidates < shape.numel())
        return changes * (signs * residuals / (residuals.square() + _SMOOTHING**2).sqrt() / self._gap)

    def _patcher(self, key: tuple[int, int], pairs: Sequence[Pair]) -> PairPatcher:
        if key in self._kept:
            return self._kept[key]
        patcher = self.experiment.patcher(pairs)
        if sum(each.nbytes for each in (*self._kept.values(), patcher)) <= self._room:
            self._kept[key] = patcher
        return patcher


def _relaxed(
    scores: Float[Tensor, " candidate"], sizes: Int[Tensor, "demand pair"], largest: int, progress: float
) -> tuple[Float[Tensor, "demand pair candidate"], Float[Tensor, "demand pair candidate"]]:
    """Return how far each candidate is in the circuit of each size, and that share's slope in its score."""
    scaled = scores / (_TEMPERATURES[0] * (_TEMPERATURES[1] / _TEMPERATURES[0]) ** progress)
    (best, order), sizes = scaled.topk(largest + 1), sizes[..., None]
    threshold = (best[sizes - 1] + best[sizes]) / 2
    soft = (scaled - threshold).sigmoid_()
    if progress >= _HARD_FROM:
        is_in = torch.arange(len(order), device=scores.device) < sizes
        return torch.zeros_like(soft).index_copy_(2, order, is_in.float()), soft * (1 - soft)
    for _ in range(5):  # Newton's method, on the logarithm of the mask's sum.
        total = soft.sum(dim=-1, keepdim=True)
        slope = (total - soft.norm(dim=-1, keepdim=True).square()).clamp(min=1e-3)
        threshold = threshold + ((total / sizes).log() * total / slope).clamp(-4, 4)
        soft = (scaled - threshold).sigmoid_()
    return soft, soft * (1 - soft)
