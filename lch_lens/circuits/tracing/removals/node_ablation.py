"""A graph's `checks`: really removing its units together, beside as many random ones."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int
from torch import Tensor

from lch_lens.circuits.tracing.removals.variants import Variant, VariantRunner
from lch_lens.patching.units.unit_set import UnitTable


class _Ablation(NamedTuple):
    """Units that are removed together, which make one row of a graph's `checks`."""

    name: str
    ids: Int[Tensor, " chosen"]
    predicted: float
    """The sum of the units' predicted effects. NaN for random units."""


def ablation_checks(runner: VariantRunner, nodes: pd.DataFrame, probability: float, seed: int) -> pd.DataFrame:
    """Return what removing units together does to the metric, and to the answer's unedited `probability`.

    The four rows remove all the graph's units, as many random ones, the units that help, and as many random ones.
    A target has no probability, so there it is NaN.
    """
    ablations = _ablations_to_check(runner.units, nodes, np.random.default_rng(seed))
    variants = [Variant(ablation.ids) for ablation in ablations]
    outcomes = runner.outcomes(variants, with_probability=runner.batch.target is None)
    rows = [
        (ablation.name, len(ablation.ids), ablation.predicted, outcome.fall, outcome.probability)
        for ablation, outcome in zip(ablations, outcomes, strict=True)
    ]
    checks = pd.DataFrame(rows, columns=["removed", "size", "predicted", "measured", "probability"])
    checks = checks.astype({"probability": float})
    return checks.assign(left=checks["probability"] / probability)


def _ablations_to_check(table: UnitTable, nodes: pd.DataFrame, random: np.random.Generator) -> list[_Ablation]:
    """Return the sets to remove for `Graph.checks`: all its units, and those that help, each with a random control.

    A control has one other unit of the same kind, layer and position for each unit, as far as there are any left.
    """
    units = nodes[nodes["kind"] != "tokens"]
    ablations = []
    for name, removed in (("the graph", units), ("its helping units", units[units["measured"] > 0])):
        ids = table.ids(removed)
        control = table.draw_similar(ids, random)
        ablations.append(_Ablation(name, ids, removed["effect"].sum()))
        ablations.append(_Ablation(f"random units like {name}", control[control >= 0], math.nan))
    return ablations
