"""How well a set of units explains a task."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy import stats
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.circuits.fitting.goals import GOALS, KEEP, REMOVE, Demand, Goal
from lch_lens.circuits.measuring.experiment import Experiment
from lch_lens.circuits.measuring.gaps import Gaps
from lch_lens.patching.means import Means
from lch_lens.tasks.pairs import Pair

_ERRORS = "the SAEs' errors"


@dataclass(frozen=True)
class Report:
    """A circuit `C` beside the whole model `M` and the empty circuit `∅`, by the task's metric `m`.

    Attributes:
        faithfulness: ``mean(m(C) − m(∅)) / mean(m(M) − m(∅))``. It can pass 1, and errors of both signs cancel in it.
        error: ``mean |m(C) − m(M)| / mean |m(M) − m(∅)|``: the share of the behaviour that is unexplained.
        knockout: ``mean(m(M) − m(M without C)) / mean(m(M) − m(∅))``: the share that removing the circuit takes away.
        gap: ``mean(m(M) − m(∅))``.
        n_examples: How many examples these figures are from.
        n_fitted: How many of those had a part in choosing the circuit. None if that isn't known, as for one made by
            hand.
        n_skipped: Pairs that were left out because their halves differ in length.
        remainder: ``mean |m(M without C) − m(∅)| / mean |m(M) − m(∅)|``: the share that is left after removing the
            circuit, where overshooting counts too.
        intervals: For each of those five figures, its 95% interval over examples, as (low, high). NaN for one example.
            Those of faithfulness and knockout are infinite if that of the gap includes zero.
        error_share: With SAEs, the share of the behaviour that goes when all their reconstruction errors are removed.
            Their latents can't explain that part. It has an interval too. None without SAEs.
        under_means: If these figures are against counterfactuals, the report of the same units and examples against
            the circuit's means. That is the edit which `knockout` and `only` make when they are given no
            counterfactuals. None if the circuit has no means of this model, or if they change nothing.
        computed_in: The name of the dtype that the passes were computed in, if it was recorded. For a model in half
            precision it is "float32", unless rounding was found to be harmless.
    """

    faithfulness: float
    error: float
    knockout: float
    gap: float
    n_examples: int
    n_fitted: int | None
    n_skipped: int
    remainder: float = math.nan
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict, compare=False, repr=False)
    error_share: float | None = None
    under_means: Report | None = field(default=None, compare=False)
    computed_in: str | None = None

    @property
    def held_out(self) -> bool:
        """Whether the circuit is known to have been chosen without any of these examples."""
        return self.n_fitted == 0


class Estimate(NamedTuple):
    """A figure, and its 95% interval."""

    value: float
    low: float
    high: float


def ratio_of_means(
    above: Tensor, below: Tensor, groups: Int[np.ndarray, " pair"], *, is_size: bool = False
) -> Estimate:
    """Return one, with a t interval by the delta method. The examples of a group count as one observation.

    Args:
        is_size: Whether no term is negative. Such a ratio is skewed, so the interval is that of its logarithm.
    """
    top, bottom = (np.bincount(groups, each.numpy()) for each in (above, below))
    value, n = float(top.sum() / bottom.sum()), len(top)
    if n < 2:
        return Estimate(value, math.nan, math.nan)
    scale = stats.t.ppf(0.975, n - 1) / (n**0.5 * abs(bottom.mean()))
    half = float(scale * (top - value * bottom).std(ddof=1))
    if is_size and value > 0:
        ratio = half / value  # Past one, the exponential would give absurd bounds.
        return Estimate(value, value * math.exp(-ratio), value * math.exp(min(ratio, 1)) * max(ratio, 1))
    if not is_size and scale * bottom.std(ddof=1) >= 1:  # What it is divided by may be zero.
        half = math.inf
    return Estimate(value, value - half, value + half)


@dataclass(frozen=True)
class Measured:
    """Each example's metric under the whole model, under the empty circuit, and with some circuits kept or removed."""

    gaps: Gaps
    under: Mapping[tuple[Hashable, Demand], Float[Tensor, " pair"]]
    groups: Int[np.ndarray, " pair"]
    """Pairs with the same prompt aren't independent, so they have the same number."""
    is_usable: bool
    """Whether the mean gap is far enough from zero to divide by."""
    computed_in: str

    def _misses(self, name: Hashable, demand: Demand) -> Float[Tensor, " pair"]:
        return (self.under[name, demand] - demand.target(self.gaps)).abs()

    def missed(self, name: Hashable, demand: Demand) -> Estimate:
        """Return a circuit's error, or its remainder."""
        return ratio_of_means(self._misses(name, demand), self.gaps.each.abs(), self.groups, is_size=True)

    def loss(self, name: Hashable, goal: Goal) -> float:
        """Return the sum of those that a goal counts."""
        return sum(self.missed(name, demand).value for demand in goal)

    def lead(self, name: Hashable, other: Hashable, goal: Goal) -> Estimate:
        """Return by how much a circuit's loss is below another's."""
        each = torch.stack([self._misses(other, demand) - self._misses(name, demand) for demand in goal])
        return ratio_of_means(each.sum(dim=0), self.gaps.each.abs(), self.groups)

    def figures(self, name: Hashable) -> dict[str, Estimate]:
        """Return those of a circuit's figures that were measured."""
        gaps, found = self.gaps, {}
        whole = gaps.each if self.is_usable else gaps.each * math.nan
        if (kept := self.under.get((name, KEEP))) is not None:
            found["error"] = self.missed(name, KEEP)
            found["faithfulness"] = ratio_of_means(kept - gaps.empty, whole, self.groups)
        if (removed := self.under.get((name, REMOVE))) is not None:
            found["knockout"] = ratio_of_means(gaps.clean - removed, whole, self.groups)
            found["remainder"] = self.missed(name, REMOVE)
        return found

    def report(self, name: Hashable, n_fitted: int | None, n_skipped: int) -> Report:
        """Return the report of a circuit that was both kept and removed."""
        each = self.gaps.each
        found = self.figures(name) | {"gap": ratio_of_means(each, torch.ones_like(each), self.groups)}
        if (_ERRORS, REMOVE) in self.under:
            found["error_share"] = self.figures(_ERRORS)["knockout"]
        values: dict[str, Any] = {figure: estimate.value for figure, estimate in found.items()}
        return Report(
            **values,
            n_examples=len(each),
            n_fitted=n_fitted,
            n_skipped=n_skipped,
            intervals={figure: (own.low, own.high) for figure, own in found.items()},
            computed_in=self.computed_in,
        )


def also_under_means(
    report: Report, experiment: Experiment, means: Means, pairs: Sequence[Pair], ids: Int[Tensor, " chosen"]
) -> Report:
    """Return a circuit's report against counterfactuals, with its figures on the same pairs against its means."""
    against_means = Experiment(replace(experiment.data, baseline_name="mean"), means.baseline("mean", experiment.units))
    measured = measure(against_means, pairs, {"circuit": (ids, GOALS["both"])}, quiet=True)
    if not measured.gaps.each.any():
        return report
    return replace(report, under_means=measured.report("circuit", report.n_fitted, report.n_skipped))


def measure(
    experiment: Experiment,
    pairs: Sequence[Pair],
    circuits: Mapping[Hashable, tuple[Int[Tensor, " chosen"], Goal]],
    *,
    quiet: bool = False,
) -> Measured:
    """Run some pairs with each circuit kept, removed or both. Unless `quiet`, say what makes the figures doubtful."""
    units, processes = experiment.units, experiment.processes
    if len(errors := units.errors) and not quiet:
        positions = torch.arange(experiment.data.n_positions if units.by_position else 1, device="cpu")
        circuits = {**circuits, _ERRORS: ((positions[:, None] * units.count + errors).flatten(), (REMOVE,))}
    wanted = {
        (name, demand): (frozenset(ids.tolist()), demand.inside)
        for name, (ids, goal) in circuits.items()
        for demand in goal
    }
    distinct = list(dict.fromkeys([(frozenset[int](), 1), *wanted.values()]))
    parts = []
    rows = []
    for patcher in experiment.patchers(pairs):
        length = experiment.n_positions(patcher.batch)
        rows.append(
            patcher.metrics(
                units.mask(torch.tensor(list(ids), dtype=torch.long, device="cpu"), length, inside=inside)
                for ids, inside in distinct
            )
        )
        parts.append(Gaps.of(patcher, patcher.clean_metric, rows[-1][0]))
    gaps = Gaps.gathered(parts, processes)
    under = dict(zip(distinct, torch.cat([row for own in processes.gather(rows) for row in own], dim=1), strict=True))
    if not quiet:
        gaps.require(units.anatomy)
    if (cause := gaps.why_unusable(units.anatomy)) and not quiet:
        warn(f"{cause}. Faithfulness and knockout are shares of it, so they are NaN.")
    prompts = {pair.place: pair.keys[0] for pair in pairs}
    groups = np.unique([prompts[place] for place in gaps.places.tolist()], return_inverse=True)[1]
    metrics = {key: under[mask] for key, mask in wanted.items()}
    return Measured(gaps, metrics, groups, cause is None, experiment.data.precision.computed_in)
