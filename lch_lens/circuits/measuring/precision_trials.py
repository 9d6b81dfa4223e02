"""The trials by which a call on a half-precision model chooses between that precision and float32.

A trial is a miniature of the call's result, on a few pairs. `Experiment.choose_precision` runs it in both precisions,
and the call goes on in half precision only if the two agree. Each kind of result has its own trial, because rounding
harms some results much more than others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.circuits.measuring.exact_ablation import exact_effects
from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.circuits.measuring.integrated_gradients import attribution_patching, integrated_gradients
from lch_lens.patching.precision import N_LARGEST, TrialResult
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.sparse_masks import SparseMask
from lch_lens.tasks.pairs import Pair

_PATH_TRIAL_STEPS = 2
"""A trial compares two precisions, so its integral needn't be accurate."""

Trial = Callable[[Sequence[Pair]], TrialResult]


class _LargestEffects:
    """Takes the same few units' effects from each run of a trial: those that are largest in the first run."""

    def __init__(self) -> None:
        self._ids: Int[Tensor, " chosen"] | None = None

    def among(self, totals: EffectTotals) -> TrialResult:
        """Return those units' mean effects in one run."""
        if self._ids is None:
            self._ids = totals.largest(N_LARGEST).indices
        return TrialResult.of_effects(totals.select(self._ids).mean)


def gradient_trial(experiment: Experiment) -> Trial:
    """Return the trial that compares the largest effects by attribution patching between the two precisions."""
    largest = _LargestEffects()
    return lambda pairs: largest.among(attribution_patching(experiment, pairs).totals)


def path_trial(experiment: Experiment) -> Trial:
    """Return the trial that compares the largest integrated gradients, and each pair's gap, between the precisions."""
    largest = _LargestEffects()

    def trial(pairs: Sequence[Pair]) -> TrialResult:
        effects = integrated_gradients(experiment, pairs, _PATH_TRIAL_STEPS)
        # The order of the pairs follows their batches, whose size depends on the precision.
        task_order = effects.gaps.places.argsort()
        gaps = effects.gaps.per_pair[task_order]
        return largest.among(effects.totals) + TrialResult.of_shares(gaps.numpy(), float(gaps.abs().mean()))

    return trial


def exact_trial(experiment: Experiment, ids: Int[Tensor, " chosen"], pairs: Sequence[Pair]) -> TrialResult:
    """Return the effect of removing each unit in `ids` alone, to be compared between half precision and float32."""
    return TrialResult.of_effects(exact_effects(experiment, pairs, ids).mean)


def report_trial(experiment: Experiment, ids: Int[Tensor, " chosen"], pairs: Sequence[Pair]) -> TrialResult:
    """Return what the report of the circuit `ids` rests on, to be compared between half precision and float32.

    That is how far each pair's metric falls with no unit kept, with only the circuit kept, and with it removed.
    """

    def falls_of_batch(patcher: PairPatcher) -> dict[int, Tensor]:
        metrics = patcher.metrics([SparseMask.keeping(ids[:0]), SparseMask.keeping(ids), SparseMask.removing(ids)])
        places = [pair.place for pair in patcher.batch.pairs]
        return dict(zip(places, (patcher.clean_metric - metrics).T, strict=True))

    local_falls: dict[int, Tensor] = {}
    for falls in experiment.map(falls_of_batch, pairs):
        local_falls |= falls
    falls_by_place: dict[int, Tensor] = {}
    for share in experiment.processes.gather(local_falls):
        falls_by_place |= share
    # The order of the batches depends on the precision, so the pairs are put in the task's order.
    table = torch.stack([falls_by_place[place] for place in sorted(falls_by_place)])
    gaps = table[:, 0]
    return TrialResult.of_shares(table.flatten().numpy(), gap=float(gaps.abs().mean()))
