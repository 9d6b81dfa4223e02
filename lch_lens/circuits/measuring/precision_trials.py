"""Miniatures of each kind of result, by which a call chooses between half precision and float32."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.circuits.measuring.exact_ablation import exact_effects
from lch_lens.circuits.measuring.experiment import Experiment
from lch_lens.circuits.measuring.integrated_gradients import integrate
from lch_lens.patching.precision import Figures
from lch_lens.tasks.pairs import Pair

_PATH_STEPS = 2


def gradient_trial(experiment: Experiment, pairs: Sequence[Pair]) -> Figures:
    """Return every unit's effect by attribution patching."""
    return Figures.of_effects(integrate(experiment, pairs, 0).totals.mean)


def path_trial(experiment: Experiment, pairs: Sequence[Pair]) -> Figures:
    """Return every unit's effect by integrated gradients, and each pair's gap."""
    found = integrate(experiment, pairs, _PATH_STEPS)
    # The order of the pairs follows their batches, whose size depends on the precision.
    gaps = found.gaps.each[found.gaps.places.argsort()]
    return Figures.of_effects(found.totals.mean) + Figures.of_shares(gaps.numpy(), float(gaps.abs().mean()))


def exact_trial(experiment: Experiment, ids: Int[Tensor, " chosen"], pairs: Sequence[Pair]) -> Figures:
    """Return the effect of removing each of some units alone."""
    return Figures.of_effects(exact_effects(experiment, pairs, ids).mean)


def report_trial(experiment: Experiment, ids: Int[Tensor, " chosen"], pairs: Sequence[Pair]) -> Figures:
    """Return how each pair's metric changes without any unit, with only a circuit, and without that circuit."""
    changes: dict[int, Tensor] = {}
    for patcher in experiment.patchers(pairs):
        length = experiment.n_positions(patcher.batch)
        kept = experiment.units.mask(ids, length)
        metrics = patcher.metrics([torch.zeros_like(kept), kept, 1 - kept])
        for pair, change in zip(patcher.batch.pairs, (patcher.clean_metric - metrics).T, strict=True):
            changes[pair.place] = change
    gathered = {place: row for share in experiment.processes.gather(changes) for place, row in share.items()}
    table = torch.stack([gathered[place] for place in sorted(gathered)])
    return Figures.of_shares(table.flatten().numpy(), gap=float(table[:, 0].abs().mean()))
