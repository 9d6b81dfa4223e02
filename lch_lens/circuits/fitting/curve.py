"""Testing a fitted circuit at each size, beside its two controls, and saying what is doubtful about it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.circuits.fitting.fitter import Fitter
from lch_lens.circuits.fitting.goals import GOALS, KEEP, Goal
from lch_lens.circuits.fitting.report import Measured, Report, measure
from lch_lens.patching.units.unit_set import labels
from lch_lens.tasks.pairs import Pair

_SIZES = (1, 5, 10, 20, 50, 100, 200)
_FIGURES = ("error", "faithfulness", "knockout", "remainder")
_COLUMNS = [
    "size",
    *_FIGURES[:3],
    *(f"random_{figure}" for figure in _FIGURES[:3]),
    *("fitted_error", "held_out", "remainder", "random_remainder"),
    *(f"top_{figure}" for figure in _FIGURES),
    *(f"{figure}_{end}" for figure in _FIGURES for end in ("low", "high")),
]
_ENOUGH_PAIRS, _MOST_FITTED = 8, 16
_LARGE = 0.1
"""The share of the gap from which a unit's effect is large."""


def tested(
    fitter: Fitter,
    ids: Int[Tensor, " chosen"],
    pairs: Sequence[Pair],
    random: np.random.Generator,
    *,
    held_out: bool,
    wants_held_out: bool,
) -> tuple[Report, pd.DataFrame]:
    """Return a circuit's report and its curve on some pairs."""
    experiment, goal, both, size = fitter.experiment, fitter.goal, GOALS["both"], len(ids)
    doubled = (_SIZES[-1] * 2**power for power in range(1, size.bit_length()))
    sizes = [*(each for each in (*_SIZES, *doubled) if each < size), size]
    largest = torch.from_numpy(np.abs(fitter.means)).topk(size).indices
    orders = {"": ids, "random_": _random_like(fitter, ids, random), "top_": largest}
    own = {n: ids if n == size else experiment.units.first(ids, n) for n in sizes}
    # Below the circuit's own size, each control is measured only where it says most.
    demands: dict[str, Goal] = {"": both, "random_": (KEEP,) if KEEP in goal else both, "top_": goal}
    circuits: Any = {
        (name, n): (order[:n] if name else own[n], both if n == size else demands[name])
        for name, order in orders.items()
        for n in sizes
    }
    measured = fitted = measure(experiment, pairs, circuits)
    if held_out:
        kept: Any = {("", n): (own[n], (KEEP,)) for n in sizes}
        fitted = measure(
            experiment, fitter.pairs[: min(max(len(pairs), _ENOUGH_PAIRS), _MOST_FITTED)], kept, quiet=True
        )
    rows = []
    for n in sizes:
        row = {"size": n, "held_out": held_out, "fitted_error": fitted.missed(("", n), KEEP).value}
        for name in orders:
            for figure, (value, low, high) in measured.figures((name, n)).items():
                row |= {name + figure: value, f"{name}{figure}_low": low, f"{name}{figure}_high": high}
        rows.append(row)
    if wants_held_out:
        _warn_if_too_few(len(pairs) * held_out)
    _warn_if_like_random(measured, size, goal)
    _warn_if_any_is_omitted(fitter, ids, largest)
    report = measured.report(("", size), 0 if held_out else len(pairs), experiment.data.n_skipped)
    return report, pd.DataFrame(rows, columns=_COLUMNS)


def _random_like(fitter: Fitter, ids: Int[Tensor, " chosen"], random: np.random.Generator) -> Int[Tensor, " chosen"]:
    """Return other units, each of the same kind, layer and position as one of these while that layer has any left."""
    drawn = fitter.experiment.units.alike(ids, random).tolist()
    if min(drawn) >= 0:
        return torch.tensor(drawn, device="cpu")
    taken = {*ids.tolist(), *drawn}
    rest = (int(other) for other in random.permutation(len(fitter.means)) if other not in taken)
    return torch.tensor(
        [other if other >= 0 else next(rest, id) for other, id in zip(drawn, ids.tolist(), strict=True)], device="cpu"
    )


def _warn_if_too_few(n: int) -> None:
    if n < _ENOUGH_PAIRS:
        how_many = {0: "No pair is", 1: "Only one pair is"}.get(n, f"Only {n} pairs are")
        warn(
            f"{how_many} held out, which is too few to tell how the circuit does on other prompts. Give at least "
            f"{4 * _ENOUGH_PAIRS} different pairs, or evaluate it on more."
        )


def _warn_if_like_random(measured: Measured, size: int, goal: Goal) -> None:
    own, control = ("", size), ("random_", size)
    lead, loss = measured.lead(own, control, goal), measured.loss(own, goal)
    # With every unit in the circuit, there are no others to draw.
    if loss > 0.01 and (lead.value < 0.02 or (lead.low <= 0 and len(measured.groups) >= _ENOUGH_PAIRS)):
        warn(
            f"The circuit is no better than random units, or these pairs can't show that it is: its "
            f"{' plus '.join(demand.figure for demand in goal)} is {loss:.2f}, and theirs "
            f"{measured.loss(control, goal):.2f}. Try a larger size, or more pairs."
        )


def _warn_if_any_is_omitted(fitter: Fitter, ids: Int[Tensor, " chosen"], largest: Int[Tensor, " chosen"]) -> None:
    """Point out units that are left out, though by their effects they would be in the circuit's first half."""
    others = np.setdiff1d(largest[: -(-len(ids) // 2)], ids, assume_unique=True)
    least = np.abs(fitter.means[others]) - 2 * np.nan_to_num(fitter.stderrs[others])
    gap = float(fitter.effects.gaps.each.abs().mean())
    if len(omitted := others[least > _LARGE * gap]):
        names = labels(fitter.experiment.units.to_frame(torch.from_numpy(omitted)))
        listed = [f"{name} ({effect:+.2g})" for name, effect in zip(names, fitter.means[omitted], strict=True)]
        warn(
            f"The circuit omits {'a unit' if len(listed) == 1 else f'{len(listed)} units'} of large effect, where the "
            f"gap is {gap:.2g}: {', '.join(listed[:5])}. Such units may cancel each other, or others may stand in for "
            "them. They can still be part of the mechanism, so try a larger size."
        )
