"""`find`: splitting a task, fitting a circuit on one part, and testing it on the other."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from lch_lens.calls import public, warn
from lch_lens.circuits.circuit import Circuit
from lch_lens.circuits.fitting.curve import tested
from lch_lens.circuits.fitting.fitter import Fitter
from lch_lens.circuits.fitting.goals import GOALS, KEEP, REMOVE, Demand, GoalName
from lch_lens.circuits.fitting.report import also_under_means, measure
from lch_lens.circuits.formats.provenance import Provenance
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for, means_over
from lch_lens.circuits.measuring.gaps import warn_if_not_done, warn_if_unaligned
from lch_lens.circuits.measuring.integrated_gradients import refined
from lch_lens.circuits.measuring.precision_trials import path_trial
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.models.architecture import Architecture
from lch_lens.patching.baselines import MEANS, BaselineName
from lch_lens.patching.means import TooFewTokens
from lch_lens.patching.units.kinds import as_list, saes_in
from lch_lens.reference.reference import Reference
from lch_lens.reference.stored_means import StoredMeans, model_name
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.task import Task
from lch_lens.tasks.task_data import Scope, TaskData, task_data

_USUAL_SIZE, _MOST_FOR_AN_ERROR = 50, 1000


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
    seed: int = 0,
    **options: Any,
) -> Circuit:
    """Find a small set of units that carries a behaviour, and test it on unseen pairs.

    Args:
        model: A model of any supported kind.
        task: The behaviour.
        size: How many units or edges. Defaults to 50, or to all if there are fewer. With `error` it is the most
            to take, and defaults to 1,000.
        units: As in `effects`.
        baseline: As in `effects`.
        by_position: Keep or remove a unit at each position on its own.
        goal: "keep": the behaviour stays when all other units are removed, so the `error` is low. "remove": it goes
            when only the circuit is removed, so the `remainder` is low. "both": the sum of the two is low.
        error: Take the smallest circuit with this error; or under "remove", with this remainder. That is judged on a
            quarter of the pairs that aren't held out, which then aren't fitted on. If no circuit of up to `size`
            units has it there, the call is refused.
        held_out: The share of the pairs that have no part in the choice. Pairs that share a prompt stay on one side.
        layers: Take only these layers' units. The others run as usual.
        reference: The data for the means, as in `effects`. Left out: the prompts that aren't held out.
        seed: For the split, the fitting and the random units.
        **options: `batch_size`, `processor`, `progress`, `distributed`, `precision` and the model's own arguments, as
            in `effects`.

    Returns:
        The circuit, with its `report` and its `curve` against size.

    Example:
        >>> circuit = lch.circuits.find(model, lch.circuits.Task.example(), size=20)
        >>> circuit.report.error, circuit.report.remainder
    """
    is_size_exact = size is not None and error is None
    size = (_USUAL_SIZE if error is None else _MOST_FOR_AN_ERROR) if size is None else size
    check_count("size", size)
    check_count("seed", seed, least=0)
    check_choice("goal", goal, tuple(GOALS))
    if error is not None and not 0 < error < 1:
        raise CentroidError(
            f"error is the share of the behaviour that may stay unexplained, between 0 and 1, not {error}."
        )
    if not 0 <= held_out < 1:
        raise CentroidError(f"held_out is a share of the pairs, from 0 to below 1, not {held_out}.")
    if by_position and "edges" in as_list(units):
        raise CentroidError("A circuit keeps an edge at every position. Leave out by_position; effects takes it.")
    scope = Scope(units, layers, by_position, baseline or (None if reference is None else "mean"))
    with task_data(model, task, scope, "Find", **options) as data:
        data.units.require_no_bottlenecks("find")
        random, table, preprocessor = np.random.default_rng(seed), data.units, data.preprocessor
        used, unseen = _split(data.pairs, held_out, random)
        fitted, validation = (used, []) if error is None else _split(used, 0.25, random)
        stored = _means(data, used, reference)
        means = None if stored is None else stored.means
        experiment = Experiment(data, baseline_for(data, means, reference))
        warn_if_unaligned(experiment)
        experiment.choose_precision(partial(path_trial, experiment), fitted)
        fitter = Fitter(experiment, fitted, GOALS[goal], random)
        if is_size_exact and size > len(fitter.means):
            raise CentroidError(
                f"There are only {len(fitter.means)} units to choose from, so no circuit has {size}. Pass a smaller "
                "size (--size)."
            )
        warn_if_not_done(task, fitter.effects.gaps.clean)
        effects = refined(experiment, fitted, fitter.effects).totals
        demand = REMOVE if goal == "remove" else KEEP
        ids = fitter.fit(int(size)) if error is None else _smallest(fitter, size, demand, error, validation or fitted)
        report, curve = tested(fitter, ids, unseen or used, random, held_out=bool(unseen), wants_held_out=held_out > 0)
        if means is not None and data.baseline_name == "counterfactual":
            report = also_under_means(report, experiment, means, unseen or used, ids)
        known = Provenance(
            model=model_name(table),
            counts=table.counts,
            architecture=Architecture.of(table.anatomy),
            goal=goal,
            prepend_bos=preprocessor.prepend_bos,
            had_bos=data.has_bos,
            processor=options.get("processor"),
            fitted=frozenset(key for pair in used for key in (*pair.keys, *pair.text_keys)),
            held_out=sorted(pair.place for pair in unseen),
            means=stored,
            report=report,
            curve=curve,
            saes=saes_in(units),
            graph=getattr(table, "graph", None),
        )
    if len(ids) == len(fitter.means):
        warn(f"The circuit has all {len(ids)} units, so its figures say nothing of the mechanism. Pass a smaller size.")
    if error is not None and (reached := getattr(report, demand.figure)) > error:
        warn(
            f"The circuit of {len(ids)} units has the target {demand.figure} of {error} on the pairs that it was "
            f"judged on, but {reached:.3f} on the {'held-out' if unseen else 'fitted'} ones. More pairs would make "
            "that figure more certain."
        )
    rows = table.to_frame(ids).assign(effect=effects.mean[ids.numpy()], stderr=effects.stderr[ids.numpy()])
    return Circuit._whole(rows, known, table.kinds, data.baseline_name, table.layers)


def _means(data: TaskData, pairs: Sequence[Pair], reference: Any) -> StoredMeans | None:
    """Return the means that a circuit keeps. Under another baseline they serve only `knockout`, and may be None."""
    if isinstance(reference, Reference):
        return reference._means_for(data.units, data.preprocessor.kwargs)
    try:
        return StoredMeans.of(means_over(data, pairs, reference), data.units, data.preprocessor.kwargs)
    except TooFewTokens:
        if data.baseline_name in MEANS:
            raise
        return None


def _smallest(
    fitter: Fitter, most: int, demand: Demand, target: float, pairs: Sequence[Pair]
) -> Int[Tensor, " chosen"]:
    """Return the smallest circuit that meets a target on some pairs, to within 5% of its size."""
    units = fitter.experiment.units

    def missed(ids: Tensor, sizes: Iterable[int]) -> dict[int, float]:
        circuits: Any = {size: (units.first(ids, size), (demand,)) for size in sizes}
        measured = measure(fitter.experiment, pairs, circuits, quiet=True)
        return {size: measured.missed(size, demand).value for size in circuits}

    def cut(ids: Tensor) -> Tensor | None:
        # The figure needn't fall with every unit, so the sizes are first tried from the smallest up.
        sizes = sorted({*(round(1.5**power) for power in range(40) if 1.5**power < len(ids)), len(ids)})
        if (enough := next((size for size, own in missed(ids, sizes).items() if own <= target), None)) is None:
            return None
        too_few = max((size for size in sizes if size < enough), default=0)
        while enough - too_few > max(1, enough // 20):
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if missed(ids, [middle])[middle] <= target else (middle, enough)
        return units.first(ids, enough)

    if (first := cut(ranking := fitter.fit(most))) is None:
        reached = missed(ranking, [len(ranking)])[len(ranking)]
        raise CentroidError(
            f"Even the circuit of {len(ranking)} units misses the target {demand.figure} of {target}: it has "
            f"{reached:.3f}. Pass a larger size or a higher target. For that circuit itself, leave out error=."
        )
    second = cut(fitter.fit(len(first)))
    return first if second is None else second


def _split(pairs: Sequence[Pair], share: float, random: np.random.Generator) -> tuple[list[Pair], list[Pair]]:
    """Return the rest of the pairs, and about a share of them that have no prompt in common with the rest."""
    keys = np.unique([pair.keys for pair in pairs], return_inverse=True)[1].reshape(len(pairs), -1)
    # A counterfactual links two pairs only if it is some pair's prompt. One may serve every prompt.
    others = np.where(np.isin(keys[:, -1], keys[:, 0]), keys[:, -1], keys[:, 0])
    links = coo_array((np.ones(len(pairs)), (keys[:, 0], others)), shape=(keys.max() + 1,) * 2)
    groups = connected_components(links, directed=False)[1][keys[:, 0]]
    names, counts = np.unique(groups, return_counts=True)
    taken, room = set[int](), max(1, round(share * len(pairs))) if share else 0
    for index in random.permutation(len(names)):
        if counts[index] <= room and len(taken) + 1 < len(names):
            taken.add(names[index])
            room -= counts[index]
    if share and not taken and len(names) > 1:
        taken = {names[counts.argmin()]}
    return [p for p, g in zip(pairs, groups, strict=True) if g not in taken], [
        p for p, g in zip(pairs, groups, strict=True) if g in taken
    ]
