"""`Graph.regroup`: setting a graph's pass up again on its model, to measure the user's groups."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from lch_lens.circuits.measuring.experiment import Experiment
from lch_lens.circuits.tracing.grouping.group_removal import GroupRemoval
from lch_lens.circuits.tracing.grouping.group_tables import with_groups
from lch_lens.circuits.tracing.grouping.node_choice import NodeChoice, regrouped
from lch_lens.circuits.tracing.node_gradients import PromptEffects
from lch_lens.circuits.tracing.node_units import node_units_of
from lch_lens.circuits.tracing.removals.variants import VariantRunner
from lch_lens.errors import CentroidError
from lch_lens.models import anatomy_of
from lch_lens.models.rounding import tolerance
from lch_lens.patching.baselines import Baseline, Counterfactual
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.unit_set import UnitTable
from lch_lens.reference.stored_means import OtherModel, StoredMeans
from lch_lens.tasks.task_data import Scope, pair_data, prompt_preprocessor

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

_LEAST_TOLERANCE = 1e-3
"""In any dtype, two metrics count as the same if they differ by no more than this share of their size, or of 1."""


def regroup(graph: Graph, model: nn.Module, moved: Mapping[str, NodeChoice], settings: RunSettings) -> Graph:
    """Return the graph in which some nodes have moved to other groups, with all its groups and their edges measured."""
    groups = regrouped(graph, moved)
    grouped_tokens = {row for rows in groups.values() for row in rows} - set(graph._unit_nodes.index)
    if grouped_tokens - set(graph.swaps["node"]):
        raise CentroidError("This graph's tokens weren't swapped, so no group can hold one. Trace it with check=True.")
    with _runner_of(graph, model, settings) as runner:
        units = graph._unit_nodes
        vectors = PromptEffects(runner.units, runner.experiment.baseline, runner.batch).nodes(runner.units.ids(units))
        return with_groups(graph, GroupRemoval(graph, runner, dict(zip(units.index, vectors, strict=True))), groups)


@contextmanager
def _runner_of(graph: Graph, model: nn.Module, settings: RunSettings) -> Iterator[VariantRunner]:
    """Yield a runner of the pass that a graph was measured on. Refuse a model that doesn't make that pass."""
    prompt = graph._prompt
    if prompt is None:
        raise CentroidError(
            "This graph's file is too old to hold its prompt. Trace the prompt again, and regroup that."
        )
    circuit = graph.to_circuit()._definition
    circuit.require_same_architecture(model)
    anatomy = anatomy_of(model)
    allowed_share = max(_LEAST_TOLERANCE, 4 * tolerance(anatomy.activation_template.dtype))
    settings = replace(
        settings,
        processor=circuit.provenance.processor,
        precision=prompt.precision,
        model_kwargs={**prompt.model_kwargs, **settings.model_kwargs},
    )
    preprocessor = prompt_preprocessor(anatomy, [], settings)
    preprocessor.find_tokenizer()  # A masked model's answer is read at its mask token.
    baseline_name = str(circuit.baseline)
    scope = Scope(circuit.kinds_and_saes(), layers=None, by_position=True, baseline=baseline_name)
    pairs = [prompt.pair(graph._counterfactual)]

    with pair_data(
        pairs, prompt.target or "logit_diff", preprocessor, scope, baseline_name, "Regroup", settings
    ) as data:
        circuit.require_same_units(data.all_units)
        assert circuit.provenance.means is not None
        try:
            means = circuit.provenance.means.for_units(data.units, preprocessor.kwargs)
        except OtherModel as error:
            raise _other_model_error(graph, "its weights or its units' values differ") from error
        units = node_units_of(data, data.batch(pairs))
        baseline = Counterfactual() if graph._has_counterfactual else _mean_baseline(means, units)
        runner = VariantRunner(Experiment(replace(data, units=units), baseline))
        if abs(runner.metric - graph.metric) > allowed_share * max(abs(graph.metric), 1):
            raise _other_model_error(graph, f"its metric is {runner.metric:.4g}, and the graph's is {graph.metric:.4g}")
        yield runner


def _mean_baseline(stored: StoredMeans, units: UnitTable) -> Baseline:
    """Return the baseline of a graph's units. Tokens are swapped and never take theirs, so zeros stand for it."""
    zeros = {group.key: torch.zeros(group.width, device="cpu") for group in units.groups if group.kind == "tokens"}
    return replace(stored.means, overall={**zeros, **stored.means.overall}).baseline("mean", units)


def _other_model_error(graph: Graph, cause: str) -> CentroidError:
    """Return the error for a model on which a graph's figures don't hold. `cause` says how it differs."""
    return CentroidError(
        f"This isn't {graph._provenance.model} as the graph was traced on it: {cause}. Pass that model, with the same "
        "hooks, edits and arguments, or trace this one."
    )
