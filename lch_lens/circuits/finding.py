"""`find`: splitting a task, fitting a circuit on one part, and testing it on the other."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.calls import public, warn
from lch_lens.circuits.circuit import Circuit
from lch_lens.circuits.circuit_definition import CircuitDefinition
from lch_lens.circuits.fitting.curve import report_and_curve
from lch_lens.circuits.fitting.fitter import Fitter, Sparing
from lch_lens.circuits.fitting.goals import GOALS, KEEP, REMOVE, Demand, GoalName
from lch_lens.circuits.fitting.knockout_damage import KnockoutDamage
from lch_lens.circuits.fitting.knockout_report import (
    SideEffectTest,
    has_lone_answers,
    knockout_baseline,
    with_probability,
)
from lch_lens.circuits.fitting.measurements import with_figures_under_means
from lch_lens.circuits.fitting.pair_splits import PairSplit, split_pairs
from lch_lens.circuits.fitting.report import Report
from lch_lens.circuits.fitting.retention import RetainedSplit, RetainRequest, source_of, text_to_fit, text_to_report
from lch_lens.circuits.fitting.size_search import SizeSearch
from lch_lens.circuits.measuring.effect_table import EffectTable
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for, means_over
from lch_lens.circuits.measuring.gaps import warn_if_model_fails_task, warn_if_unaligned
from lch_lens.circuits.measuring.integrated_gradients import refine_for_circuit
from lch_lens.circuits.measuring.precision_trials import path_trial
from lch_lens.circuits.provenance import Provenance
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.models.architecture import Architecture
from lch_lens.patching.baselines import MEANS, BaselineName
from lch_lens.patching.means import TooFewTokens
from lch_lens.patching.precision import PrecisionName
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.unit_choice import as_list, saes_in
from lch_lens.reference.reference import Reference
from lch_lens.reference.stored_means import StoredMeans, model_name
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.task import Task
from lch_lens.tasks.task_data import Scope, TaskData, task_data

_DEFAULT_SIZE = 50
_DEFAULT_SIZE_LIMIT = 1000
"""With a target error and no size, the most units that the circuit may have."""
_VALIDATION_SHARE = 0.25
"""With a target error, the share of the used pairs on which the error is judged, and which aren't fitted on."""


@public
def find(
    model: nn.Module,
    task: Task,
    size: int | None = None,
    units: str | nn.Module | Sequence[str | nn.Module] = "neurons",
    baseline: BaselineName | None = None,
    by_position: bool = False,
    *,
    goal: GoalName = "both",
    error: float | None = None,
    held_out: float = 0.25,
    layers: int | Iterable[int] | None = None,
    reference: Any = None,
    retain: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    processor: Any = None,
    progress: bool = True,
    distributed: bool = False,
    precision: PrecisionName = "auto",
    **model_kwargs: Any,
) -> Circuit:
    """Find a small set of units that carries a behaviour, and test it on unseen pairs.

    Args:
        model: A model of any supported kind.
        task: The behaviour.
        size: How many units or edges. Defaults to 50, or to all if there are fewer. With `error` it is the most
            to take, and defaults to 1,000.
        units: The kinds of unit to choose from, as in `effects`.
        baseline: What a removed unit becomes, as in `effects`. Under "remove" with text to retain, it defaults to
            "mean" even if the task has counterfactuals, since that is the edit which `knockout` makes.
        by_position: Keep or remove a unit at each position on its own.
        goal: "keep": the behaviour stays when all other units are removed, so the `error` is low. "remove": it goes
            when only the circuit is removed, so the `remainder` is low, and the retained text is spared. "both": the
            error plus the remainder is low.
        error: Take the smallest circuit with this error; or under "remove", with this remainder. That is judged on a
            quarter of the pairs that aren't held out, which then aren't fitted on. If no circuit of up to `size`
            units has it there, the call is refused.
        held_out: The share of the pairs that have no part in the choice. Pairs that share a prompt stay on one side.
        layers: Take only these layers' units. The others run as usual.
        reference: The data for the means, as in `effects`. Defaults to the prompts that aren't held out; or under
            "remove", to the retained text that is fitted on.
        retain: What the circuit's knockout should leave alone: texts, chats or other data, as in `side_effects`, of
            which the first 128 count. Defaults to a little of the reference's data, or else of the model's own text,
            which is replies to ordinary requests if the prompts are chats. The report's `side_effects` are measured
            on it. Under "remove" they are measured on `retain[::4]`, and the circuit is fitted to spare the others.
        seed: For the split, the fitting and the random units.
        batch_size: How many pairs go in one pass. Defaults to a size that suits the model and the prompts.
        processor: The tokenizer or image processor. Defaults to the model's.
        progress: Show a progress bar.
        distributed: Share the pairs among the processes of a `torchrun` job.
        precision: For a model in half precision. "auto" computes in float32 unless a trial shows that rounding is
            harmless, "float32" always does, and "model" never does.
        **model_kwargs: Arguments of the model's forward pass, `prepend_bos` and `template_options`.

    Returns:
        The circuit, with its `report` and its `curve` against size.

    Example:
        >>> circuit = lch.circuits.find(model, lch.circuits.Task.example(), size=20)
        >>> circuit.report.error, circuit.report.remainder
    """
    retention, reference = RetainRequest.beside(retain, reference)
    spares = goal == "remove" and (retain is not None or retention.why_none(model, processor) is None)
    request = _Request(size, goal, error, held_out, seed, retention, spares)
    request.check()
    if by_position and "edges" in as_list(units):
        raise CentroidError("A circuit keeps an edge at every position. Leave out by_position; effects takes it.")
    if not baseline and (reference is not None or spares):
        baseline = "mean"
    settings = RunSettings(
        batch_size=batch_size,
        processor=processor,
        progress=progress,
        distributed=distributed,
        precision=precision,
        model_kwargs=model_kwargs,
    )
    with task_data(model, task, Scope(units, layers, by_position, baseline), "Find", settings=settings) as data:
        data.units.require_no_bottlenecks("find")
        definition = _fit_and_test(task, data, request, reference)
    return Circuit._from_definition(definition.with_provenance(processor=processor, saes=saes_in(units)))


@dataclass(frozen=True)
class _Request:
    """The arguments of `find` that say which circuit is wanted. They are described there."""

    size: int | None
    goal: GoalName
    error: float | None
    held_out: float
    seed: int
    retention: RetainRequest
    spares: bool
    """Whether the circuit is fitted to spare retained text."""

    def check(self) -> None:
        """Refuse an argument that is out of its range, before the model is run."""
        check_count("size", self.largest_size)
        check_count("seed", self.seed, least=0)
        check_choice("goal", self.goal, tuple(GOALS))
        if self.error is not None and not 0 < self.error < 1:
            raise CentroidError(
                f"error is the share of the behaviour that may stay unexplained, between 0 and 1, not {self.error}."
            )
        if not 0 <= self.held_out < 1:
            raise CentroidError(f"held_out is a share of the pairs, from 0 to below 1, not {self.held_out}.")

    @property
    def largest_size(self) -> int:
        """The most units that the circuit may have: the user's size, or its default."""
        if self.size is not None:
            return self.size
        return _DEFAULT_SIZE if self.error is None else _DEFAULT_SIZE_LIMIT

    @property
    def target_demand(self) -> Demand:
        """What `find`'s `error=` bounds: `REMOVE`'s remainder under the goal "remove", and otherwise `KEEP`'s error."""
        return REMOVE if self.goal == "remove" else KEEP


def _fit_and_test(task: Task, data: TaskData, request: _Request, reference: Any) -> CircuitDefinition:
    """Hold out some pairs, fit a circuit to the rest, test it, and return it with its effects, report and curve."""
    random = np.random.default_rng(request.seed)
    split = split_pairs(data.pairs, request.held_out, random)
    fitted_pairs = split.used
    validation_pairs: list[Pair] = []
    if request.error is not None:
        fitted_pairs, validation_pairs = split_pairs(split.used, _VALIDATION_SHARE, random)
    stored_means, retained = _means_and_retained_text(data, request, split.used, reference)
    means = None if stored_means is None else stored_means.means
    experiment = Experiment(data, baseline_for(data, means, reference))
    warn_if_unaligned(experiment)

    experiment.choose_precision(path_trial(experiment), fitted_pairs)
    knockout = knockout_baseline(experiment, means)
    sparing = None
    if retained.fitted and knockout is not None:
        # A target for the remainder is in the task's own metric, so that is then what is fitted.
        by_probability = has_lone_answers(data) and request.error is None
        sparing = Sparing(KnockoutDamage(experiment, knockout, retained.fitted), by_probability)
    fitter = Fitter(experiment, fitted_pairs, GOALS[request.goal], random, sparing)
    _require_enough_units(request, fitter.n_units)
    warn_if_model_fails_task(task, fitter.effects.gaps.clean)
    effects = fitter.effects if fitter.is_by_gradient else refine_for_circuit(experiment, fitted_pairs, fitter.effects)
    ids = _choose_units(fitter, request, validation_pairs or fitted_pairs)

    test_pairs = split.held_out or split.used
    side_effect_test = SideEffectTest(data, knockout, retained)
    report, curve = report_and_curve(
        fitter,
        ids,
        test_pairs,
        random,
        side_effect_test,
        held_out=bool(split.held_out),
        wants_held_out=request.held_out > 0,
    )
    if means is not None and data.baseline_name == "counterfactual":
        report = with_figures_under_means(report, experiment, means, test_pairs, ids)
    if request.goal == "remove":
        report = with_probability(report, experiment, test_pairs, ids)
    _warn_if_result_misleads(request, report, len(ids), fitter.n_units)

    table = EffectTable(data.units.names, effects.totals).rows(ids)
    provenance = replace(
        _provenance_of(data, split),
        goal=request.goal,
        means=stored_means,
        report=report,
        curve=curve,
        spared=retained.fitted_keys,
        by_probability=sparing is not None and sparing.by_probability,
        retained=list(retained.reported) or None,
    )
    return CircuitDefinition.checked(table, data.units.kinds, data.baseline_name, data.all_units.layers, provenance)


def _means_and_retained_text(
    data: TaskData, request: _Request, pairs: Sequence[Pair], reference: Any
) -> tuple[StoredMeans | None, RetainedSplit]:
    """Return the means that are saved with the circuit, and the text that its knockout should leave alone.

    Means over the task's own prompts keep whatever those prompts share, so they couldn't remove it. A fit that spares
    retained text takes them over that text instead, unless they are by position, which needs the prompts' template.
    """
    if request.spares and reference is None and data.baseline_name != "position_mean":
        retained = text_to_fit(data, request.retention)
        return _means_to_keep(data, pairs, source_of([row.example for row in retained.fitted])), retained
    means = _means_to_keep(data, pairs, reference)
    return means, text_to_fit(data, request.retention) if request.spares else text_to_report(data, request.retention)


def _means_to_keep(data: TaskData, pairs: Sequence[Pair], reference: Any) -> StoredMeans | None:
    """Return the means that are saved with the circuit: over the reference, or else over the pairs' prompts.

    If the baseline is no mean, they serve `report.under_means` and later calls such as `knockout`. Prompts that are too
    short for means then give None, and no error.
    """
    if isinstance(reference, Reference):
        return reference._means_for(data.units, data.preprocessor.kwargs)
    try:
        return StoredMeans.of(means_over(data, pairs, reference), data.units, data.preprocessor.kwargs)
    except TooFewTokens:
        if data.baseline_name in MEANS:
            raise
        return None


def _require_enough_units(request: _Request, n_units: int) -> None:
    """Refuse an exact size that is more than there are units. A default size, or a limit for `error`, may be more."""
    if request.size is not None and request.error is None and request.size > n_units:
        raise CentroidError(
            f"There are only {n_units} units to choose from, so no circuit has {request.size}. Pass a smaller "
            "size (--size)."
        )


def _choose_units(fitter: Fitter, request: _Request, validation_pairs: Sequence[Pair]) -> Int[Tensor, " chosen"]:
    """Fit the circuit of the requested size, or the smallest that has the requested error on the validation pairs."""
    if request.error is None:
        return fitter.fit(int(request.largest_size))
    search = SizeSearch(fitter, request.target_demand, request.error, validation_pairs)
    return search.smallest_circuit(request.largest_size)


def _warn_if_result_misleads(request: _Request, report: Report, size: int, n_units: int) -> None:
    """Warn if the circuit is all the units there are, or if it misses its target error on the report's pairs."""
    if size == n_units:
        warn(f"The circuit has all {size} units, so its figures say nothing of the mechanism. Pass a smaller size.")
    figure = request.target_demand.figure
    reached = getattr(report, figure)
    if request.error is not None and reached > request.error:
        warn(
            f"The circuit of {size} units has the target {figure} of {request.error} on the pairs that it was "
            f"judged on, but {reached:.3f} on the {'held-out' if report.held_out else 'fitted'} ones. More pairs would "
            "make that figure more certain."
        )


def _provenance_of(data: TaskData, split: PairSplit) -> Provenance:
    """Record the model, the tokenisation and the split that a circuit was found with, for later calls to check."""
    units = data.units
    return Provenance(
        model=model_name(units),
        counts=data.all_units.counts,
        target=None if data.target is None else data.target.name,
        left_out=data.left_out,
        architecture=Architecture.of(units.anatomy),
        prepend_bos=data.preprocessor.prepend_bos,
        had_bos=data.has_bos,
        template_options=data.preprocessor.template_options.to_remember(),
        fitted=frozenset(key for pair in split.used for key in (*pair.keys, *pair.text_keys)),
        held_out=sorted(pair.place for pair in split.held_out),
        graph=units.graph if isinstance(units, EdgeTable) else None,
    )
