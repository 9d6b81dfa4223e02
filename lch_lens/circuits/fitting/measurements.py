"""Running pairs with circuits kept or removed, and working out each circuit's figures from the metrics."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.circuits.fitting.goals import GOALS, KEEP, REMOVE, Demand, Goal
from lch_lens.circuits.fitting.report import Report
from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.circuits.measuring.gaps import Gaps
from lch_lens.circuits.measuring.ratio_intervals import Estimate, ratio_of_means
from lch_lens.patching.means import Means
from lch_lens.patching.units.sparse_masks import SparseMask
from lch_lens.tasks.pairs import Pair

_Name = TypeVar("_Name", bound=Hashable)
_SAE_ERRORS = "the SAEs' errors"
"""The name under which all SAEs' reconstruction errors are measured, as if they were a circuit."""


class CircuitTest(NamedTuple):
    """A circuit to measure, and how."""

    ids: Int[Tensor, " chosen"]
    """The circuit's units."""
    goal: Goal
    """Whether to run it kept, removed or both."""


class _MaskKey(NamedTuple):
    """Identifies a hard mask, so that tests with the same mask share one pass."""

    ids: frozenset[int]
    """The circuit's units."""
    keeps_circuit: bool
    """True if only these units are kept, and False if only these are removed."""

    def to_mask(self) -> SparseMask:
        """Return the mask that keeps only these units, or removes only them."""
        ids = torch.tensor(list(self.ids), dtype=torch.long, device="cpu")
        return SparseMask.keeping(ids) if self.keeps_circuit else SparseMask.removing(ids)


_EMPTY_CIRCUIT = _MaskKey(frozenset(), keeps_circuit=True)


@dataclass(frozen=True)
class Measurements:
    """The metrics that `measure` took. Its methods take a circuit by the name under which it was measured."""

    gaps: Gaps
    """Each pair's metric under the whole model and under the empty circuit."""
    metrics: Mapping[tuple[Hashable, Demand], Float[Tensor, " pair"]]
    """Each pair's metric with a named circuit kept or removed."""
    prompt_groups: Int[np.ndarray, " pair"]
    """Pairs with the same prompt have the same number. They aren't independent, so an interval counts them once."""
    has_usable_gap: bool
    """Whether the mean gap is far enough from zero to divide by."""
    computed_in: str
    """The name of the dtype that the passes were computed in."""

    def _absolute_residuals(self, name: Hashable, demand: Demand) -> Float[Tensor, " pair"]:
        """Return how far each pair's metric under a circuit is from the metric that the demand asks for."""
        return (self.metrics[name, demand] - demand.target(self.gaps)).abs()

    def shortfall(self, name: Hashable, demand: Demand) -> Estimate:
        """Return the share of the gap by which a circuit misses a demand: its error, or its remainder."""
        residuals = self._absolute_residuals(name, demand)
        return ratio_of_means(residuals, self.gaps.per_pair.abs(), self.prompt_groups, is_nonnegative=True)

    def loss(self, name: Hashable, goal: Goal) -> float:
        """Return the named circuit's error, remainder or their sum, as the goal asks, to compare circuits by."""
        return sum(self.shortfall(name, demand).value for demand in goal)

    def lead(self, name: Hashable, rival: Hashable, goal: Goal) -> Estimate:
        """Return how far a circuit's error, remainder or their sum is below a rival's, with a paired interval."""
        leads = [self._absolute_residuals(rival, demand) - self._absolute_residuals(name, demand) for demand in goal]
        return ratio_of_means(torch.stack(leads).sum(dim=0), self.gaps.per_pair.abs(), self.prompt_groups)

    def figures(self, name: Hashable) -> dict[str, Estimate]:
        """Return a circuit's error and faithfulness if it was kept, and its knockout and remainder if it was removed.

        Faithfulness and knockout are shares of the signed mean gap, so they are NaN where that is near zero.
        """
        signed_gaps = self.gaps.per_pair if self.has_usable_gap else self.gaps.per_pair * math.nan
        figures = {}
        if (name, KEEP) in self.metrics:
            recovered = self.metrics[name, KEEP] - self.gaps.empty
            figures["error"] = self.shortfall(name, KEEP)
            figures["faithfulness"] = ratio_of_means(recovered, signed_gaps, self.prompt_groups)
        if (name, REMOVE) in self.metrics:
            lost = self.gaps.clean - self.metrics[name, REMOVE]
            figures["knockout"] = ratio_of_means(lost, signed_gaps, self.prompt_groups)
            figures["remainder"] = self.shortfall(name, REMOVE)
        return figures

    def report(self, name: Hashable, n_fitted: int | None, n_skipped: int) -> Report:
        """Return the `Report` of the named circuit, which must have been run both kept and removed."""
        gaps = self.gaps.per_pair
        figures = self.figures(name)
        figures["gap"] = ratio_of_means(gaps, torch.ones_like(gaps), self.prompt_groups)
        if (_SAE_ERRORS, REMOVE) in self.metrics:
            figures["error_share"] = self.figures(_SAE_ERRORS)["knockout"]
        return Report(
            faithfulness=figures["faithfulness"].value,
            error=figures["error"].value,
            knockout=figures["knockout"].value,
            gap=figures["gap"].value,
            n_examples=len(gaps),
            n_fitted=n_fitted,
            n_skipped=n_skipped,
            remainder=figures["remainder"].value,
            intervals={figure: (estimate.low, estimate.high) for figure, estimate in figures.items()},
            error_share=figures["error_share"].value if "error_share" in figures else None,
            computed_in=self.computed_in,
        )


def measure(
    experiment: Experiment, pairs: Sequence[Pair], tests: Mapping[_Name, CircuitTest], *, quiet: bool = False
) -> Measurements:
    """Run pairs with each circuit kept, removed or both, and return the metrics that its error and so on follow from.

    Args:
        tests: The circuits, under any names by which to ask for their results.
        quiet: True for a measurement on the side, such as one within a search. It doesn't refuse or warn of a gap near
            zero, and doesn't measure the SAEs' errors.
    """
    anatomy = experiment.units.anatomy
    mask_keys: dict[tuple[Hashable, Demand], _MaskKey] = {}
    for name, (ids, goal) in tests.items():
        for demand in goal:
            mask_keys[name, demand] = _MaskKey(frozenset(ids.tolist()), demand.keeps_circuit)
    if not quiet and len(experiment.units.error_ids):
        mask_keys[_SAE_ERRORS, REMOVE] = _MaskKey(_sae_error_ids(experiment), keeps_circuit=False)

    gaps, metrics_by_mask = _run_masks(experiment, pairs, list(mask_keys.values()))
    why_unusable = gaps.why_unusable(anatomy)
    if not quiet:
        gaps.require_nonzero(anatomy)
        if why_unusable is not None:
            warn(f"{why_unusable}. Faithfulness and knockout are shares of it, so they are NaN.")
    return Measurements(
        gaps=gaps,
        metrics={test: metrics_by_mask[key] for test, key in mask_keys.items()},
        prompt_groups=_prompt_groups(pairs, gaps.places),
        has_usable_gap=why_unusable is None,
        computed_in=experiment.data.precision.computed_in,
    )


def _sae_error_ids(experiment: Experiment) -> frozenset[int]:
    """Return the ids of all SAEs' reconstruction errors, at every position, to remove for a report's `error_share`."""
    units = experiment.units
    n_positions = experiment.data.n_positions if units.by_position else 1
    positions = torch.arange(n_positions, device="cpu")
    ids = positions[:, None] * units.count + units.error_ids
    return frozenset(ids.flatten().tolist())


def _run_masks(
    experiment: Experiment, pairs: Sequence[Pair], keys: Sequence[_MaskKey]
) -> tuple[Gaps, dict[_MaskKey, Float[Tensor, " pair"]]]:
    """Return the pairs' gaps, and their metrics under each mask, in one order. A repeated mask is run only once."""
    distinct_keys = list(dict.fromkeys([_EMPTY_CIRCUIT, *keys]))

    def metrics_and_gaps(patcher: PairPatcher) -> tuple[Float[Tensor, "mask pair"], Gaps]:
        metrics = patcher.metrics(key.to_mask() for key in distinct_keys)
        return metrics, Gaps.of_batch(patcher, patcher.clean_metric, empty=metrics[0])

    batch_gaps = []
    batch_metrics = []
    for metrics, gaps in experiment.map(metrics_and_gaps, pairs):
        batch_metrics.append(metrics)
        batch_gaps.append(gaps)
    gaps = Gaps.gather(batch_gaps, experiment.processes)
    of_every_batch = [metrics for share in experiment.processes.gather(batch_metrics) for metrics in share]
    return gaps, dict(zip(distinct_keys, torch.cat(of_every_batch, dim=1), strict=True))


def _prompt_groups(pairs: Sequence[Pair], places: Int[Tensor, " pair"]) -> Int[np.ndarray, " pair"]:
    """Label each pair by its prompt, from 0, so that intervals count pairs with one prompt as one observation.

    The labels are in the order of `places`, which are the pairs' indices in the task.
    """
    prompt_key_by_place = {pair.place: pair.keys[0] for pair in pairs}
    _, groups = np.unique([prompt_key_by_place[place] for place in places.tolist()], return_inverse=True)
    return groups


def with_figures_under_means(
    report: Report, experiment: Experiment, means: Means, pairs: Sequence[Pair], ids: Int[Tensor, " chosen"]
) -> Report:
    """Add `under_means` to a report against counterfactuals: the same circuit and pairs, tested with a mean baseline.

    That is the edit of a `Circuit.knockout` without counterfactuals. Nothing is added if the means move no metric.
    """
    under_means = Experiment(replace(experiment.data, baseline_name="mean"), means.baseline("mean", experiment.units))
    measurements = measure(under_means, pairs, {"circuit": CircuitTest(ids, GOALS["both"])}, quiet=True)
    means_change_nothing = not measurements.gaps.per_pair.any()
    if means_change_nothing:
        return report
    means_report = measurements.report("circuit", report.n_fitted, report.n_skipped)
    # Side effects are always those of the knockout under means.
    means_report = replace(
        means_report, side_effects=report.side_effects, why_no_side_effects=report.why_no_side_effects
    )
    return replace(report, under_means=means_report)
