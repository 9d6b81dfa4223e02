"""Effects by gradients in the mask.

The centroid of the span from a unit to the metric, times the unit's change from its baseline, is ``∂m/∂k``. Taken at
the whole model it is attribution patching. Averaged along the path on which every `k` goes from 0 to 1, it is
integrated gradients, and the effects add up to the gap ``m(M) − m(∅)``.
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
from lch_lens.patching.units.unit_set import Mask
from lch_lens.tasks.pairs import Pair

STEPS = 5
_MOST_STEPS = 160
_WITHIN = 0.02
_MOST_STEPS_FOR_A_CIRCUIT = 24
_WITHIN_FOR_A_CIRCUIT = 0.1


@dataclass(frozen=True)
class Integrated:
    """Every unit's effect on some pairs."""

    totals: EffectTotals
    gaps: Gaps
    n_steps: int
    misses: float
    """How far each example's own effects are from adding up to its gap, summed."""

    @property
    def completeness(self) -> float:
        """The sum of all effects as a share of the gap."""
        return float(self.totals.total.sum() / self.gaps.each.sum())

    def misses_the_gap(self, anatomy: Anatomy, within: float = _WITHIN) -> bool:
        """Return whether there is a gap, and the effects are far from adding up to it."""
        return not self.gaps.why_unusable(anatomy) and abs(self.completeness - 1) > within

    def warn_if_incomplete(self, anatomy: Anatomy, remedy: str, within: float = _WITHIN) -> None:
        """Point out effects that don't add up to the gap."""
        if self.misses_the_gap(anatomy, within):
            warn(
                f"With {self.n_steps} steps, the path effects sum to {self.completeness:.1%} of the gap, so they are "
                f"uncertain. The path can be rough under a mean or zero baseline, or where experts switch. {remedy}."
            )


def integrated_gradients(patcher: PairPatcher, empty: Mask, n_steps: int) -> Float[Tensor, "pair position unit"]:
    """Return each unit's share of the gap, by Gauss-Legendre quadrature."""
    total = None
    for node, weight in zip(*np.polynomial.legendre.leggauss(n_steps), strict=True):
        slopes = patcher.gradients((empty + (1 + node) / 2)[None, None])[1][0] * (weight / 2)
        total = slopes if total is None else total.add_(slopes)
    assert total is not None
    return total


def integrate(experiment: Experiment, pairs: Sequence[Pair], n_steps: int) -> Integrated:
    """Return the effects by integrated gradients; or with no steps, by the gradient at the whole model."""
    totals, parts, misses = EffectTotals(), [], 0.0
    for patcher in experiment.patchers(pairs):
        empty = experiment.units.mask(torch.arange(0, device="cpu"), experiment.n_positions(patcher.batch))
        if n_steps:
            found = integrated_gradients(patcher, empty, n_steps)
            parts.append(Gaps.of(patcher, patcher.clean_metric, patcher.metrics([empty])[0]))
            misses += float((found.sum(dim=(1, 2)).cpu() - parts[-1].each).abs().sum())
        else:
            clean, found = (each[0] for each in patcher.gradients((empty + 1)[None, None]))
            parts.append(Gaps.of(patcher, clean, clean * math.nan))
        totals.add(found)
    processes = experiment.processes
    return Integrated(
        totals.gathered(processes), Gaps.gathered(parts, processes), n_steps, sum(processes.gather(misses))
    )


def integrate_closely(experiment: Experiment, n_steps: int | None) -> Integrated:
    """Integrate over all pairs. Unless `n_steps` is given, take enough for the effects to add up to the gap."""
    anatomy = experiment.units.anatomy

    def is_rough(found: Integrated) -> bool:
        # Examples' errors can cancel in the total, so for a while they count one by one.
        is_each_rough = found.n_steps < 20 and found.misses > _WITHIN * float(found.gaps.each.abs().sum())
        return is_each_rough or found.misses_the_gap(anatomy)

    found = integrate(experiment, experiment.pairs, n_steps or STEPS)
    while n_steps is None and found.n_steps < _MOST_STEPS and is_rough(found):
        found = integrate(experiment, experiment.pairs, 2 * found.n_steps)
    found.warn_if_incomplete(anatomy, "Raise n_steps")
    return found


def refined(experiment: Experiment, pairs: Sequence[Pair], found: Integrated) -> Integrated:
    """Return effects for a circuit's table: those that its fit began with, or with more steps if they miss the gap."""
    anatomy = experiment.units.anatomy
    while found.n_steps < _MOST_STEPS_FOR_A_CIRCUIT and found.misses_the_gap(anatomy, _WITHIN_FOR_A_CIRCUIT):
        found = integrate(experiment, pairs, 2 * found.n_steps)
    remedy = "`effects` takes more steps. The circuit's report and curve don't depend on them"
    found.warn_if_incomplete(anatomy, remedy, _WITHIN_FOR_A_CIRCUIT)
    return found
