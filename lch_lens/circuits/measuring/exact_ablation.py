"""Effects by really removing each unit alone."""

from __future__ import annotations

from collections.abc import Sequence

from jaxtyping import Int
from torch import Tensor

from lch_lens.circuits.measuring.experiment import Experiment
from lch_lens.patching.totals import EffectTotals
from lch_lens.tasks.pairs import Pair


def exact_effects(experiment: Experiment, pairs: Sequence[Pair], ids: Int[Tensor, " chosen"]) -> EffectTotals:
    """Return ``m(M) − m(M without the unit)`` for some units."""
    totals, units = EffectTotals(), experiment.units
    for patcher in experiment.patchers(pairs):
        masks = (units.mask(one, experiment.n_positions(patcher.batch), inside=0) for one in ids.split(1))
        totals.add((patcher.clean_metric - patcher.metrics(masks)).T)
    return totals.gathered(experiment.processes)
