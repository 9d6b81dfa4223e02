"""Estimating every unit's effect at once, from the metric's gradient in the mask.

A unit with the mask `k` takes the value ``baseline + k (live − baseline)``. So ``∂m/∂k`` is the metric's gradient at
the unit, times the unit's change from its baseline. Taken at the whole model, where every `k` is 1, this is attribution
patching. Averaged along the path on which every `k` goes from 0 to 1, it is integrated gradients, whose effects add up
to the gap ``m(M) − m(∅)``. How far they miss the gap shows whether the integral had enough steps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.circuits.measuring.gaps import Gaps
from lch_lens.models import Anatomy
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.sparse_masks import SparseMask
from lch_lens.targets.located_targets import LocatedLatent
from lch_lens.tasks.pairs import Pair

DEFAULT_STEPS = 5
"""How many gradients are taken along the path, unless the user or the gap asks for more."""

# `effects` doubles its steps until the effects sum to the gap within this share, or the steps reach the limit.
_EFFECTS_TOLERANCE = 0.02
_EFFECTS_MOST_STEPS = 160
_PER_PAIR_CHECK_BELOW_STEPS = 20
"""With fewer steps than this, the pairs' errors are also added up without their signs."""

# `find` does likewise for its `effect` column. Its report doesn't depend on that column, so it settles for less.
_CIRCUIT_TOLERANCE = 0.1
_CIRCUIT_MOST_STEPS = 24


@dataclass(frozen=True)
class GradientEffects:
    """Every unit's effect on some pairs, by integrated gradients or by attribution patching."""

    totals: EffectTotals
    """The effects, totalled over the pairs."""
    gaps: Gaps
    """Attribution patching doesn't run the empty circuit, so its `gaps.empty` is NaN."""
    n_steps: int
    """How many gradients were taken for each pair."""
    per_pair_error: float
    """The absolute difference between a pair's summed effects and its gap, summed over the pairs. NaN with no gaps."""

    @property
    def completeness(self) -> float:
        """The sum of all effects as a share of the gap, which is 1 if the integral is exact."""
        return float(self.totals.sum_of_all / self.gaps.per_pair.sum())

    def is_incomplete(self, anatomy: Anatomy, tolerance: float) -> bool:
        """Return whether the effects' sum misses the gap by a share over `tolerance`. False if the gap is near zero."""
        return not self.gaps.why_unusable(anatomy) and abs(self.completeness - 1) > tolerance

    def warn_if_incomplete(self, anatomy: Anatomy, tolerance: float, remedy: str) -> None:
        """Warn that the effects are uncertain if they don't add up to the gap. `remedy` ends the message."""
        if self.is_incomplete(anatomy, tolerance):
            warn(
                f"With {self.n_steps} steps, the path effects sum to {self.completeness:.1%} of the gap, so they are "
                f"uncertain. The path can be rough under a mean or zero baseline, or where experts switch. {remedy}."
            )


def _mask_rows(experiment: Experiment, patcher: PairPatcher) -> int:
    """Return how many rows a batch's effects have: one for each position if units are by position, and else one."""
    return experiment.n_positions(patcher.batch) if experiment.units.by_position else 1


def _no_totals(experiment: Experiment) -> EffectTotals:
    """Return empty totals on the model's device, where even a process that gets no batch is to hold the others'."""
    return EffectTotals(means=torch.zeros(0, device=experiment.units.anatomy.activation_template.device))


def integrate_batch(patcher: PairPatcher, n_positions: int, n_steps: int) -> Float[Tensor, "pair position unit"]:
    """Return the integrated gradients of one batch, by Gauss-Legendre quadrature.

    Args:
        n_positions: How many positions the effects are split among. With 1, each is of all positions together.
    """
    if isinstance(patcher.batch.target, LocatedLatent):
        return _integrate_latent(patcher, patcher.batch.target, n_positions, n_steps)
    return _integrate(patcher, n_positions, n_steps)


def _integrate_latent(
    patcher: PairPatcher, latent: LocatedLatent, n_positions: int, n_steps: int
) -> Float[Tensor, "pair position unit"]:
    """Return the integrated gradients of a latent that is the target, which may switch off along the path.

    Its own gradient would miss the jump at its threshold. So the effects are those on its input, scaled so that they
    add up to the change in its value, as by DeepLIFT's rescale rule. The scale is 1 if it is on at both ends.
    """
    nothing_kept = SparseMask.keeping(torch.arange(0, device="cpu"))

    def gaps_of(target: LocatedLatent) -> Float[Tensor, " pair"]:
        of_target = patcher.reading(target)
        return of_target.clean_metric - of_target.metrics([nothing_kept])[0]

    clean = patcher.clean_metric
    (empty,) = patcher.metrics([nothing_kept])
    switches = (clean == 0) != (empty == 0)
    # Under TopK, other latents can crowd it out. Their gradient is rough, so it counts only where they did the most.
    own_gaps = gaps_of(latent.as_input(less_threshold=torch.zeros_like(switches)))
    margin_gaps = gaps_of(latent.as_input(less_threshold=switches))
    is_crowded_out = switches & (own_gaps / margin_gaps < 0.5)
    input_gaps = torch.where(is_crowded_out, margin_gaps, own_gaps)
    scales = torch.where(switches, (clean - empty) / input_gaps, clean != 0)
    crosses_threshold = (scales > 0) & scales.isfinite() & (clean + empty > 0)
    if (switches & ~crosses_threshold).any():
        raise latent.no_input_error()
    effects = _integrate(patcher.reading(latent.as_input(less_threshold=is_crowded_out)), n_positions, n_steps)
    return effects.mul_(scales.to(effects)[:, None, None])


def _integrate(patcher: PairPatcher, n_positions: int, n_steps: int) -> Float[Tensor, "pair position unit"]:
    """Return the integral of the metric's gradient in the mask, from a mask of zeros to one of ones."""
    total = None
    nodes, weights = np.polynomial.legendre.leggauss(n_steps)
    for node, weight in zip(nodes, weights, strict=True):
        # NumPy's nodes and weights are for the interval from -1 to 1, and the path runs from 0 to 1.
        mask = patcher.units.uniform_mask((1 + node) / 2, n_positions)
        _, gradients = patcher.gradients(mask[None, None])
        term = gradients[0] * (weight / 2)
        total = term if total is None else total.add_(term)
        del gradients, term  # By position they are large, and would stay in memory during the next pass.
    assert total is not None
    return total


def integrated_gradients(experiment: Experiment, pairs: Sequence[Pair], n_steps: int) -> GradientEffects:
    """Return every unit's effect on some pairs by integrated gradients, with a fixed number of steps."""
    totals = _no_totals(experiment)
    nothing_kept = SparseMask.keeping(torch.arange(0, device="cpu"))

    def effects_and_gaps(patcher: PairPatcher) -> tuple[Float[Tensor, "pair position unit"], Gaps]:
        effects = integrate_batch(patcher, _mask_rows(experiment, patcher), n_steps)
        return effects, Gaps.of_batch(patcher, patcher.clean_metric, patcher.metrics([nothing_kept])[0])

    batch_gaps = []
    per_pair_error = 0.0
    for effects, gaps in experiment.map(effects_and_gaps, pairs):
        batch_gaps.append(gaps)
        summed_effects = effects.sum(dim=(1, 2)).cpu()
        per_pair_error += float((summed_effects - gaps.per_pair).abs().sum())
        totals.add(effects)
        del effects  # They would stay in memory during the next batch's passes.
    processes = experiment.processes
    return GradientEffects(
        totals=totals.gather(processes),
        gaps=Gaps.gather(batch_gaps, processes),
        n_steps=n_steps,
        per_pair_error=sum(processes.gather(per_pair_error)),
    )


def attribution_patching(experiment: Experiment, pairs: Sequence[Pair]) -> GradientEffects:
    """Return every unit's effect on some pairs to first order, from one gradient at the whole model."""

    def effects_and_gaps(patcher: PairPatcher) -> tuple[Float[Tensor, "pair position unit"], Gaps]:
        whole_model = experiment.units.uniform_mask(1.0, _mask_rows(experiment, patcher))
        metrics, gradients = patcher.gradients(whole_model[None, None])
        clean = metrics[0]
        return gradients[0], Gaps.of_batch(patcher, clean, empty=torch.full_like(clean, math.nan))

    totals = _no_totals(experiment)
    batch_gaps = []
    for effects, gaps in experiment.map(effects_and_gaps, pairs):
        batch_gaps.append(gaps)
        totals.add(effects)
        del effects  # They would stay in memory during the next batch's pass.
    processes = experiment.processes
    return GradientEffects(
        totals=totals.gather(processes), gaps=Gaps.gather(batch_gaps, processes), n_steps=1, per_pair_error=math.nan
    )


def cheapest_estimates(experiment: Experiment, pairs: Sequence[Pair]) -> GradientEffects:
    """Return estimates that are good enough to rank the units, by attribution patching where the metric allows it."""
    if experiment.data.metric == "kl":  # It is at its minimum at the whole model, where its gradient is zero.
        return integrated_gradients(experiment, pairs, DEFAULT_STEPS)
    return attribution_patching(experiment, pairs)


def integrate_until_complete(experiment: Experiment, n_steps: int | None) -> GradientEffects:
    """Return the integrated gradients of all pairs, and warn if they don't add up to the gap.

    If `n_steps` is None, the steps are doubled until the effects do add up, or until the steps reach their limit.
    """
    anatomy = experiment.units.anatomy
    effects = integrated_gradients(experiment, experiment.pairs, n_steps or DEFAULT_STEPS)
    if n_steps is None:
        while effects.n_steps < _EFFECTS_MOST_STEPS and _needs_more_steps(effects, anatomy):
            more_steps = 2 * effects.n_steps
            del effects  # They would stay in memory beside the next attempt's.
            effects = integrated_gradients(experiment, experiment.pairs, more_steps)
    effects.warn_if_incomplete(anatomy, _EFFECTS_TOLERANCE, "Raise n_steps")
    return effects


def _needs_more_steps(effects: GradientEffects, anatomy: Anatomy) -> bool:
    """Return whether integrated gradients fail to sum to the gap: in total or, while steps are few, pair by pair."""
    # Errors of opposite signs cancel in the total, which can then look complete by chance.
    allowed_error = _EFFECTS_TOLERANCE * float(effects.gaps.per_pair.abs().sum())
    if effects.n_steps < _PER_PAIR_CHECK_BELOW_STEPS and effects.per_pair_error > allowed_error:
        return True
    return effects.is_incomplete(anatomy, _EFFECTS_TOLERANCE)


def refine_for_circuit(experiment: Experiment, pairs: Sequence[Pair], effects: GradientEffects) -> GradientEffects:
    """Return the `effect` column of a found circuit, given the rough integrated gradients that its fit began with.

    Their steps are doubled until they add up to about the gap. If they don't by the limit, there is a warning.
    """
    anatomy = experiment.units.anatomy
    while effects.n_steps < _CIRCUIT_MOST_STEPS and effects.is_incomplete(anatomy, _CIRCUIT_TOLERANCE):
        effects = integrated_gradients(experiment, pairs, 2 * effects.n_steps)
    remedy = "`effects` takes more steps. The circuit's report and curve don't depend on them"
    effects.warn_if_incomplete(anatomy, _CIRCUIT_TOLERANCE, remedy)
    return effects
