"""Growing a circuit.

The first round ranks by path effects from the empty circuit. Each later one takes each example's true residual
``m(M) − m(C)``, and its gradient in the masks at the circuit so far, which is what adding a unit would do. Then it adds
units greedily, each time the one that best cancels what is left. Ranking by effect alone overshoots: it takes the units
that help, and leaves out those that hold them back.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from lch_lens.calls import public, warn
from lch_lens.circuits.circuit import Circuit
from lch_lens.circuits.pairs import Pair
from lch_lens.circuits.patching import Baseline, PatchedBatch, Patching, patching
from lch_lens.circuits.report import measure, require_gap
from lch_lens.circuits.task import Task
from lch_lens.circuits.unit_effects import (
    STEPS,
    Sums,
    sums_along,
    warn_if_incomplete,
    warn_if_not_done,
    warn_if_unaligned,
)
from lch_lens.errors import CentroidError, check_count
from lch_lens.models.origin import name_of

_USUAL_SIZE, _MOST_FOR_AN_ERROR = 50, 1000
_CANDIDATES = 4096
_ROUNDS, _CURVE = (2, 5, 10, 15, 20, 35, 50, 70, 100, 140, 200), (1, 5, 10, 20, 50, 100, 200)


@public
def find(
    model: nn.Module,
    task: Task,
    size: int | None = None,
    units: str | Sequence[str] = "neurons",
    baseline: Baseline = None,
    by_position: bool = False,
    *,
    error: float | None = None,
    held_out: float = 0.25,
    layers: int | Iterable[int] | None = None,
    seed: int = 0,
    **options: Any,
) -> Circuit:
    """Find a small set of units that keeps a behaviour when all the others are removed, and test it on unseen pairs.

    Args:
        model: A model of any supported kind.
        task: The behaviour.
        size: How many units. Left out: 50; or with `error`, as many as that takes, up to 1,000.
        units: As in `effects`.
        baseline: As in `effects`.
        by_position: Keep or remove a unit at each position on its own.
        error: Stop at the smallest circuit with this error. That is judged on a quarter of the pairs that aren't held
            out, which then aren't fitted on.
        held_out: The share of the pairs that have no part in the choice. Pairs that share a prompt stay on one side.
        layers: Take only these layers' units. The others run as usual.
        seed: For the split, and for the random units.
        **options: `batch_size`, `processor`, `progress`, `distributed` and the model's own arguments, as in `effects`.

    Returns:
        The circuit, with its `report` and its `curve` against size.

    Example:
        >>> circuit = lch.circuits.find(model, lch.circuits.Task.example(), size=20)
        >>> circuit.report.error
    """
    size = (_USUAL_SIZE if error is None else _MOST_FOR_AN_ERROR) if size is None else size
    check_count("size", size)
    check_count("seed", seed, least=0)
    if error is not None and not 0 < error < 1:
        raise CentroidError(
            f"error is the share of the behaviour that may stay unexplained, between 0 and 1, not {error}."
        )
    if not 0 <= held_out < 1:
        raise CentroidError(f"held_out is a share of the pairs, from 0 to below 1, not {held_out}.")
    with patching(model, task, units, layers, baseline, by_position, label="Find", **options) as setting:
        warn_if_unaligned(setting)
        random = np.random.default_rng(seed)
        used, tested = _split(setting.pairs, held_out, random)
        fitted, validation = (used, []) if error is None else _split(used, 0.25, random)
        growth = Growth(setting, fitted)
        warn_if_not_done(task, growth.sums.wholes)
        warn_if_incomplete(
            setting, growth.sums, "So the effect column is an estimate; the report and the curve are exact"
        )
        growth.grow(min(size, setting.shape[0] * setting.shape[1]), error, validation or fitted)
        ids = torch.tensor(growth.chosen)
        table = setting.table.to_frame(ids).assign(
            effect=growth.sums.mean[ids.numpy()], stderr=growth.sums.stderr[ids.numpy()]
        )
        circuit = Circuit(table, setting.table.kinds, setting.baseline, layers=setting.table.layers)
        _test(circuit, setting, ids, tested or used, growth.errors, random, held_out=bool(tested))
        names = (f"{each.kind}.{each.layer}" for each in setting.table.units)
        circuit._means = {name: mean.float() for name, mean in zip(names, setting.means(used), strict=True)}
    circuit.model = name_of(setting.anatomy.model) or type(setting.anatomy.model).__name__
    places = {id(case): place for place, case in enumerate(task._cases)}
    circuit.held_out = sorted(places[id(pair.case)] for pair in tested)
    circuit._fitted_keys = {key for pair in used for key in pair.keys}
    if error is not None and circuit.report is not None and circuit.report.error > error:
        warn(
            f"The circuit of {len(circuit)} units misses the target error of {error}: it has "
            f"{circuit.report.error:.3f} "
            f"on the {'held-out' if tested else 'fitted'} pairs. Give more pairs, or a larger size or a lower target."
        )
    return circuit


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


@dataclass
class _Shares:
    """Each example's residual, and its largest effects on that. All of them would take a model's worth for each."""

    most: int
    residuals: list[Float[Tensor, " pair"]] = field(default_factory=list)
    ids: list[Int[Tensor, "pair kept"]] = field(default_factory=list)
    values: list[Float[Tensor, "pair kept"]] = field(default_factory=list)

    def add(self, _: PatchedBatch, shares: Float[Tensor, "pair position unit"], residuals: Tensor) -> None:
        """Take in a batch."""
        shares = shares.flatten(1)
        ids = shares.abs().topk(min(self.most, shares.shape[1]), sorted=False).indices
        self.ids.append(ids.int())
        self.values.append(shares.gather(1, ids))
        self.residuals.append(residuals.float())

    def dense(self, setting: Patching, chosen: Sequence[int]) -> tuple[Tensor, Float[Tensor, "pair candidate"], Tensor]:
        """Return the ids of the best candidates, their shares, and the residuals, over all processes."""
        parts = setting.processes.gather(self)
        ids, values, residuals = (
            torch.cat([x for p in parts for x in getattr(p, name)]) for name in ("ids", "values", "residuals")
        )
        sizes = torch.zeros(setting.shape[0] * setting.shape[1]).index_add_(0, ids.flatten(), values.abs().flatten())
        sizes[list(chosen)] = -1
        candidates = sizes.topk(min(self.most, len(sizes) - len(chosen))).indices
        column = torch.full(sizes.shape, len(candidates)).index_copy_(0, candidates, torch.arange(len(candidates)))
        shares = torch.zeros(len(ids), len(candidates) + 1).scatter_(1, column[ids], values)
        return candidates, shares[:, :-1], residuals


class Growth:
    """A circuit, as it grows on some pairs."""

    def __init__(self, setting: Patching, pairs: Sequence[Pair]) -> None:
        self.setting, self.pairs = setting, pairs
        self.chosen: list[int] = []
        self.errors: dict[int, float] = {}
        """By size, the error on these pairs."""
        self._shares = _Shares(_CANDIDATES)
        self.sums: Sums = sums_along(setting, pairs, STEPS, self._shares.add)
        require_gap(setting, self.sums.wholes, self.sums.gaps)

    def grow(self, size: int, error: float | None, validation: Sequence[Pair]) -> None:
        """Add units up to `size`, or until the error on the validation pairs is low enough."""
        for goal in _sizes_up_to(size, _ROUNDS):
            before = len(self.chosen)
            if before:
                self._shares = self._shares_of_the_residual(goal)
            candidates, shares, residuals = self._shares.dense(self.setting, self.chosen)
            self.errors[before] = float(residuals.abs().mean() / self.sums.gaps.abs().mean())
            self.chosen += candidates[_greedy(shares, residuals, goal - before, _shrinkage(goal))].tolist()
            if error is not None and self._cut_at(error, before, validation):
                break
        self.errors[len(self.chosen)] = self._errors(self.pairs, [len(self.chosen)])[0]

    def _shares_of_the_residual(self, goal: int) -> _Shares:
        shares, keep = _Shares(max(_CANDIDATES, 4 * goal)), self.setting.mask(torch.tensor(self.chosen))
        for batch in self.setting.batches(self.pairs):
            value, slopes = batch.gradient(keep)
            shares.add(batch, slopes, batch.whole - value)
        return shares

    def _errors(self, pairs: Sequence[Pair], sizes: Sequence[int]) -> list[float]:
        masks: Any = {size: (torch.tensor(self.chosen[:size]), 1) for size in sizes}
        return list(map(measure(self.setting, pairs, masks, quiet=True).error, sizes))

    def _cut_at(self, error: float, too_few: int, pairs: Sequence[Pair]) -> bool:
        """If the circuit has a low enough error, cut it to the smallest size that does, by bisection."""
        enough = len(self.chosen)
        if self._errors(pairs, [enough])[0] > error:
            return False
        while enough - too_few > max(1, enough // 20):
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if self._errors(pairs, [middle])[0] <= error else (middle, enough)
        del self.chosen[enough:]
        return True


def _sizes_up_to(size: int, usual: Sequence[int]) -> list[int]:
    """Return the usual sizes below `size`, doubling after the last of them, and then `size`."""
    doubled = (usual[-1] * 2**power for power in range(1, size.bit_length()))
    return [*(each for each in (*usual, *doubled) if each < size), size]


def _shrinkage(size: int) -> float:
    """With many units to choose, chance correlations among a few examples would decide. Tuned on pairs not reported."""
    return 0 if size <= 10 else 0.3 if size <= 20 else 0.5


def _greedy(
    shares: Float[Tensor, "pair candidate"], residuals: Float[Tensor, " pair"], count: int, shrinkage: float
) -> list[int]:
    """Return the candidates that in turn most lower the squared residual. Its covariances between different units are
    shrunk toward zero, which favours units that explain their own part of it."""
    chosen: list[int] = []
    means, variances = shares.mean(dim=0), shares.var(dim=0, correction=0)
    for _ in range(min(count, shares.shape[1])):
        covariances = (residuals - residuals.mean()) @ shares / len(residuals)
        loss = (
            (residuals.mean() - means).square()
            + (1 - shrinkage) * (variances - 2 * covariances)
            - shrinkage * variances
        )
        loss[chosen] = torch.inf
        chosen.append(int(loss.argmin()))
        residuals = residuals - shares[:, chosen[-1]]
    return chosen


def _random_like(setting: Patching, ids: Int[Tensor, " chosen"], random: np.random.Generator) -> Int[Tensor, " chosen"]:
    """Return other units, each of the same kind, layer and position as one of these while that layer has any left."""
    table, taken, drawn = setting.table, set(ids.tolist()), []
    for id, group, index in zip(ids.tolist(), table.group_of(ids), table.to_frame(ids)["index"], strict=True):
        alike = id - index + random.permutation(table.units[group].count)
        drawn.append(next((int(other) for other in alike if other not in taken), -1))
        taken.add(drawn[-1])
    rest = (int(other) for other in random.permutation(setting.shape[0] * table.count) if other not in taken)
    return torch.tensor(
        [other if other >= 0 else next(rest, id) for other, id in zip(drawn, ids.tolist(), strict=True)]
    )


def _test(
    circuit: Circuit,
    setting: Patching,
    ids: Int[Tensor, " chosen"],
    pairs: Sequence[Pair],
    fitted_errors: dict[int, float],
    random: np.random.Generator,
    *,
    held_out: bool,
) -> None:
    """Give the circuit its report and its curve."""
    sizes, controls = _sizes_up_to(len(ids), _CURVE), _random_like(setting, ids, random)
    masks: Any = {("random removed", len(ids)): (controls, 0)}
    for size in sizes:
        masks |= {
            ("kept", size): (ids[:size], 1),
            ("removed", size): (ids[:size], 0),
            ("random", size): (controls[:size], 1),
        }
    measured = measure(setting, pairs, masks)
    rows = [
        {
            "size": size,
            "error": measured.error(("kept", size)),
            "faithfulness": measured.faithfulness(("kept", size)),
            "knockout": measured.knockout(("removed", size)),
            "random_error": measured.error(("random", size)),
            "random_faithfulness": measured.faithfulness(("random", size)),
            "random_knockout": measured.knockout(("random removed", size)) if size == len(ids) else np.nan,
            "fitted_error": fitted_errors.get(size, np.nan),
            "held_out": held_out,
        }
        for size in sizes
    ]
    circuit.curve = pd.DataFrame(rows)
    n_fitted = 0 if held_out else len(pairs)
    circuit.report = measured.report(("kept", len(ids)), ("removed", len(ids)), n_fitted, setting.n_skipped)
