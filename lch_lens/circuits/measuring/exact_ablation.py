"""Activation patching: a unit's effect, measured by running the model with that unit alone at its baseline."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.sparse_masks import SparseMask
from lch_lens.tasks.pairs import Pair


def exact_effects(experiment: Experiment, pairs: Sequence[Pair], ids: Int[Tensor, " chosen"]) -> EffectTotals:
    """Return how far the metric falls when each unit in `ids` is removed alone, totalled over the pairs."""

    def remove_each(patcher: PairPatcher) -> Float[Tensor, "chosen pair"]:
        masks = (SparseMask.removing(unit_id) for unit_id in ids.split(1))
        return patcher.clean_metric - patcher.metrics(masks)

    totals = EffectTotals()
    for effects in experiment.map(remove_each, pairs):
        totals.add(effects.T)
    return totals.gather(experiment.processes)


def replace_estimates(table: pd.DataFrame, rows: pd.Index, exact: EffectTotals) -> None:
    """Overwrite the estimated effects in some rows of a table with measured ones, and mark the rows as `exact`."""
    table.loc[rows, "effect"] = exact.mean
    table.loc[rows, "stderr"] = exact.stderr
    table.loc[rows, "exact"] = True
