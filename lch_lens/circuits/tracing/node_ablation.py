"""Checking a graph: really removing its nodes, alone and together, to compare with what gradients predicted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.circuits.measuring.exact_ablation import exact_effects
from lch_lens.circuits.measuring.experiment import Experiment
from lch_lens.circuits.measuring.precision_trials import exact_trial
from lch_lens.data.pass_limit import Part
from lch_lens.patching.units.sparse_masks import SparseMask

_AGREES_WITHIN = 1 / 3
"""A predicted and a measured effect agree if they differ by no more than this share of the larger."""


class _Ablation(NamedTuple):
    """Units that are removed together, which make one row of a graph's `checks`."""

    name: str
    ids: Int[Tensor, " chosen"]
    predicted: float
    """The sum of the units' predicted effects. NaN for random units."""


def with_measured_effects(experiment: Experiment, nodes: pd.DataFrame) -> pd.DataFrame:
    """Return the nodes with the `measured` effect of removing each alone, and whether it `disagrees` with `effect`."""
    ids = experiment.units.ids(nodes)
    experiment.choose_precision(partial(exact_trial, experiment, ids), experiment.pairs)
    measured = exact_effects(experiment, experiment.pairs, ids).mean
    larger = np.maximum(np.abs(measured), nodes["effect"].abs())
    disagrees = (nodes["effect"] - measured).abs() > _AGREES_WITHIN * larger
    return nodes.assign(measured=measured, disagrees=disagrees)


def ablation_checks(experiment: Experiment, nodes: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return a graph's `checks`: what removing units together does to the metric and to the answer's probability.

    The four rows remove all the graph's units, as many random ones, the units that help, and as many random ones.
    """
    ablations = _ablations_to_check(experiment, nodes, np.random.default_rng(seed))
    metrics = _metrics_before_and_after(experiment, ablations)

    # Without `versus`, "prob_diff" is the answer's probability.
    (pair,) = experiment.pairs
    toward_only = replace(pair, answers=pair.answers[:1])
    of_probability = Experiment(replace(experiment.data, metric="prob_diff", pairs=[toward_only]), experiment.baseline)
    probabilities = _metrics_before_and_after(of_probability, ablations)

    rows = [(ablation.name, len(ablation.ids), ablation.predicted) for ablation in ablations]
    return pd.DataFrame(rows, columns=["removed", "size", "predicted"]).assign(
        measured=metrics[0] - metrics[1:],
        probability=probabilities[1:],
        left=probabilities[1:] / probabilities[0],
    )


def _ablations_to_check(experiment: Experiment, nodes: pd.DataFrame, random: np.random.Generator) -> list[_Ablation]:
    """Return the sets to remove for `Graph.checks`: all its units, and those that help, each with a random control.

    A control has one other unit of the same kind, layer and position for each unit, as far as there are any left.
    """
    units = nodes[nodes["kind"] != "tokens"]
    ablations = []
    for name, removed in (("the graph", units), ("its helping units", units[units["effect"] > 0])):
        ids = experiment.units.ids(removed)
        control = experiment.units.draw_similar(ids, random)
        ablations.append(_Ablation(name, ids, removed["effect"].sum()))
        ablations.append(_Ablation(f"random units like {name}", control[control >= 0], math.nan))
    return ablations


def _metrics_before_and_after(experiment: Experiment, ablations: Sequence[_Ablation]) -> Float[np.ndarray, " run"]:
    """Return the metric of the experiment's one pair: first for the unedited model, and then under each ablation."""
    masks = [SparseMask.removing(ablation.ids) for ablation in ablations]

    def run_masks(part: Part) -> Float[Tensor, " run"]:
        patcher = experiment.patcher(experiment.pairs, part.copies)
        return torch.cat([patcher.clean_metric, patcher.metrics(masks)[:, 0]])

    (metrics,) = experiment.map_parts(run_masks, experiment.pairs)  # Every process of a job runs this one pair.
    return metrics.numpy()
