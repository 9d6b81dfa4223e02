"""Really removing a graph's nodes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from lch_lens.circuits.measuring.exact_ablation import exact_effects
from lch_lens.circuits.measuring.experiment import Experiment
from lch_lens.circuits.measuring.precision_trials import exact_trial

_AGREES_WITHIN = 1 / 3


def checked_nodes(experiment: Experiment, nodes: pd.DataFrame) -> pd.DataFrame:
    """Return the nodes, each with the `measured` effect of removing it alone."""
    ids = experiment.units.ids(nodes)
    experiment.choose_precision(partial(exact_trial, experiment, ids), experiment.pairs)
    measured = exact_effects(experiment, experiment.pairs, ids).mean
    larger = np.maximum(np.abs(measured), nodes["effect"].abs())
    return nodes.assign(measured=measured, disagrees=(nodes["effect"] - measured).abs() > _AGREES_WITHIN * larger)


def checked_sets(experiment: Experiment, nodes: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return what removing all of a graph's units does, and those that help; each beside as many random ones."""
    data, units, random, sets = experiment.data, experiment.units, np.random.default_rng(seed), dict[str, Any]()
    own = nodes[nodes["kind"] != "tokens"]
    for name, part in (("the graph", own), ("its helping units", own[own["effect"] > 0])):
        drawn = units.alike(ids := units.ids(part), random)
        sets |= {name: (ids, part["effect"].sum()), f"random units like {name}": (drawn[drawn >= 0], np.nan)}
    task, (pair,) = data.task[:], data.pairs
    task.metric = "prob_diff"
    chances = Experiment(replace(data, task=task, pairs=[replace(pair, answers=pair.answers[:1])]), experiment.baseline)
    found = []
    for patcher in (each.patcher(each.pairs) for each in (experiment, chances)):
        masks = (units.mask(ids, data.n_positions, inside=0) for ids, _ in sets.values())
        found.append(torch.cat([patcher.clean_metric, patcher.metrics(masks)[:, 0]]).numpy())
    rows = [(name, len(ids), predicted) for name, (ids, predicted) in sets.items()]
    table = pd.DataFrame(rows, columns=["removed", "size", "predicted"])
    return table.assign(measured=found[0][0] - found[0][1:], probability=found[1][1:], left=found[1][1:] / found[1][0])
