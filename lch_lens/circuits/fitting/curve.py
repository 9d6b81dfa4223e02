"""Testing a fitted circuit at several sizes, and warning of what makes it doubtful.

The circuit is a ranking, so its first `n` units are the circuit of size `n`. Each size is measured beside two controls
of as many units: random units from the same layers, and the units with the largest effects. The table of those figures
is the circuit's *curve*. It also has the KL divergence that each size's knockout causes on retained text.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.circuits.fitting.fitter import Fitter
from lch_lens.circuits.fitting.goals import GOALS, KEEP, Goal
from lch_lens.circuits.fitting.knockout_report import SideEffectTest, with_side_effects
from lch_lens.circuits.fitting.measurements import CircuitTest, Measurements, measure
from lch_lens.circuits.fitting.report import Report
from lch_lens.circuits.measuring.effect_table import EffectTable
from lch_lens.patching.units.unit_set import labels
from lch_lens.tasks.pairs import Pair

# The three rankings that are measured, each named by the prefix of its columns in the curve.
_CIRCUIT = ""
_RANDOM = "random_"
_TOP = "top_"

_FIGURES = ("error", "faithfulness", "knockout", "remainder")
_COLUMNS = [
    "size",
    "error",
    "faithfulness",
    "knockout",
    "random_error",
    "random_faithfulness",
    "random_knockout",
    "fitted_error",
    "held_out",
    "remainder",
    "random_remainder",
    *(f"top_{figure}" for figure in _FIGURES),
    *(f"{figure}_{end}" for figure in _FIGURES for end in ("low", "high")),
    "kl",
    "kl_low",
    "kl_high",
    "random_kl",
    "top_kl",
]
_FIRST_SIZES = (1, 5, 10, 20, 50, 100, 200)

_ENOUGH_PAIRS = 8
"""With fewer pairs than this, a figure says little about other prompts."""
_MOST_FITTED_PAIRS = 16
"""The column `fitted_error` only has to show overfitting, so it is measured on at most this many pairs."""
_NEGLIGIBLE_LOSS = 0.01
_SMALLEST_LEAD = 0.02
"""A circuit whose loss isn't this far below that of random units is no better than they are."""
_LARGE_EFFECT = 0.1
"""The share of the gap from which a unit's effect is large."""
_MOST_UNITS_NAMED = 5
_MOST_UNITS_SHUFFLED = 2**22
"""From more units than this, only as many are drawn as could be needed."""


def report_and_curve(
    fitter: Fitter,
    ids: Int[Tensor, " chosen"],
    pairs: Sequence[Pair],
    random: np.random.Generator,
    side_effect_test: SideEffectTest,
    *,
    held_out: bool,
    wants_held_out: bool,
) -> tuple[Report, pd.DataFrame]:
    """Return a fitted circuit's report, and its curve against size beside random and top units. Warn if it is weak.

    Args:
        ids: The circuit's units, best first.
        random: Draws the random control.
        held_out: Whether `pairs` had no part in choosing the circuit.
        wants_held_out: Whether the user asked for pairs to be held out, and should be told if too few are.
    """
    experiment = fitter.experiment
    full_size = len(ids)
    top_ids = fitter.effects.totals.largest(full_size).indices
    random_ids = _draw_random_control(fitter, ids, random)
    circuit_by_size = {size: experiment.units.best_of_ranking(ids, size) for size in _sizes_below(full_size)}
    circuit_by_size[full_size] = ids

    tests = _curve_tests(circuit_by_size, random_ids, top_ids, fitter.goal)
    tested = measure(experiment, pairs, tests)
    fitted = _measure_on_fitted_pairs(fitter, circuit_by_size, len(pairs)) if held_out else tested
    rows = [_curve_row(size, tested, fitted, held_out) for size in circuit_by_size]

    if wants_held_out:
        _warn_if_too_few_held_out(len(pairs) if held_out else 0)
    _warn_if_no_better_than_random(tested, full_size, fitter.goal)
    if fitter.sparing is None:  # Otherwise units are left out on purpose, for their damage.
        _warn_if_large_effects_are_omitted(fitter, ids, top_ids)
    n_fitted = 0 if held_out else len(pairs)
    report = tested.report((_CIRCUIT, full_size), n_fitted, experiment.data.n_skipped)
    # The controls' damage costs passes, and is of interest only beside a circuit that was fitted to do little.
    controls = {} if fitter.sparing is None else {_RANDOM: random_ids, _TOP: top_ids}
    side_effects = side_effect_test.measure([*circuit_by_size.values(), *controls.values()])
    if isinstance(side_effects, str):
        return with_side_effects(report, side_effects), pd.DataFrame(rows, columns=_COLUMNS)

    by_size = side_effects[: len(rows)]
    for row, of_size in zip(rows, by_size, strict=True):
        row["kl"] = of_size.kl
        row["kl_low"], row["kl_high"] = of_size.intervals["kl"]
    for ranking, of_control in zip(controls, side_effects[len(rows) :], strict=True):
        rows[-1][f"{ranking}kl"] = of_control.kl
    return with_side_effects(report, by_size[-1]), pd.DataFrame(rows, columns=_COLUMNS)


def _sizes_below(full_size: int) -> list[int]:
    """Return the smaller sizes at which a circuit is also tested: 1, 5, 10, 20, 50, 100, 200, and then doubling."""
    sizes = list(_FIRST_SIZES)
    while sizes[-1] < full_size:
        sizes.append(2 * sizes[-1])
    return [size for size in sizes if size < full_size]


def _draw_random_control(
    fitter: Fitter, ids: Int[Tensor, " chosen"], random: np.random.Generator
) -> Int[Tensor, " chosen"]:
    """Draw random units to compare a circuit with: for each of its units, another of that kind, layer and position.

    Where that layer has none left, any unused unit is taken. Where none is left at all, the circuit's own unit stays.
    """
    drawn = fitter.experiment.units.draw_similar(ids, random).tolist()
    unmatched_rows = [row for row, unit_id in enumerate(drawn) if unit_id < 0]
    if unmatched_rows:
        used = {*ids.tolist(), *drawn}
        if fitter.n_units <= _MOST_UNITS_SHUFFLED:
            shuffled = random.permutation(fitter.n_units)
        else:
            shuffled = random.choice(fitter.n_units, min(len(used) + len(drawn), fitter.n_units), replace=False)
        unused = (int(unit_id) for unit_id in shuffled if unit_id not in used)
        for row in unmatched_rows:
            drawn[row] = next(unused, int(ids[row]))
    return torch.tensor(drawn, device="cpu")


def _curve_tests(
    circuit_by_size: dict[int, Tensor], random_ids: Int[Tensor, " chosen"], top_ids: Int[Tensor, " chosen"], goal: Goal
) -> dict[tuple[str, int], CircuitTest]:
    """Return the circuits to run at each size of the curve: the fitted one, random units and the largest effects.

    The circuit is both kept and removed at every size, and so are the controls at the full size. To save passes at the
    smaller sizes, the top units are run only as the goal demands, and random units are removed only if that is all
    that the goal demands.
    """
    both = GOALS["both"]
    full_size = max(circuit_by_size)
    tests = {(_CIRCUIT, size): CircuitTest(ids, both) for size, ids in circuit_by_size.items()}
    random_goal = (KEEP,) if KEEP in goal else both
    for size in circuit_by_size:
        tests[_RANDOM, size] = CircuitTest(random_ids[:size], both if size == full_size else random_goal)
    for size in circuit_by_size:
        tests[_TOP, size] = CircuitTest(top_ids[:size], both if size == full_size else goal)
    return tests


def _measure_on_fitted_pairs(fitter: Fitter, circuit_by_size: dict[int, Tensor], n_held_out: int) -> Measurements:
    """Keep the circuit of each size on a few of the pairs that it was fitted on, so that overfitting shows."""
    n_pairs = min(max(n_held_out, _ENOUGH_PAIRS), _MOST_FITTED_PAIRS)
    tests = {(_CIRCUIT, size): CircuitTest(ids, (KEEP,)) for size, ids in circuit_by_size.items()}
    return measure(fitter.experiment, fitter.pairs[:n_pairs], tests, quiet=True)


def _curve_row(size: int, tested: Measurements, fitted: Measurements, held_out: bool) -> dict[str, float]:
    """Return a row of `Circuit.curve`: the error and other shares of the circuit, and of random and top units."""
    row = {"size": size, "held_out": held_out, "fitted_error": fitted.shortfall((_CIRCUIT, size), KEEP).value}
    for ranking in (_CIRCUIT, _RANDOM, _TOP):
        for figure, estimate in tested.figures((ranking, size)).items():
            row[f"{ranking}{figure}"] = estimate.value
            row[f"{ranking}{figure}_low"] = estimate.low
            row[f"{ranking}{figure}_high"] = estimate.high
    return row


def _warn_if_too_few_held_out(n_held_out: int) -> None:
    """Warn if too few pairs are held out for the report to say how the circuit does on new prompts."""
    if n_held_out >= _ENOUGH_PAIRS:
        return
    how_many = {0: "No pair is", 1: "Only one pair is"}.get(n_held_out, f"Only {n_held_out} pairs are")
    pairs_needed = 4 * _ENOUGH_PAIRS  # By default, a quarter is held out.
    warn(
        f"{how_many} held out, which is too few to tell how the circuit does on other prompts. Give at least "
        f"{pairs_needed} different pairs, or evaluate it on more."
    )


def _warn_if_no_better_than_random(tested: Measurements, size: int, goal: Goal) -> None:
    """Warn if a circuit with a real loss beats as many random units by very little, or by no more than noise."""
    circuit = (_CIRCUIT, size)
    control = (_RANDOM, size)
    loss = tested.loss(circuit, goal)
    lead = tested.lead(circuit, control, goal)
    is_within_noise = lead.low <= 0 and len(tested.prompt_groups) >= _ENOUGH_PAIRS
    # A circuit of all units has no loss and no lead, since its control is the same units.
    if loss > _NEGLIGIBLE_LOSS and (lead.value < _SMALLEST_LEAD or is_within_noise):
        loss_name = " plus ".join(demand.figure for demand in goal)
        warn(
            f"The circuit is no better than random units, or these pairs can't show that it is: its {loss_name} is "
            f"{loss:.2f}, and theirs {tested.loss(control, goal):.2f}. Try a larger size, or more pairs."
        )


def _warn_if_large_effects_are_omitted(
    fitter: Fitter, ids: Int[Tensor, " chosen"], top_ids: Int[Tensor, " chosen"]
) -> None:
    """Name the units of large effect that the circuit leaves out, though by effect they would be in its first half.

    A fit may drop two units that cancel each other, and a reader would then miss part of the mechanism.
    """
    top_half = top_ids[: math.ceil(len(ids) / 2)]
    left_out = torch.from_numpy(np.setdiff1d(top_half, ids, assume_unique=True))
    table = EffectTable(fitter.experiment.units.names, fitter.effects.totals).rows(left_out)
    lower_bounds = table["effect"].abs() - 2 * table["stderr"].fillna(0)
    gap = fitter.effects.gaps.mean_absolute
    omitted = table[lower_bounds > _LARGE_EFFECT * gap]
    if len(omitted) == 0:
        return
    entries = [f"{name} ({effect:+.2g})" for name, effect in zip(labels(omitted), omitted["effect"], strict=True)]
    how_many = "a unit" if len(entries) == 1 else f"{len(entries)} units"
    warn(
        f"The circuit omits {how_many} of large effect, where the gap is {gap:.2g}: "
        f"{', '.join(entries[:_MOST_UNITS_NAMED])}. Such units may cancel each other, or others may stand in for "
        "them. They can still be part of the mechanism, so try a larger size."
    )
