"""Running a finished circuit on a task: the set-up that its methods share, and `evaluate` and `stability`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import nn

from lch_lens.calls import warn
from lch_lens.circuits.circuit_baselines import means_had_bos, require_same_first_token
from lch_lens.circuits.circuit_definition import CircuitDefinition
from lch_lens.circuits.fitting.fitter import Fitter, Sparing
from lch_lens.circuits.fitting.goals import GOALS
from lch_lens.circuits.fitting.knockout_damage import KnockoutDamage
from lch_lens.circuits.fitting.knockout_report import (
    SideEffectTest,
    has_lone_answers,
    knockout_baseline,
    with_probability,
    with_side_effects,
)
from lch_lens.circuits.fitting.measurements import CircuitTest, measure, with_figures_under_means
from lch_lens.circuits.fitting.report import Report
from lch_lens.circuits.fitting.retention import RetainRequest, text_to_fit, text_to_report
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.circuits.measuring.gaps import warn_if_model_fails_task, warn_if_unaligned
from lch_lens.circuits.measuring.precision_trials import path_trial, report_trial
from lch_lens.circuits.provenance import Provenance
from lch_lens.errors import CentroidError
from lch_lens.patching.baselines import MEANS
from lch_lens.patching.means import Means
from lch_lens.patching.run_settings import RunSettings
from lch_lens.reference.stored_means import OtherModel
from lch_lens.tasks.task import Task
from lch_lens.tasks.task_data import Scope, TaskData, task_data


@dataclass(frozen=True, eq=False)
class CircuitOnTask:
    """A circuit that is ready to be run on one task."""

    task: Task
    experiment: Experiment
    """The task's tokenised pairs, all units that the circuit is chosen from, and their baseline."""
    table: pd.DataFrame
    """The circuit's units, with their positions as this task counts them."""
    provenance: Provenance


@contextmanager
def circuit_on_task(
    circuit: CircuitDefinition,
    model: nn.Module,
    task: Task,
    baseline: str | None,
    reference: Any,
    settings: RunSettings,
    label: str,
) -> Iterator[CircuitOnTask]:
    """Yield a circuit with a task's pairs and a baseline, checked and ready for `evaluate`, `edges` and the like.

    Args:
        baseline: The user's choice, or None for the circuit's own.
        reference: The data for means. Without it, the circuit's own means are used, or else the task's prompts.
        label: The title of the progress bar.
    """
    circuit.require_same_architecture(model)
    provenance = circuit.provenance
    baseline = baseline or circuit.default_baseline(reference)
    scope = Scope(circuit.kinds_and_saes(), circuit.layers, circuit.by_position, baseline, provenance.left_out)
    settings = provenance.with_tokenisation(settings)
    with task_data(model, task, scope, label, provenance.had_bos, settings=settings) as data:
        circuit.require_same_units(data.all_units)
        target = provenance.target if data.target is None else data.target.name
        circuit.require_before_target(data.all_units, data.left_out, target)
        data.units.require_no_bottlenecks("Testing or explaining a circuit")
        table = _at_same_words(circuit, data) if circuit.by_position else circuit.table
        means = _saved_means_as_baseline(provenance, data) if reference is None else None
        yield CircuitOnTask(task, Experiment(data, baseline_for(data, means, reference)), table, provenance)


def _at_same_words(circuit: CircuitDefinition, data: TaskData) -> pd.DataFrame:
    """Return a circuit's table with its positions shifted by one if the task has gained or lost a BOS token.

    Each unit then stays on the word that it was found at. A position that the task's prompts don't have is refused.
    """
    had_bos = circuit.provenance.had_bos
    has_bos = data.has_bos
    shift = 0 if had_bos is None or has_bos is None else int(has_bos) - int(had_bos)
    positions = circuit.table["position"] + shift
    if positions.min() < 0:
        raise CentroidError(
            "The circuit has units at the BOS token, and these prompts have none. Tokenise them with prepend_bos=True. "
            "A chat has only what its template writes, so for chats find the circuit again."
        )
    if positions.max() >= data.n_positions:
        raise CentroidError(
            f"The circuit has units at position {positions.max()}, which none of these prompts reaches. Use "
            "prompts of its own template, or a circuit that isn't by position."
        )
    return circuit.table.assign(position=positions)


def _saved_means_as_baseline(provenance: Provenance, data: TaskData) -> Means | None:
    """Return the means saved with a circuit, if they fit this run. None if it has none, or the baseline is no mean.

    Means of another model, or by position and with another BOS, are refused.
    """
    if data.baseline_name not in MEANS or provenance.means is None:
        return None
    means = provenance.means.for_units(data.units, data.preprocessor.kwargs).means
    if data.baseline_name == "position_mean":
        require_same_first_token(means_had_bos(means, provenance), data.has_bos, "these prompts")
    return means


def evaluate_circuit(circuit: CircuitOnTask, retention: RetainRequest) -> Report:
    """Keep only the circuit, and then remove only it, on every pair of the task, and return its report."""
    experiment = circuit.experiment
    data = experiment.data
    warn_if_unaligned(experiment)
    ids = data.units.ids(circuit.table)
    retained = text_to_report(data, retention, circuit.provenance.spared)
    experiment.choose_precision(partial(report_trial, experiment, ids), data.pairs)
    measurements = measure(experiment, data.pairs, {"circuit": CircuitTest(ids, GOALS["both"])})
    warn_if_model_fails_task(circuit.task, measurements.gaps.clean)
    report = measurements.report("circuit", _count_fitted_pairs(circuit.provenance, data), data.n_skipped)

    if circuit.provenance.goal == "remove":
        report = with_probability(report, experiment, data.pairs, ids)

    means = _means_beside_counterfactuals(circuit)
    side_effects = SideEffectTest(data, knockout_baseline(experiment, means), retained).measure([ids])
    report = with_side_effects(report, side_effects if isinstance(side_effects, str) else side_effects[0])
    return report if means is None else with_figures_under_means(report, experiment, means, data.pairs, ids)


def _means_beside_counterfactuals(circuit: CircuitOnTask) -> Means | None:
    """Return the means that `knockout` would take, if the circuit is run against counterfactuals and has any."""
    data = circuit.experiment.data
    stored_means = circuit.provenance.means
    if data.baseline_name != "counterfactual" or stored_means is None:
        return None
    try:
        return stored_means.for_units(data.units, data.preprocessor.kwargs).means
    except OtherModel:  # On a fine-tune, `knockout` refuses these means too, so there is no such edit to report.
        return None


def _count_fitted_pairs(provenance: Provenance, data: TaskData) -> int | None:
    """Return a report's `n_fitted`: how many of a task's prompts the circuit's fit saw. None if that isn't recorded."""
    if provenance.fitted is None:
        return None
    count = 0
    for pair in data.pairs:
        # A prompt is recognised by its tokens or by its text, since two libraries may tokenise one text differently.
        prompt_keys = {pair.keys[0], *pair.text_keys[:1]}
        if prompt_keys & provenance.fitted:
            count += 1
    return count


def share_chosen_again(
    circuit: CircuitOnTask, retention: RetainRequest, n_resamples: int, seed: int
) -> Float[np.ndarray, " chosen"]:
    """Refit a circuit to bootstrap resamples, for `stability`, and return the share of fits that keep each unit."""
    experiment = circuit.experiment
    pairs = experiment.pairs
    ids = experiment.units.ids(circuit.table)
    if len({pair.keys for pair in pairs}) < 2:
        raise CentroidError("Every resample of one example is that example. Give a task of several.")
    experiment.choose_precision(path_trial(experiment), pairs)
    goal = GOALS[circuit.provenance.goal or "both"]
    sparing = _sparing_as_in_find(circuit, retention)
    random = np.random.default_rng(seed)
    is_chosen = []
    for _ in range(n_resamples):
        resample = [pairs[index] for index in random.integers(len(pairs), size=len(pairs))]
        refitted_ids = Fitter(experiment, resample, goal, random, sparing).fit(len(ids))
        is_chosen.append(np.isin(ids, refitted_ids))
    return np.mean(is_chosen, axis=0)


def _sparing_as_in_find(circuit: CircuitOnTask, retention: RetainRequest) -> Sparing | None:
    """Return how to spare retained text in a circuit's refits, or None if its own fit spared none."""
    provenance = circuit.provenance
    if not provenance.spared:
        if retention.retain is not None:
            raise CentroidError(
                "This circuit wasn't fitted to spare any text, so nor are its refits. Leave out retain=."
            )
        return None
    experiment = circuit.experiment
    baseline = knockout_baseline(experiment, _means_beside_counterfactuals(circuit))
    if baseline is None:
        raise CentroidError("The refits need means of this model, to spare the retained text. Pass reference=.")
    retained = text_to_fit(experiment.data, retention)
    if not retained.fitted:
        raise CentroidError("The circuit was fitted to spare some data, and so are its refits. Pass that as retain=.")
    if retention.retain is None and retained.fitted_keys.isdisjoint(provenance.spared):
        warn(
            "The circuit was fitted to spare other text than its refits are, which lowers the shares. Pass the retain= "
            "or reference= that find had."
        )
    by_probability = provenance.by_probability and has_lone_answers(experiment.data)
    return Sparing(KnockoutDamage(experiment, baseline, retained.fitted), by_probability)
