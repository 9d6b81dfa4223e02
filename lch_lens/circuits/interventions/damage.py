"""From an unedited and an edited model's logits to `SideEffects`, by sums that don't grow with the data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.circuits.measuring.ratio_intervals import Estimate, RatioTotals
from lch_lens.errors import CentroidError, DataError

FIGURES = ("kl", "loss_change", "top_changed")
_LOGITS_AT_ONCE = 2**22
"""How many logits are compared at a time, which bounds the temporary tensors."""
_RULE_OF_THREE = 3
"""An event that isn't seen in `n` trials has a rate below this over `n`, with 95% confidence."""


@dataclass(frozen=True)
class SideEffects:
    """What an edit does to data that it should leave alone. Each figure is a mean over all the predicted tokens.

    A classifier makes one prediction for each example, which counts as its one token.

    Attributes:
        kl: ``KL(unedited ‖ edited)`` of the next token's distribution, in nats.
        loss_change: The edited model's cross-entropy less the unedited model's, in nats, on the data's next tokens.
            For a classifier it is on the class that the unedited model chooses.
        top_changed: The share of predictions in which another token comes top.
        n_examples: How many examples the figures are from.
        n_tokens: How many predictions they are from.
        intervals: The 95% interval over examples, as (low, high), of "kl", "loss_change" and "top_changed". They are
            NaN for one example.
        data: What was measured on, in words, such as "the model's own replies".
    """

    kl: float
    loss_change: float
    top_changed: float
    n_examples: int
    n_tokens: int
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict, compare=False)
    data: str = "texts"

    def __repr__(self) -> str:
        examples = "1 example" if self.n_examples == 1 else f"{self.n_examples:,} examples"
        return (
            f"Side effects on {self.data} ({self.n_tokens:,} predictions in {examples})\n"
            f"  KL divergence           {self._with_interval('kl', '.3g', ' nats')}\n"
            f"  change in loss          {self._with_interval('loss_change', '+.3g', ' nats')}\n"
            f"  top prediction changed  {self._with_interval('top_changed', '.1%', '')}"
        )

    def _with_interval(self, figure: str, number_format: str, unit: str) -> str:
        """Return one figure as text, with its interval if it has one."""
        text = f"{getattr(self, figure):{number_format}}{unit}"
        low, high = self.intervals.get(figure, (math.nan, math.nan))
        return text if math.isnan(low) else f"{text} (95% interval {low:{number_format}} to {high:{number_format}})"


def side_effects_to_json(side_effects: SideEffects) -> dict[str, Any]:
    """Return side effects as the fields that a file stores."""
    return asdict(side_effects)


def side_effects_from_json(fields: Mapping[str, Any]) -> SideEffects:
    """Return the side effects that `side_effects_to_json` stored."""
    intervals = {figure: (low, high) for figure, (low, high) in fields["intervals"].items()}
    return SideEffects(**{**fields, "intervals": intervals})


class RowDamage(NamedTuple):
    """Each figure's sum over the predictions of each row."""

    kl: Float[Tensor, " row"]
    loss_change: Float[Tensor, " row"]
    top_changed: Float[Tensor, " row"]
    n_tokens: Float[Tensor, " row"]

    def plus(self, other: RowDamage) -> RowDamage:
        """Return the sums over these predictions and over others of the same rows."""
        return RowDamage(*map(torch.add, self, other))


def row_damage(
    unedited: Float[Tensor, "row step vocab"],
    edited: Float[Tensor, "row step vocab"],
    next_tokens: Int[Tensor, "row step"] | None,
    counts: Bool[Tensor, "row step"],
) -> RowDamage:
    """Compare two sets of logits, in at least float32. The KL and the loss have the gradient of `edited`.

    Args:
        next_tokens: The token that each step predicts. None takes the unedited logits' top one.
        counts: Which steps are predictions, and not filler.
    """
    n_rows, _, vocab_size = edited.shape
    if next_tokens is None:
        next_tokens = unedited.argmax(dim=-1)
    steps_at_once = max(1, _LOGITS_AT_ONCE // (n_rows * vocab_size))
    parts = (tensor.to(edited.device).split(steps_at_once, dim=1) for tensor in (unedited, edited, next_tokens))
    by_step = torch.cat([_step_damage(*part) for part in zip(*parts, strict=True)], dim=-1)
    counts = counts.to(edited.device)
    kl, loss_change, top_changed = by_step.where(counts, 0).sum(dim=-1)
    return RowDamage(kl, loss_change, top_changed, n_tokens=counts.sum(dim=-1).to(kl))


def _step_damage(
    unedited: Float[Tensor, "row step vocab"],
    edited: Float[Tensor, "row step vocab"],
    next_tokens: Int[Tensor, "row step"],
) -> Float[Tensor, "figure row step"]:
    """Return each of the `FIGURES` at each step."""
    dtype = torch.promote_types(edited.dtype, torch.float32)
    log_before = unedited.log_softmax(dim=-1, dtype=dtype)
    log_after = edited.log_softmax(dim=-1, dtype=dtype)
    kl, log_ratio = kl_and_log_ratio(log_before, log_after)
    loss_change = log_ratio.gather(-1, next_tokens[..., None])[..., 0]
    top_changed = unedited.argmax(dim=-1) != edited.argmax(dim=-1)
    return torch.stack([kl, loss_change, top_changed.to(dtype)])


def kl_and_log_ratio(
    log_before: Float[Tensor, "*steps vocab"], log_after: Float[Tensor, "*steps vocab"]
) -> tuple[Float[Tensor, "*steps"], Float[Tensor, "*steps vocab"]]:
    """Return ``KL(before ‖ after)`` of two sets of log-probabilities, and how far each token's has fallen."""
    # A token that the unedited model rules out adds nothing, though its logit may be infinite.
    log_ratio = (log_before - log_after).where(log_before != -math.inf, 0)
    return (log_before.exp() * log_ratio).sum(dim=-1), log_ratio


class DamageTotals:
    """Running sums over examples, from which come the figures and their intervals. A message calls the edit `name`."""

    def __init__(self, name: str = "The edit") -> None:
        self._name = name
        self._totals = RatioTotals(RowDamage._fields)

    def add(self, damage: RowDamage) -> None:
        """Count some whole examples. One without a prediction is left out."""
        rows = torch.stack(list(damage), dim=1).detach().cpu().double().numpy()
        if not np.isfinite(rows).all():
            raise CentroidError(
                f"{self._name} has no finite side effects: the logits are infinite or NaN, with it or without it. "
                "Use a weaker edit. If the model is in float16, load it in bfloat16 or float32."
            )
        self._totals.add(rows[rows[:, -1] > 0])

    @property
    def is_zero(self) -> bool:
        """Whether no prediction has changed at all."""
        return not any(self._totals.sum_of_products(figure, figure) for figure in FIGURES)

    def result(self, data: str) -> SideEffects:
        """Return the figures of all that was added. `data` says in words what that was."""
        totals = self._totals
        if totals.n_groups == 0:
            raise DataError("No text has a second token, so there is nothing to predict. Pass longer texts.")
        n_tokens = round(totals.sum("n_tokens"))
        kl = totals.ratio("kl", "n_tokens", is_nonnegative=True)
        kl = Estimate(*(max(value, 0.0) for value in kl))  # Rounding can take it just below.
        loss_change = totals.ratio("loss_change", "n_tokens", is_per_count=True)
        top_changed = totals.ratio("top_changed", "n_tokens", is_nonnegative=True)
        top_changed = top_changed._replace(high=min(top_changed.high or _RULE_OF_THREE / n_tokens, 1.0))
        estimates = zip(FIGURES, (kl, loss_change, top_changed), strict=True)
        intervals = {figure: (estimate.low, estimate.high) for figure, estimate in estimates}
        return SideEffects(kl.value, loss_change.value, top_changed.value, totals.n_groups, n_tokens, intervals, data)
