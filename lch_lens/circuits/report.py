"""How well a set of units explains a task."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.circuits.pairs import Pair
from lch_lens.circuits.patching import Keep, Patching
from lch_lens.circuits.unit_effects import has_no_gap, unusable_gap
from lch_lens.errors import CentroidError


@dataclass(frozen=True)
class Report:
    """A circuit `C` beside the whole model `M` and the empty circuit `∅`, by the task's metric `m`.

    Attributes:
        faithfulness: ``mean(m(C) − m(∅)) / mean(m(M) − m(∅))``. It can pass 1, and errors of both signs cancel in it.
        error: ``mean |m(C) − m(M)| / mean |m(M) − m(∅)|``: the share of the behaviour that is unexplained.
        knockout: ``mean(m(M) − m(M without C)) / mean(m(M) − m(∅))``: the share that removing the circuit takes away.
        gap: ``mean(m(M) − m(∅))``.
        n_fitted: How many of those examples had a part in choosing the circuit.
    """

    faithfulness: float
    error: float
    knockout: float
    gap: float
    n_examples: int
    n_fitted: int
    n_skipped: int

    @property
    def held_out(self) -> bool:
        """Whether the circuit was chosen without any of these examples."""
        return self.n_fitted == 0


Masks = Mapping[object, tuple[Tensor, float]]
"""By name, some units' ids, and whether they are all that is kept (1) or all that is removed (0)."""


@dataclass(frozen=True)
class Measured:
    """Each example's metric under the whole model, under the empty circuit and under some masks."""

    whole: Float[Tensor, " pair"]
    empty: Float[Tensor, " pair"]
    under: Mapping[object, Float[Tensor, " pair"]]
    gap: float
    """NaN if it is too near zero to divide by."""

    def error(self, name: object) -> float:
        """Return the error of a mask that keeps some units."""
        return float((self.under[name] - self.whole).abs().mean() / (self.whole - self.empty).abs().mean())

    def faithfulness(self, name: object) -> float:
        """Return its faithfulness."""
        return float((self.under[name] - self.empty).mean()) / self.gap

    def knockout(self, name: object) -> float:
        """Return the knockout of a mask that removes some units."""
        return float((self.whole - self.under[name]).mean()) / self.gap

    def report(self, kept: object, removed: object, n_fitted: int, n_skipped: int) -> Report:
        """Return the report of a circuit, given the names of its two masks."""
        figures = self.faithfulness(kept), self.error(kept), self.knockout(removed)
        return Report(*figures, float((self.whole - self.empty).mean()), len(self.whole), n_fitted, n_skipped)


def measure(setting: Patching, pairs: Sequence[Pair], masks: Masks, *, quiet: bool = False) -> Measured:
    """Run some pairs under each mask. Unless `quiet`, say so if the mean gap can't be divided by."""
    rows = [torch.empty(len(masks) + 2, 0, dtype=torch.float64)]
    for batch in setting.batches(pairs):
        nothing: Keep = torch.zeros(setting.shape)
        under = (batch.metric(setting.mask(ids, inside=inside)) for ids, inside in masks.values())
        rows.append(torch.stack([batch.whole, batch.metric(nothing), *under]))
    whole, empty, *others = torch.cat(setting.processes.gather(torch.cat(rows, dim=1)), dim=1)
    require_gap(setting, whole, whole - empty)
    if (cause := unusable_gap(setting, whole, whole - empty)) and not quiet:
        warn(f"{cause}. Faithfulness and knockout are shares of it, so they are NaN.")
    return Measured(
        whole, empty, dict(zip(masks, others, strict=True)), math.nan if cause else float((whole - empty).mean())
    )


def require_gap(setting: Patching, wholes: Tensor, gaps: Tensor) -> None:
    """Refuse a task on which the units make no difference."""
    if cause := has_no_gap(setting, wholes, gaps):
        raise CentroidError(
            f"{cause}, so there is no behaviour here to explain. Check that the counterfactuals differ from the "
            "prompts in a way that changes the answer, or choose another baseline."
        )
