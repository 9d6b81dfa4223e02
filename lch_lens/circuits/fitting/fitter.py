"""Fitting a ranking of units whose first `n` meet a goal, for every `n` up to a size.

Each unit has a score, which starts at the logarithm of its effect. The units with the best starting scores are the
*candidates*, and only their scores are fitted. In each step, each of a few pairs gets a random size, and is run under
the soft mask of that many top candidates (see `soft_masks`). A pair's *residual* is how far its metric then is from the
goal's target, and Adam moves the scores to lower the residuals' absolute values. Because the sizes vary, every start
of the ranking becomes a good circuit. This follows Arora et al., *Matryoshka Attribution*.

A fit that *spares* retained text adds the knockout's damage there to its loss (see `knockout_damage`).
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from lch_lens.circuits.fitting.goals import Goal
from lch_lens.circuits.fitting.knockout_damage import KnockoutDamage
from lch_lens.circuits.fitting.knockout_report import on_probability
from lch_lens.circuits.fitting.measurements import CircuitTest, measure
from lch_lens.circuits.fitting.soft_masks import HARD_FROM, Memberships, soft_top_k
from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.circuits.measuring.integrated_gradients import GradientEffects, attribution_patching, integrated_gradients
from lch_lens.data.pass_limit import Part
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.sparse_masks import SparseMask
from lch_lens.targets.located_targets import LocatedLatent
from lch_lens.tasks.pairs import Pair

# The starting scores.
_INTEGRATION_STEPS = 3
_SMALLEST_OVERSHOOT_SHARE = 0.05
"""A unit that overshoots the gap still counts as closing this share of it, since another unit may hold it back."""
_SMALLEST_SHARE = 1e-9
"""Keeps the logarithm finite for a unit with no effect."""
_FEWEST_CANDIDATES = 16384
_CANDIDATES_PER_UNIT = 8

# The length of a run.
_PAIRS_PER_STEP = 8
_EPOCHS = 7
_FEWEST_STEPS = 20
_MOST_STEPS = 160

# The optimiser and its loss.
_LEARNING_RATE = 0.3
_ADAM_BETAS = (0.6, 0.99)
_PULL_TO_START = 0.2
"""Under several demands, how strongly scores are drawn back to their start. Among circuits that do about equally well,
this prefers the one with the largest effects, and so keeps both a unit and the unit that holds it back."""
_SHARE_AT_FULL_SIZE = 0.2
"""The share of the pairs that get the size that was asked for."""
_SMOOTHING = 0.1
"""Within this share of the mean absolute gap, the absolute value of a residual is rounded off."""

# Sparing retained text.
_DAMAGE_WEIGHT = 2.0
"""The share of the behaviour that a KL divergence of one nat for each token is worth."""
_WRONG_SIGN_SHARE = 0.1
"""The share of its effect that counts at the start for a unit whose removal would strengthen the behaviour."""

# In a small circuit one unit can matter much, so the run is longer, and a few of its circuits are tried at the end.
_SMALL_CIRCUIT = 64
_FINALISTS_FROM = HARD_FROM / 2
"""The share of the run after which each step's circuit may become a finalist."""
_MOST_FINALISTS = 6
_MOST_SPARING_FINALISTS = 3
_PAIRS_FOR_FINALISTS = 32

_BYTES_KEPT = 2**28
"""How much of the pairs' baselines is kept from one step to the next, on a CPU. The rest is computed again."""
_GPU_MEMORY_FACTOR = 8


class _StepPairs(NamedTuple):
    """The pairs of one step. The same groups of pairs come back in every epoch."""

    number: int
    """Identifies the group, so that its baselines can be reused."""
    pairs: list[Pair]


class Sparing(NamedTuple):
    """How a fit that removes a behaviour is to spare the rest of the model."""

    damage: KnockoutDamage
    by_probability: bool
    """Whether the answer's probability is fitted in place of the task's metric."""


class _DamageTerm:
    """The knockout's damage as a term of one fit's loss."""

    def __init__(
        self, damage: KnockoutDamage, candidates: Int[Tensor, " candidate"], random: np.random.Generator
    ) -> None:
        self._damage = damage
        self._candidates = candidates
        self._steps = damage.rows_of_steps(random)
        self.costs = _DAMAGE_WEIGHT * damage.estimates(candidates, seed=int(random.integers(2**32)))
        """About what removing each candidate alone adds to the loss."""

    def score_gradient(self, memberships: Memberships) -> Float[Tensor, " candidate"]:
        """Return the term's gradient in the scores, on the next step's rows. Each takes one pair's mask."""
        rows = next(self._steps)
        of_rows = memberships.of_pairs([row % memberships.values.shape[1] for row in range(len(rows))])
        (values,) = of_rows.values
        measured = _DAMAGE_WEIGHT * self._damage.gradients(rows, self._candidates, values)
        # A pass can't show the cost of a unit that is still in place, since damage starts out flat.
        still_to_come = (1 - values) * self.costs.to(values)
        return _through_sigmoid((measured + still_to_come)[None], of_rows.slopes) / len(rows)


class Fitter:
    """Fits circuits to some pairs. It knows units only as the entries of a mask, so it serves every kind of unit.

    Attributes:
        pairs: The pairs to fit, shuffled.
        effects: Every unit's effect on the pairs by a few steps of integrated gradients, from which scores start.
        sparing: How the goal "remove" is to spare retained text, if it is.
        is_by_gradient: Whether `effects` are by attribution patching instead. They are in a sparing fit, unless the
            metric is "kl", whose gradient is zero at the whole model.
    """

    def __init__(
        self,
        experiment: Experiment,
        pairs: Sequence[Pair],
        goal: Goal,
        random: np.random.Generator,
        sparing: Sparing | None = None,
    ) -> None:
        self.experiment = experiment
        self.goal = goal
        self._random = random
        self.pairs = [pairs[index] for index in random.permutation(len(pairs))]
        self.sparing = sparing
        self.is_by_gradient = sparing is not None and experiment.data.metric != "kl"
        if self.is_by_gradient:
            self.effects = _effects_at_whole_model(experiment, pairs)
        else:
            self.effects = integrated_gradients(experiment, pairs, _INTEGRATION_STEPS)
        self.effects.gaps.require_nonzero(experiment.units.anatomy)
        self._fitted = on_probability(experiment) if sparing and sparing.by_probability else experiment
        """The experiment whose metric is fitted."""
        self._start = self.effects if self._fitted is experiment else _effects_at_whole_model(self._fitted, pairs)
        self._gap = max(self._start.gaps.mean_absolute, torch.finfo(torch.float32).tiny)
        self._gap_row_by_place = {place: row for row, place in enumerate(self._start.gaps.places.tolist())}
        self._kept_patchers: dict[tuple[int, int], PairPatcher] = {}

    @property
    def n_units(self) -> int:
        """How many units there are to choose from. By position, a unit counts once for each position."""
        return len(self.effects.totals)

    def fit(self, size: int) -> Int[Tensor, " chosen"]:
        """Fit a circuit of up to `size` units, starting from the units' effects, and return their ids, best first."""
        n_candidates = max(_FEWEST_CANDIDATES, _CANDIDATES_PER_UNIT * size)
        scores, candidates = self._start.totals.largest(n_candidates, partial(_starting_scores, gap=self._gap))
        damage_term = None
        if self.sparing is not None:
            damage_term = _DamageTerm(self.sparing.damage, candidates, self._random)
            scores = self._net_of_costs(scores, candidates, damage_term.costs)
        n_steps = self._n_steps(size)
        schedule = (step / n_steps for step in range(n_steps))
        pull_to_start = _PULL_TO_START if len(self.goal) > 1 else 0.0
        return self.learn(scores.float(), candidates, size, schedule, _LEARNING_RATE, pull_to_start, damage_term)

    def _net_of_costs(
        self,
        scores: Float[Tensor, " candidate"],
        candidates: Int[Tensor, " candidate"],
        costs: Float[Tensor, " candidate"],
    ) -> Float[Tensor, " candidate"]:
        """Lower the starting scores of units whose damage outweighs their effect, or that hinder the behaviour."""
        hinders = self._start.totals.select(candidates).means * self._start.gaps.per_pair.mean() < 0
        shares = scores.exp() * torch.where(hinders, _WRONG_SIGN_SHARE, 1)
        return shares.log() - (costs / shares).log1p()

    def _n_steps(self, size: int) -> int:
        """Return how many optimiser steps a fit takes: enough for several epochs, within fixed limits."""
        steps_per_epoch = math.ceil(len(self.pairs) / _PAIRS_PER_STEP)
        # A sparing fit's steps are costly, and it starts near enough not to need the longer run.
        fewest_steps = 2 * _FEWEST_STEPS if size <= _SMALL_CIRCUIT and self.sparing is None else _FEWEST_STEPS
        return min(max(_EPOCHS * steps_per_epoch, fewest_steps), _MOST_STEPS)

    def learn(
        self,
        scores: Float[Tensor, " candidate"],
        candidates: Int[Tensor, " candidate"],
        size: int,
        schedule: Iterable[float],
        learning_rate: float,
        pull_to_start: float = 0,
        damage_term: _DamageTerm | None = None,
    ) -> Int[Tensor, " chosen"]:
        """Fit the scores that rank the candidate units by gradient descent, and return the circuit's ids, best first.

        Args:
            candidates: The ids of the units that may be chosen, on the CPU.
            size: How many units the circuit has at most.
            schedule: For each step, the share of the run that is over by then.
            learning_rate: Adam's rate in the first half of the run. It then falls linearly to zero.
            pull_to_start: The weight decay on each score's distance from its start.
            damage_term: A further term of the loss, if the fit is to spare retained text.
        """
        device = self.experiment.units.anatomy.activation_template.device
        starting_scores = scores.to(device)
        largest_size = min(size, len(scores) - 1)  # A threshold needs a candidate on each side.
        if largest_size == 0:
            return self._top_circuit(starting_scores, candidates, size)

        offsets = torch.zeros_like(starting_scores)
        optimiser = torch.optim.AdamW(
            [offsets], learning_rate, _ADAM_BETAS, eps=1e-12, weight_decay=pull_to_start, foreach=False
        )
        steps = self._pairs_of_steps()
        late_circuits = []
        for progress in schedule:
            optimiser.param_groups[0]["lr"] = learning_rate * min(1, 2 * (1 - progress))
            step = next(steps)
            sizes = self._draw_sizes(len(step.pairs), largest_size).to(device)
            memberships = soft_top_k(starting_scores + offsets, sizes, largest_size, progress)
            offsets.grad = self._score_gradient(step, candidates, memberships)
            if damage_term is not None:
                offsets.grad += damage_term.score_gradient(memberships)
            optimiser.step()
            if progress >= _FINALISTS_FROM and size <= _SMALL_CIRCUIT:
                late_circuits.append(self._top_circuit(starting_scores + offsets, candidates, size))
        self._kept_patchers.clear()
        late_circuits.append(self._top_circuit(starting_scores + offsets, candidates, size))
        return self._best_finalist(late_circuits)

    def _top_circuit(
        self, scores: Float[Tensor, " candidate"], candidates: Int[Tensor, " candidate"], size: int
    ) -> Int[Tensor, " chosen"]:
        """Return the ids of the circuit of up to `size` units that the candidates with the highest scores make."""
        ranking = candidates[scores.argsort(descending=True, stable=True).cpu()]
        return self.experiment.units.best_of_ranking(ranking, size)

    def _best_finalist(self, circuits: Sequence[Int[Tensor, " chosen"]]) -> Int[Tensor, " chosen"]:
        """Run a few of the circuits that the fit passed through, and return the one with the lowest loss.

        Steps are noisy, so the last circuit needn't be the best. Of two that do equally well, the later one wins.
        """
        latest_by_members: dict[frozenset[int], Tensor] = {}
        for ids in reversed(circuits):
            latest_by_members.setdefault(frozenset(ids.tolist()), ids)
        distinct = list(latest_by_members.values())
        stride = math.ceil(len(distinct) / (_MOST_FINALISTS if self.sparing is None else _MOST_SPARING_FINALISTS))
        finalists = distinct[::stride]
        if len(finalists) == 1:
            return finalists[0]
        tests = {number: CircuitTest(ids, self.goal) for number, ids in enumerate(finalists)}
        measurements = measure(self._fitted, self.pairs[:_PAIRS_FOR_FINALISTS], tests, quiet=True)
        losses = np.array([measurements.loss(number, self.goal) for number in tests])
        if self.sparing is not None:
            losses += _DAMAGE_WEIGHT * np.array(self.sparing.damage.of_circuits(finalists))
        # Losses are rounded, so that floating-point noise doesn't choose between near ties.
        best = min(tests, key=lambda number: round(float(losses[number]), 3))
        return finalists[best]

    def _pairs_of_steps(self) -> Iterator[_StepPairs]:
        """Yield each optimiser step's pairs without end: fixed groups of similar lengths, reordered in each epoch.

        Similar lengths need little padding, and fixed groups let their baselines be reused.
        """
        by_length = sorted(self.pairs, key=lambda pair: pair.length - self.experiment.prefix_length(pair))
        # With fewer pairs than a step takes, they are repeated, and each copy gets a size of its own.
        by_length *= max(1, _PAIRS_PER_STEP // len(by_length))
        groups = np.array_split(np.arange(len(by_length)), math.ceil(len(by_length) / _PAIRS_PER_STEP))
        while True:
            for number in self._random.permutation(len(groups)).tolist():
                yield _StepPairs(number, [by_length[index] for index in groups[number]])

    def _draw_sizes(self, n_pairs: int, largest_size: int) -> Int[Tensor, "demand pair"]:
        """Draw the circuit size at which each demand and pair is run in a step, so that every top `n` becomes good.

        A fixed share get `largest_size`, and the rest are log-uniform below it.
        """
        smallest_size = max(1, min(self.experiment.units.smallest_circuit_size, largest_size // 4))
        # Each pair draws from its own slice of the range from 0 to 1, so that every step sees small and large sizes.
        draws = [self._random.permutation(n_pairs) + self._random.random(n_pairs) for _ in self.goal]
        quantiles = np.stack(draws) / n_pairs
        exponents = (quantiles / (1 - _SHARE_AT_FULL_SIZE)).clip(max=1)
        sizes = smallest_size * (largest_size / smallest_size) ** exponents
        return torch.from_numpy(sizes).round().long()

    def _score_gradient(
        self, step: _StepPairs, candidates: Int[Tensor, " candidate"], memberships: Memberships
    ) -> Float[Tensor, " candidate"]:
        """Return the gradient of a step's loss in the scores that rank the candidate units, over all processes."""
        processes = self.experiment.processes
        batch_size = min(self.experiment.batch_size(step.pairs), math.ceil(_PAIRS_PER_STEP / processes.world))

        def gradient_of_part(first_row: int, part: Part) -> tuple[int, Float[Tensor, " candidate"]]:
            """Return where a part of the batch at `first_row` starts among the step's pairs, and its gradient."""
            rows = slice(first_row + part.rows.start, first_row + part.rows.stop)
            part_memberships = memberships.of_pairs(rows)
            patcher = self._patcher(step, rows, part.copies)
            membership_gradient = self._membership_gradient(patcher, candidates, part_memberships.values)
            return rows.start, _through_sigmoid(membership_gradient, part_memberships.slopes)

        gradient_by_first_row: dict[int, Tensor] = {}
        for first_row in processes.share(range(0, len(step.pairs), batch_size)):
            batch = step.pairs[first_row : first_row + batch_size]
            gradient_by_first_row.update(self.experiment.map_parts(partial(gradient_of_part, first_row), batch))
        if processes.world > 1:
            shares = processes.gather({row: gradient.cpu() for row, gradient in gradient_by_first_row.items()})
            device = memberships.values.device
            for share in shares:
                gradient_by_first_row |= {row: gradient.to(device) for row, gradient in share.items()}
        # A fixed order of summation gives every process the same scores, to the last bit.
        gradients = [gradient_by_first_row[row] for row in sorted(gradient_by_first_row)]
        return torch.stack(gradients).sum(dim=0) / len(step.pairs)

    def _membership_gradient(
        self,
        patcher: PairPatcher,
        candidates: Int[Tensor, " candidate"],
        memberships: Float[Tensor, "demand pair candidate"],
    ) -> Float[Tensor, "demand pair candidate"]:
        """Run one batch, and return the gradient of each pair's loss in how far each candidate unit is in the circuit.

        `memberships` says how far, from 0 to 1. The loss is the smoothed distance of the metric from a demand's target.
        """
        with_the_rest = functional.pad(memberships, (0, 1))  # A unit that is no candidate isn't in the circuit.
        values = torch.stack([demand.mask(rows) for demand, rows in zip(self.goal, with_the_rest, strict=True)])
        if isinstance(patcher.batch.target, LocatedLatent):  # Most masks switch it off, where it has no gradient.
            patcher = patcher.reading(patcher.batch.target.with_gradient_when_off())
        metrics, mask_gradients = patcher.gradients(SparseMask(candidates, values))
        candidate_gradients = mask_gradients[..., :-1]

        device = memberships.device
        residuals = self._residuals(patcher.batch.pairs, metrics).float().to(device)[..., None]
        # Where the circuit is removed, a mask falls as the membership rises.
        signs = torch.tensor([1.0 if demand.keeps_circuit else -1.0 for demand in self.goal], device=device)
        smoothed_absolute = (residuals.square() + _SMOOTHING**2).sqrt()  # This is the pair's loss.
        return candidate_gradients * (signs[:, None, None] * residuals / smoothed_absolute / self._gap)

    def _residuals(self, pairs: Sequence[Pair], metrics: Float[Tensor, "demand pair"]) -> Float[Tensor, "demand pair"]:
        """Return what a fit drives to zero: a pair's metric less a demand's target, over the mean absolute gap."""
        gaps = self._start.gaps.select([self._gap_row_by_place[pair.place] for pair in pairs])
        targets = torch.stack([demand.target(gaps) for demand in self.goal])
        return (metrics - targets) / self._gap

    def _patcher(self, step: _StepPairs, rows: slice, copies: int) -> PairPatcher:
        """Return the patcher of some of a step's pairs, cached while memory allows, to reuse its baselines."""
        if self.experiment.limit.has_run_out:  # Batches are now cut in other places, and need the memory.
            self._kept_patchers.clear()
            return self._fitted.patcher(step.pairs[rows], copies)
        key = (step.number, rows.start)
        if key in self._kept_patchers:
            return self._kept_patchers[key]
        patcher = self._fitted.patcher(step.pairs[rows], copies)
        is_on_gpu = self.experiment.units.anatomy.activation_template.is_cuda
        allowed_bytes = _GPU_MEMORY_FACTOR * _BYTES_KEPT if is_on_gpu else _BYTES_KEPT
        used_bytes = sum(kept.nbytes for kept in self._kept_patchers.values())
        if used_bytes + patcher.nbytes <= allowed_bytes:
            self._kept_patchers[key] = patcher
        return patcher


def _effects_at_whole_model(experiment: Experiment, pairs: Sequence[Pair]) -> GradientEffects:
    """Return the effects from which a sparing fit starts: those of one gradient, with the pairs' measured gaps.

    The path of integrated gradients leads through broken models, where the units that matter most are those that
    everything needs.
    """
    return replace(attribution_patching(experiment, pairs), gaps=measure(experiment, pairs, {}, quiet=True).gaps)


def _starting_scores(totals: EffectTotals, gap: float) -> Float[Tensor, " unit"]:
    """Return the scores that rank the units before a fit: the logarithm of the share of the gap that each closes."""
    absolute_mean = totals.means.abs()
    root_mean_square = totals.mean_squares.sqrt()
    # Effects of opposite signs cancel in the mean, so the root mean square counts too.
    typical_effect = (absolute_mean * root_mean_square).sqrt()
    share = typical_effect / gap
    # A share above 1 overshoots, and at 2 the unit leaves as large a residual as no unit does.
    share_after_overshoot = (2 - share).clamp(min=_SMALLEST_OVERSHOOT_SHARE)
    return torch.minimum(share, share_after_overshoot).clamp(min=_SMALLEST_SHARE).log().float()


def _through_sigmoid(
    membership_gradient: Float[Tensor, "demand pair candidate"], slopes: Float[Tensor, "demand pair candidate"]
) -> Float[Tensor, " candidate"]:
    """Backpropagate through the soft top-k: from how far each unit is in the circuit to the score that ranks it.

    A circuit's size is fixed, so a candidate comes in only as others at the threshold go out. Its gradient therefore
    counts relative to theirs. The temperature's factor is left out, as Adam normalises the gradient's scale.
    """
    total_slope = slopes.sum(-1, keepdim=True).clamp(min=1e-30)
    gradient_at_threshold = (membership_gradient * slopes).sum(-1, keepdim=True) / total_slope
    return ((membership_gradient - gradient_at_threshold) * slopes).sum(dim=(0, 1))
