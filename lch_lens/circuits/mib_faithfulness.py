"""`mib_curve`: faithfulness at the sizes of Mueller et al.'s benchmark MIB, and the benchmark's two areas.

Edges are ranked by their signed scores, and again by their absolute scores. For each share in `SHARES`, only that share
of each ranking is kept, and the faithfulness is measured. Where a norm follows the attention, as in Gemma 2, the passes
follow MIB and apply it to each target's own mixture of the heads.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from scipy.integrate import trapezoid
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.circuits.circuit import Circuit
from lch_lens.circuits.fitting.goals import KEEP
from lch_lens.circuits.fitting.measurements import CircuitTest, measure
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.circuits.measuring.precision_trials import report_trial
from lch_lens.circuits.unit_effects import Effects
from lch_lens.errors import CentroidError
from lch_lens.patching.baselines import BaselineName
from lch_lens.patching.precision import PrecisionName
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.tasks.task import Task
from lch_lens.tasks.task_data import Scope, task_data

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
"""The shares of a model's edges at which MIB measures faithfulness."""
_TRIAL_SHARE = 0.1
"""The circuit of this share of the edges decides whether a half-precision model is run in float32."""


@dataclass(frozen=True, repr=False)
class MibCurve:
    """Faithfulness with only the top edges kept, from `mib_curve`.

    Attributes:
        table: A row for each `share` of the edges: that `size`, the faithfulness of the top edges by `signed` and by
            `absolute` score, and the dtype that it was `computed_in`.
        cpr: The area under the `signed` curve. It rewards overshooting.
        cmd: The area between the `absolute` curve and 1. Lower is better.
    """

    table: pd.DataFrame
    cpr: float
    cmd: float

    def __repr__(self) -> str:
        table = self.table.drop(columns="computed_in").to_string(index=False, float_format="{:.3g}".format)
        return f"CPR {self.cpr:.3g} and CMD {self.cmd:.2g}\n{table}"


@public
def mib_curve(
    model: nn.Module,
    task: Task,
    scores: Effects,
    circuit: Circuit | None = None,
    *,
    baseline: BaselineName | None = None,
    reference: Any = None,
    batch_size: int | None = None,
    processor: Any = None,
    progress: bool = True,
    distributed: bool = False,
    precision: PrecisionName = "auto",
    **model_kwargs: Any,
) -> MibCurve:
    """Return the faithfulness of the top 0.1% to 100% of edges, and MIB's two areas, by trapezoids on a linear axis.

    Args:
        model: The model.
        task: The pairs to test on. Use other pairs than the scores were measured on.
        scores: Every edge's score, from `effects` or `Effects.from_mib`.
        circuit: A circuit of edges, which then come first in both rankings. The scores order the rest.
        baseline: What a removed edge carries, as in `effects`.
        reference: The data for a mean baseline, as in `effects`.
        batch_size: How many pairs go in one pass. Defaults to a size that suits the model and the prompts.
        processor: The tokenizer or image processor. Defaults to the model's.
        progress: Show a progress bar.
        distributed: Share the pairs among the processes of a `torchrun` job.
        precision: For a model in half precision. "auto" computes in float32 unless a trial shows that rounding is
            harmless, "float32" always does, and "model" never does.
        **model_kwargs: Arguments of the model's forward pass, `prepend_bos` and `template_options`.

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
    score_table = scores.to_frame()
    scores_are_of_edges = "source" in score_table and "position" not in score_table
    circuit_is_of_edges = circuit is None or circuit.units == ["edges"]
    if not (scores_are_of_edges and circuit_is_of_edges):
        raise CentroidError('MIB\'s curve is of edges. Take the scores and any circuit with units="edges".')
    if not baseline and reference is not None:
        baseline = "mean"
    settings = RunSettings(
        batch_size=batch_size,
        processor=processor,
        progress=progress,
        distributed=distributed,
        precision=precision,
        model_kwargs=model_kwargs,
    )
    scope = Scope("edges", layers=None, by_position=False, baseline=baseline)
    with task_data(model, task, scope, "Curve", settings=settings) as data:
        assert isinstance(data.units, EdgeTable)
        data.units.graph.require_known_to_mib("Use Circuit.evaluate, or a found circuit's curve")
        data.units.renormalises = True
        rankings = _rank_edges(data.units, score_table, circuit)
        table = _faithfulness_table(Experiment(data, baseline_for(data, reference=reference)), rankings)
    cpr = trapezoid(table["signed"].to_numpy(), SHARES)
    cmd = trapezoid(abs(1 - table["absolute"].to_numpy()), SHARES)
    return MibCurve(table, float(cpr), float(cmd))


def _rank_edges(units: UnitSet, scores: pd.DataFrame, circuit: Circuit | None) -> dict[str, Int[Tensor, " edge"]]:
    """Return the ids of all edges by "signed" and by "absolute" score, best first, but after any circuit's edges."""
    ids = units.ids(scores)
    if len(ids) != units.count:
        raise CentroidError(f"These are the scores of {len(ids):,} edges, and this model has {units.count:,}.")
    circuit_ids = ids[:0] if circuit is None else units.ids(circuit.to_frame())
    rankings = {}
    for name, values in {"signed": scores["effect"], "absolute": scores["effect"].abs()}.items():
        by_score = ids[np.argsort(-values.to_numpy(), kind="stable")]
        outside_circuit = by_score[~torch.isin(by_score, circuit_ids)]
        rankings[name] = torch.cat([circuit_ids, outside_circuit])
    return rankings


def _faithfulness_table(experiment: Experiment, rankings: dict[str, Int[Tensor, " edge"]]) -> pd.DataFrame:
    """Keep only the top edges of each ranking at each of MIB's shares, and return the table of `MibCurve`."""
    n_edges = experiment.units.count
    sizes = [int(share * n_edges) for share in SHARES]
    tests: dict[tuple[str, int], CircuitTest] = {}
    for name, ranking in rankings.items():
        tests |= {(name, size): CircuitTest(ranking[:size], (KEEP,)) for size in sizes}
    trial_ids = rankings["absolute"][: int(_TRIAL_SHARE * n_edges)]
    experiment.choose_precision(partial(report_trial, experiment, trial_ids), experiment.pairs)
    measurements = measure(experiment, experiment.pairs, tests)

    table = pd.DataFrame({"share": SHARES, "size": sizes})
    for name in rankings:
        table[name] = [measurements.figures((name, size))["faithfulness"].value for size in sizes]
    return table.assign(computed_in=measurements.computed_in)
