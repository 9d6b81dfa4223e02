"""`mib_curve`: faithfulness at the sizes of Mueller et al.'s benchmark, and its two areas."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.integrate import trapezoid
from torch import nn

from lch_lens.calls import public
from lch_lens.circuits.circuit import Circuit
from lch_lens.circuits.fitting.goals import KEEP
from lch_lens.circuits.fitting.report import measure
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.circuits.measuring.precision_trials import report_trial
from lch_lens.circuits.unit_effects import Effects
from lch_lens.errors import CentroidError
from lch_lens.tasks.task import Task
from lch_lens.tasks.task_data import Scope, task_data

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@dataclass(frozen=True, repr=False)
class MibCurve:
    """Faithfulness with only the top edges kept.

    Attributes:
        table: A row for each `share` of the edges: that `size`, and the faithfulness by `signed` and by `absolute`
            score.
        cpr: The area under the first. It rewards overshooting.
        cmd: The area between the second and 1. Lower is better.
    """

    table: pd.DataFrame
    cpr: float
    cmd: float

    def __repr__(self) -> str:
        table = self.table.to_string(index=False, float_format="{:.3g}".format)
        return f"CPR {self.cpr:.3g} and CMD {self.cmd:.2g}\n{table}"


@public
def mib_curve(
    model: nn.Module, task: Task, scores: Effects, circuit: Circuit | None = None, **options: Any
) -> MibCurve:
    """Return the faithfulness of the top 0.1% to 100% of edges, and MIB's two areas, by trapezoids on a linear axis.

    Args:
        model: The model.
        task: The pairs to test on. Use others than those that the scores are from.
        scores: Every edge's, from `effects` or `Effects.from_mib`.
        circuit: A circuit of edges, which then come first in both rankings. The scores order the rest.
        **options: `baseline`, `reference` and the `**options` of `effects`.

    Returns:
        The `table`, `cpr` and `cmd`.

    Example:
        >>> scores = lch.circuits.effects(model, task[:4], units="edges", method="gradient")
        >>> lch.circuits.mib_curve(model, task[4:], scores).cmd
    """
    if not isinstance(scores, Effects):
        raise CentroidError(
            'The curve needs every edge\'s score. Pass effects(..., units="edges"), and then any circuit.'
        )
    table, is_usable = scores.to_frame(), circuit is None or circuit.units == ["edges"]
    if not is_usable or "source" not in table or "position" in table:
        raise CentroidError('MIB\'s curve is of edges. Take the scores and any circuit with units="edges".')
    reference, baseline = options.pop("reference", None), options.pop("baseline", None)
    scope = Scope("edges", None, False, baseline or (None if reference is None else "mean"))
    with task_data(model, task, scope, "Curve", **options) as data:
        units, sizes = data.units, [int(share * data.units.count) for share in SHARES]
        if len(ids := units.ids(table)) != units.count:
            raise CentroidError(f"These are the scores of {len(ids):,} edges, and this model has {units.count:,}.")
        first, circuits = ids[:0] if circuit is None else units.ids(circuit.to_frame()), dict[Any, Any]()
        for name, values in (("signed", table["effect"]), ("absolute", table["effect"].abs())):
            order = ids[np.argsort(-values.to_numpy(), kind="stable")]
            order = torch.cat([first, order[~torch.isin(order, first)]])
            circuits |= {(name, size): (order[:size], (KEEP,)) for size in sizes}
        experiment = Experiment(data, baseline_for(data, reference=reference))
        top_tenth = circuits["absolute", int(0.1 * units.count)][0]
        experiment.choose_precision(partial(report_trial, experiment, top_tenth), data.pairs)
        measured = measure(experiment, data.pairs, circuits)
    signed, absolute = (
        np.array([measured.figures((name, size))["faithfulness"].value for size in sizes])
        for name in ("signed", "absolute")
    )
    curve = pd.DataFrame({"share": SHARES, "size": sizes, "signed": signed, "absolute": absolute})
    curve.attrs["computed_in"] = measured.computed_in
    return MibCurve(curve, float(trapezoid(signed, SHARES)), float(trapezoid(abs(1 - absolute), SHARES)))
