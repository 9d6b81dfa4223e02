"""Each unit's effect on a behaviour.

The centroid of the span from a unit to the metric, times the unit's change from its baseline, is ``∂m/∂k``. Taken at
the whole model it is attribution patching. Averaged along the path on which every `k` goes from 0 to 1 it is a local
centroid, and the effects add up to the gap ``m(M) − m(∅)``.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.calls import public, warn
from lch_lens.circuits.pairs import Pair
from lch_lens.circuits.patching import Baseline, Keep, PatchedBatch, Patching, patching
from lch_lens.circuits.task import Task
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.models.mlp import tolerance

STEPS, _MOST_STEPS, _WITHIN = 5, 160, 0.02


@public
@dataclass(frozen=True, repr=False)
class Effects:
    """Each unit's mean effect on a task. A positive one helps the behaviour.

    Attributes:
        metric: The whole model's mean.
        gap: The mean of ``m(M) − m(∅)``. NaN for gradients, which don't need that pass.
        completeness: The sum of the path effects as a share of the gap: 1 but for the integral's error. NaN for other
            methods.
        n_steps: The points on the path at which a gradient was taken.
        n_skipped: Pairs that were left out because their halves differ in length.
        tokens: Those of the first prompt.
    """

    _table: pd.DataFrame
    method: str
    baseline: str
    metric: float
    gap: float
    completeness: float
    n_steps: int
    n_examples: int
    n_skipped: int
    tokens: list[str] | None

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each unit: kind, layer, index, position, effect, and its standard error over examples.
        With `method="exact"`, an `exact` column says which effects are."""
        return self._table.copy()

    def top(self, n: int = 10) -> pd.DataFrame:
        """Return the `n` rows of `to_frame` with the largest effects, of either sign.

        Args:
            n: How many rows.
        """
        check_count("n", n)
        return self._table.loc[self._table["effect"].abs().nlargest(n).index].reset_index(drop=True)

    def __repr__(self) -> str:
        total = (
            "" if math.isnan(self.completeness) else f", summing to {self.completeness:.1%} of the gap {self.gap:.3g}"
        )
        examples = f"{self.n_examples:,} example" + "s" * (self.n_examples > 1)
        return f"Effects of {len(self._table):,} units by {self.method}, on {examples}{total}"


@public
def effects(
    model: nn.Module,
    task: Task,
    units: str | Sequence[str] = "neurons",
    baseline: Baseline = None,
    method: Literal["path", "gradient", "exact"] = "path",
    by_position: bool = False,
    *,
    layers: int | Iterable[int] | None = None,
    n_steps: int | None = None,
    n_exact: int = 200,
    **options: Any,
) -> Effects:
    """Return the signed effect of every neuron or head on a task, with its standard error.

    Args:
        model: A model of any supported kind.
        task: The behaviour.
        units: "neurons", "heads" or a mixture's "experts"; or a list of heads and one of the others.
        baseline: What a removed unit becomes: its value on the "counterfactual", its "mean" over every token of the
            task's prompts, or "zero". Left out: the first if the task has counterfactuals, and else the second.
        method: "path" shares out the gap between the whole model and the one with all these units removed. "gradient"
            is attribution patching, at about two forward passes. "exact" removes each of the best `n_exact` alone.
        by_position: Give a unit an effect at each position, and not one for all positions together.
        layers: Take only these layers' units. The others run as usual.
        n_steps: How many gradients to take along the path. Left out: 5, doubled until the effects sum to the gap within
            2%.
        n_exact: How many units "exact" removes at least. It goes on until the top 20 are exact.
        **options: `batch_size`, `processor`, `progress`, `distributed` and the model's own arguments, as in
            `neuron_attribution`.

    Returns:
        The effects, with `to_frame()` and `top(n)`.

    Example:
        >>> lch.circuits.effects(model, lch.circuits.Task.example(), units="heads").top(5)
    """
    check_choice("method", method, ("path", "gradient", "exact"))
    check_count("n_steps", 1 if n_steps is None else n_steps)
    check_count("n_exact", n_exact)
    with patching(model, task, units, layers, baseline, by_position, label="Effects", **options) as setting:
        if task.metric == "kl" and method == "gradient":
            raise CentroidError(
                'The KL divergence is flat at the whole model, so its gradient is zero. Use method="path".'
            )
        warn_if_unaligned(setting)
        if method == "path":
            sums = path_sums(setting, setting.pairs, n_steps)
        else:
            sums = sums_along(setting, setting.pairs, STEPS if task.metric == "kl" else 0)
        table = setting.table.to_frame(torch.arange(len(sums.total))).assign(effect=sums.mean, stderr=sums.stderr)
        warn_if_not_done(task, sums.wholes)
        if method == "exact":
            _make_exact(setting, table, n_exact)
        completeness = math.nan
        if method == "path" and (cause := unusable_gap(setting, sums.wholes, sums.gaps)):
            warn(f"{cause}, so the effects can't be read as shares of it.")
        elif method == "path":
            completeness = sums.completeness
        first = setting.pairs[0].tokens
        tokens = None if first is None else setting.preprocessor.token_texts(first)
    means = (float(values.mean()) for values in (sums.wholes, sums.gaps))
    counts = sums.n_steps or 1, len(setting.pairs), setting.n_skipped
    return Effects(table, method, setting.baseline, next(means), next(means), completeness, *counts, tokens)


@dataclass
class Sums:
    """Running sums of effects over examples, and each example's metric and gap."""

    n_steps: int = 0
    total: Any = 0
    squares: Any = 0
    misses: float = 0
    """How far each example's own effects are from adding up to its gap, summed."""
    wholes: Float[Tensor, " pair"] = field(default_factory=lambda: torch.empty(0, dtype=torch.float64))
    gaps: Float[Tensor, " pair"] = field(default_factory=lambda: torch.empty(0, dtype=torch.float64))

    def add(self, each: Float[Tensor, "pair ..."], wholes: Tensor, gaps: Tensor) -> None:
        """Take in a batch."""
        for row in each.flatten(1):
            row = row.double()
            self.total, self.squares = self.total + row, self.squares + row.square()
        self.misses += float((each.flatten(1).sum(dim=1) - gaps).abs().sum())
        self.wholes, self.gaps = torch.cat([self.wholes, wholes]), torch.cat([self.gaps, gaps])

    def gathered(self, setting: Patching) -> Sums:
        """Return the sums over all processes."""
        parts = setting.processes.gather(self)
        summed: dict[str, Any] = {
            name: sum(getattr(part, name) for part in parts) for name in ("total", "squares", "misses")
        }
        joined: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts]) for name in ("wholes", "gaps")
        }
        return Sums(self.n_steps, **summed, **joined)

    @property
    def mean(self) -> Float[np.ndarray, " unit"]:
        """Each unit's mean effect."""
        return (self.total / len(self.wholes)).numpy()

    @property
    def stderr(self) -> Float[np.ndarray, " unit"]:
        """Its standard error, which is NaN for one example."""
        n = len(self.wholes)
        spread = (self.squares - self.total.square() / n).clamp(min=0)
        return (spread / (n * (n - 1)) if n > 1 else spread * math.nan).sqrt().numpy()

    @property
    def completeness(self) -> float:
        """The sum of all effects as a share of the gap."""
        return float(self.total.sum() / self.gaps.sum())

    def misses_the_gap(self, setting: Patching) -> bool:
        """Return whether there is a gap, and the effects are more than 2% from adding up to it."""
        return not unusable_gap(setting, self.wholes, self.gaps) and abs(self.completeness - 1) > _WITHIN


def path_effects(batch: PatchedBatch, start: Keep, n_steps: int) -> Float[Tensor, "pair position unit"]:
    """Return each unit's share of the change from a mask to the whole model, by Gauss-Legendre quadrature."""
    total: Any = 0
    for node, weight in zip(*np.polynomial.legendre.leggauss(n_steps), strict=True):
        total += batch.gradient(start + (1 - start) * (1 + node) / 2)[1].mul_(weight / 2)
    return total.mul_(1 - start)


def sums_along(setting: Patching, pairs: Sequence[Pair], n_steps: int, each: Any = None) -> Sums:
    """Return the sums of path effects, or with no steps of gradients. `each` is given every batch and its effects."""
    sums, nothing = Sums(n_steps), torch.zeros(setting.shape)
    for batch in setting.batches(pairs):
        if n_steps:
            found, wholes = path_effects(batch, nothing, n_steps), batch.whole
            gaps = wholes - batch.metric(nothing)
        else:
            wholes, found = batch.gradient(nothing + 1)
            gaps = wholes * math.nan
        sums.add(found, wholes, gaps)
        if each is not None:
            each(batch, found, gaps)
    return sums.gathered(setting)


def path_sums(setting: Patching, pairs: Sequence[Pair], n_steps: int | None = None) -> Sums:
    """Return the sums of path effects. Unless `n_steps` is given, take enough steps for them to add up to the gap."""

    def is_rough(sums: Sums) -> bool:
        # Examples' errors can cancel in the total, so for a while they count one by one.
        return sums.misses_the_gap(setting) or (
            sums.n_steps < 20 and sums.misses > _WITHIN * float(sums.gaps.abs().sum())
        )

    sums = sums_along(setting, pairs, n_steps or STEPS)
    while n_steps is None and sums.n_steps < _MOST_STEPS and is_rough(sums):
        sums = sums_along(setting, pairs, 2 * sums.n_steps)
    causes = "The path can be rough under a mean or zero baseline, in half precision, or where experts switch"
    warn_if_incomplete(setting, sums, f"{causes}. Raise n_steps")
    return sums


def warn_if_incomplete(setting: Patching, sums: Sums, remedy: str) -> None:
    """Point out path effects that don't add up to the gap."""
    if sums.misses_the_gap(setting):
        warn(f"With {sums.n_steps} steps, the path effects sum to {sums.completeness:.1%} of the gap. {remedy}.")


def _make_exact(setting: Patching, table: pd.DataFrame, n_exact: int) -> None:
    """Put exact effects in place of the largest estimates, until no estimate is near the exact top 20."""
    table["exact"], sizes = False, table["effect"].abs()
    best = sizes.nlargest(n_exact).index
    while len(best):
        sums = _removed_singly(setting, torch.tensor(best.to_numpy()))
        table.loc[best, "effect"], table.loc[best, "stderr"], table.loc[best, "exact"] = sums.mean, sums.stderr, True
        bar = table["effect"][table["exact"]].abs().nlargest(min(20, n_exact)).min()
        best = table.index[~table["exact"] & (1.5 * sizes > bar)]


def _removed_singly(setting: Patching, ids: Int[Tensor, " chosen"]) -> Sums:
    sums = Sums()
    for batch in setting.batches():
        copies = max(1, setting.batch_size(batch.pairs[-1].length) // len(batch.pairs))
        masks = (torch.stack([setting.mask(one, inside=0) for one in some.split(1)]) for some in ids.split(copies))
        sums.add((batch.whole - torch.cat(list(map(batch.metrics, masks)))).T, batch.whole, batch.whole * math.nan)
    return sums.gathered(setting)


def has_no_gap(setting: Patching, wholes: Tensor, gaps: Tensor) -> str | None:
    """Return a clause that says so, if removing every unit changes the metric by no more than rounding does."""
    dtype = setting.anatomy.like.dtype
    if gaps.abs().mean() > tolerance(dtype) * max(float(wholes.abs().mean()), 0.1):
        return None
    return f"The gap is near zero: removing all these units moves the metric by {gaps.abs().mean():.1g}"


def unusable_gap(setting: Patching, wholes: Tensor, gaps: Tensor) -> str | None:
    """Return a clause that says why nothing can be divided by the mean gap, if that is so."""
    if gaps.mean().abs() < 0.05 * gaps.abs().mean():
        return f"The mean gap is near zero: {gaps.mean():.2g}, where single examples have {gaps.abs().mean():.2g}"
    return has_no_gap(setting, wholes, gaps)


def warn_if_not_done(task: Task, wholes: Float[Tensor, " pair"]) -> None:
    """Point out a model that doesn't prefer the right answers."""
    if task.metric in ("logit_diff", "prob_diff") and task._cases[0].versus is not None:
        right = int((wholes > 0).sum())
        if right < 0.6 * len(wholes) or wholes.mean() <= 0:
            warn(
                f"The model doesn't do this task: it prefers the right answer in {right} of {len(wholes)} examples, by "
                f"{wholes.mean():.2g} on average. Check the answers, and that any token numbers are this model's."
            )


def warn_if_unaligned(setting: Patching) -> None:
    """Point out that a position isn't the same thing in every prompt."""
    lengths = {pair.length for pair in setting.pairs}
    if setting.table.by_position and len(lengths) > 1:
        warn(
            f"The prompts don't align: they have {min(lengths)} to {max(lengths)} tokens, so with by_position one "
            "position is different words in different prompts. Use prompts of one template, or leave it out."
        )
