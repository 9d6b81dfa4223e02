"""`Evaluation`, the figures by which an SAE is judged, and the running sums from which they come."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lch_lens.circuits.measuring.ratio_intervals import Estimate, RatioTotals
from lch_lens.errors import CentroidError

_NORMAL_QUANTILE = 1.96
"""That of a two-sided 95% interval."""
_NEGLIGIBLE_VARIANCE = 1e-12
"""Vectors whose variance is below this share of their mean square differ only by rounding."""
_NEGLIGIBLE_LOSS = 1e-6
"""An ablation that changes the loss by less than this share of it changes it only by rounding."""


class FigureStyle(NamedTuple):
    """How a figure is printed."""

    name: str
    number_format: str
    unit: str = ""


FIGURE_STYLES = {
    "kl": FigureStyle("KL divergence", ".3g", " nats"),
    "loss_recovered": FigureStyle("loss recovered, from the mean", ".1%"),
    "loss_recovered_zero": FigureStyle("loss recovered, from zero", ".1%"),
    "explained_variance": FigureStyle("explained variance", ".3f"),
    "l0": FigureStyle("L0", ".1f"),
    "dead": FigureStyle("dead latents", ".1%"),
}


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How well an SAE stands in for a model's tensor. Every figure is over the tokens that the SAE covers.

    A figure that can't be had is None, and `reason` says why. Losses and the KL are in nats.

    Attributes:
        kl: ``KL(unedited ‖ spliced)`` of the next token's distribution, or of a classifier's classes.
        loss_recovered: ``(loss_mean − loss_spliced) / (loss_mean − loss)``.
        loss_recovered_zero: The same with `loss_zero` for `loss_mean`, which is SAELens's `ce_loss_score`.
        explained_variance: The share of the variance of `target` that the spliced values explain.
        l0: The mean number of latents that fire on a token.
        dead: The share of the latents that never fire on this data.
        loss: The unedited model's cross-entropy on the data's next tokens.
        loss_spliced: That loss with the SAE's output in the place of `target`.
        loss_mean: That loss with `target` at its mean over this data.
        loss_zero: That loss with `target` at zero.
        intervals: The 95% interval over examples, as (low, high), of each of the first six figures that isn't None.
            They are NaN for one example. A loss recovered's is infinite if its ablation may do no harm.
        target: The tensor that the SAE stands in for, in words.
        n_examples: How many examples the figures are from.
        n_tokens: How many tokens they are from.
        reason: Why some figures are None. It is None if none is.
    """

    kl: float | None = None
    loss_recovered: float | None = None
    loss_recovered_zero: float | None = None
    explained_variance: float | None = None
    l0: float
    dead: float
    loss: float | None = None
    loss_spliced: float | None = None
    loss_mean: float | None = None
    loss_zero: float | None = None
    intervals: Mapping[str, tuple[float, float]] = field(compare=False)
    target: str
    n_examples: int
    n_tokens: int
    reason: str | None = None

    def __repr__(self) -> str:
        examples = "1 example" if self.n_examples == 1 else f"{self.n_examples:,} examples"
        lines = [f"An SAE in the place of {self.target} ({self.n_tokens:,} tokens in {examples})"]
        lines += [f"  {FIGURE_STYLES[figure].name:<31}{self._with_interval(figure)}" for figure in self.intervals]
        if self.loss is not None:
            lines.append(
                f"The loss is {self.loss:.3f} nats unedited, {self.loss_spliced:.3f} with the SAE, "
                f"{self.loss_mean:.3f} at the mean and {self.loss_zero:.3f} at zero."
            )
        if self.reason is not None:
            lines.append(self.reason)
        return "\n".join(lines)

    def _with_interval(self, figure: str) -> str:
        """Return one figure as text, with its interval if it has one."""
        _, number_format, unit = FIGURE_STYLES[figure]
        text = f"{getattr(self, figure):{number_format}}{unit}"
        low, high = self.intervals[figure]
        if math.isinf(low):
            return f"{text} (unreliable: on this data, that ablation may do no harm)"
        return text if math.isnan(low) else f"{text} (95% interval {low:{number_format}} to {high:{number_format}})"


class FitSums(NamedTuple):
    """How an SAE fits each example's covered tokens. The vectors are those that it stands in for."""

    n_tokens: Float[Tensor, " example"]
    n_firings: Float[Tensor, " example"]
    squared_error: Float[Tensor, " example"]
    squared_deviation: Float[Tensor, " example"]
    """From the vectors' mean over all the data."""
    squared_length: Float[Tensor, " example"]


class OutputSums(NamedTuple):
    """Sums over each example's predictions. They are zero where the model gives no such figure."""

    n_distributions: Float[Tensor, " example"]
    kl: Float[Tensor, " example"]
    n_losses: Float[Tensor, " example"]
    """A text's last token gives a distribution, but has no next token, and so no loss."""
    loss: Float[Tensor, " example"]
    loss_spliced: Float[Tensor, " example"]
    loss_mean: Float[Tensor, " example"]
    loss_zero: Float[Tensor, " example"]


class BatchSums(NamedTuple):
    """All that one batch adds to an evaluation."""

    fit: FitSums
    outputs: OutputSums
    fires: Bool[Tensor, "example latent"]
    """Whether each latent fires anywhere in each example."""


_ABLATIONS = {"loss_recovered": "mean", "loss_recovered_zero": "zero"}
_DIFFERENCES = [f"{part}_{ablation}" for ablation in _ABLATIONS.values() for part in ("recovered", "lost")]


class EvaluationTotals:
    """Running sums over examples, from which an `Evaluation` comes. Their size doesn't grow with the data."""

    def __init__(self, n_latents: int) -> None:
        self._totals = RatioTotals([*FitSums._fields, *OutputSums._fields, *_DIFFERENCES])
        self._examples_fired_in = torch.zeros(n_latents, dtype=torch.long, device="cpu")
        self._an_example_fired_in = torch.zeros_like(self._examples_fired_in)
        """The number of one example in which each latent fires. It is used only if there is no other."""

    def add(self, sums: BatchSums) -> None:
        """Count some examples. One in which the SAE covers no token is left out."""
        outputs = sums.outputs
        differences = []
        for ablated_loss in (outputs.loss_mean, outputs.loss_zero):
            differences += [ablated_loss - outputs.loss_spliced, ablated_loss - outputs.loss]
        columns = torch.stack([column.cpu() for column in (*sums.fit, *outputs, *differences)], dim=1)
        if not columns.isfinite().all():
            raise CentroidError(
                "This SAE has no finite evaluation: its output or the model's is infinite or NaN. Check the SAE's "
                "weights. If it or the model is in float16, load it in bfloat16 or float32."
            )
        has_tokens = sums.fit.n_tokens.cpu() > 0
        example, latent = sums.fires.cpu()[has_tokens].nonzero(as_tuple=True)
        self._examples_fired_in += latent.bincount(minlength=len(self._examples_fired_in))
        self._an_example_fired_in[latent] = self._totals.n_groups + example
        self._totals.add(columns[has_tokens].numpy())

    @property
    def n_tokens(self) -> int:
        """How many tokens have been counted."""
        return round(self._totals.sum("n_tokens"))

    def result(self, target: str, reason: str | None) -> Evaluation:
        """Return the figures of all that was added. `reason` says why the model gives no loss, if it doesn't."""
        totals = self._totals
        reasons = [] if reason is None else [reason]
        estimates = {"l0": totals.ratio("n_firings", "n_tokens", is_nonnegative=True), "dead": self._dead_share()}
        if totals.sum("n_distributions"):
            kl = totals.ratio("kl", "n_distributions", is_nonnegative=True)
            estimates["kl"] = Estimate(*(max(value, 0.0) for value in kl))  # Rounding can take it just below.
        losses = {}
        if totals.sum("n_losses"):
            names = ("loss", "loss_spliced", "loss_mean", "loss_zero")
            losses = {name: totals.sum(name) / totals.sum("n_losses") for name in names}
            recovered = self._losses_recovered()
            estimates |= recovered
            if len(recovered) < len(_ABLATIONS):
                reasons.append("There is no loss to recover: an ablation of this tensor leaves the loss as it is.")
        elif reason is None:
            reasons.append("There is no loss: no token that the SAE covers has a next token.")
        if totals.sum("squared_deviation") > _NEGLIGIBLE_VARIANCE * totals.sum("squared_length"):
            unexplained = totals.ratio("squared_error", "squared_deviation", is_nonnegative=True)
            estimates["explained_variance"] = Estimate(1 - unexplained.value, 1 - unexplained.high, 1 - unexplained.low)
        else:
            reasons.append("There is no variance to explain: the tensor is the same at every token.")

        return Evaluation(
            **{figure: estimate.value for figure, estimate in estimates.items()},
            **losses,
            intervals={figure: estimates[figure][1:] for figure in FIGURE_STYLES if figure in estimates},
            target=target,
            n_examples=totals.n_groups,
            n_tokens=self.n_tokens,
            reason=" ".join(reasons) or None,
        )

    def _losses_recovered(self) -> dict[str, Estimate]:
        """Return the share of the loss that the SAE recovers, against each ablation that changes the loss."""
        estimates = {}
        for figure, ablation in _ABLATIONS.items():
            lost = self._totals.sum(f"lost_{ablation}")
            if abs(lost) > _NEGLIGIBLE_LOSS * self._totals.sum("loss"):
                estimate = self._totals.ratio(f"recovered_{ablation}", f"lost_{ablation}")
                estimates[figure] = estimate if lost > 0 else Estimate(estimate.value, -math.inf, math.inf)
        return estimates

    def _dead_share(self) -> Estimate:
        """Return the share of latents that never fired, with an interval for the share on as much other data.

        Leaving an example out would kill the latents that fire in it alone. By the Efron-Stein inequality, the squares
        of those numbers add up to a bound on the variance of the number that are dead.
        """
        n_latents = len(self._examples_fired_in)
        share = int((self._examples_fired_in == 0).sum()) / n_latents
        if self._totals.n_groups < 2:
            return Estimate(share, math.nan, math.nan)
        n_kept_alive = self._an_example_fired_in[self._examples_fired_in == 1].bincount()
        half_width = _NORMAL_QUANTILE * math.sqrt(int(n_kept_alive.square().sum())) / n_latents
        return Estimate(share, max(share - half_width, 0.0), min(share + half_width, 1.0))
