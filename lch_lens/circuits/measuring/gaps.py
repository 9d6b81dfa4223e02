"""The gap, which is the behaviour that a circuit has to explain, and the checks that a task has a meaningful one.

A pair's gap is ``m(M) − m(∅)``: its metric under the whole model, less its metric with every unit at its baseline.
Faithfulness, error and the other figures are shares of the gap, so they mean nothing where the gap is near zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.data.distributed import Processes
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.models.rounding import tolerance
from lch_lens.tasks.task import Task

_SMALLEST_METRIC_SCALE = 0.1
"""Rounding is judged against the metric's size, or against this if the metric is nearer to zero."""
_SMALLEST_MEAN_GAP = 0.05
"""Below this share of the mean absolute gap, the mean gap is only what is left after the pairs' gaps cancel."""
_SMALLEST_ACCURACY = 0.6
"""A model that prefers the right answer in a smaller share of the examples doesn't do the task."""


@dataclass(frozen=True)
class Gaps:
    """The two ends of each pair's gap. The pairs are in the order of their batches, which isn't the task's order."""

    places: Int[Tensor, " pair"]
    """Each pair's index in its task."""
    clean: Float[Tensor, " pair"]
    """The metric under the whole model, ``m(M)``."""
    empty: Float[Tensor, " pair"]
    """The metric under the empty circuit, with every unit at its baseline, ``m(∅)``."""

    @classmethod
    def of_batch(cls, patcher: PairPatcher, clean: Float[Tensor, " pair"], empty: Float[Tensor, " pair"]) -> Gaps:
        """Return a batch's gaps, from its metrics under the whole model and with every unit at its baseline."""
        places = torch.tensor([pair.place for pair in patcher.batch.pairs], device="cpu")
        return cls(places, clean, empty)

    @classmethod
    def gather(cls, local_batches: Sequence[Gaps], processes: Processes) -> Gaps:
        """Join the gaps of this process's batches with those of all other processes, in the order of their ranks."""
        batches = [batch for share in processes.gather(local_batches) for batch in share]
        return cls(
            places=torch.cat([batch.places for batch in batches]),
            clean=torch.cat([batch.clean for batch in batches]),
            empty=torch.cat([batch.empty for batch in batches]),
        )

    def select(self, rows: list[int]) -> Gaps:
        """Return the gaps of only some pairs. `rows` index this object's tensors, which aren't in the task's order."""
        return Gaps(self.places[rows], self.clean[rows], self.empty[rows])

    @property
    def per_pair(self) -> Float[Tensor, " pair"]:
        """Each pair's gap, ``m(M) − m(∅)``."""
        return self.clean - self.empty

    @property
    def mean_absolute(self) -> float:
        """The mean of the gaps' absolute values: a scale for the behaviour in which opposite signs don't cancel."""
        return float(self.per_pair.abs().mean())

    def why_unusable(self, anatomy: Anatomy) -> str | None:
        """Return why the mean gap is too near zero to divide by, as the start of a warning, or None if it is usable."""
        mean = self.per_pair.mean()
        if mean.abs() < _SMALLEST_MEAN_GAP * self.mean_absolute:
            return f"The mean gap is near zero: {mean:.2g}, where single examples have {self.mean_absolute:.2g}"
        return self._why_only_rounding(anatomy)

    def require_nonzero(self, anatomy: Anatomy) -> None:
        """Refuse a task on which removing all the units moves the metric by no more than rounding does."""
        cause = self._why_only_rounding(anatomy)
        if cause is not None:
            raise CentroidError(
                f"{cause}, so there is no behaviour here to explain. Check that the counterfactuals differ from the "
                "prompts in a way that changes the metric, or choose another baseline."
            )

    def _why_only_rounding(self, anatomy: Anatomy) -> str | None:
        """Return the start of a message if the gaps are only rounding error in the model's dtype, or else None."""
        metric_scale = max(float(self.clean.abs().mean()), _SMALLEST_METRIC_SCALE)
        if self.mean_absolute > tolerance(anatomy.activation_template.dtype) * metric_scale:
            return None
        return f"The gap is near zero: removing all these units moves the metric by {self.mean_absolute:.1g}"


def warn_if_model_fails_task(task: Task, clean: Float[Tensor, " pair"]) -> None:
    """Warn if the whole model, whose metrics are `clean`, doesn't prefer the right answers to the wrong ones.

    A mistake in the task is then likely. Only a metric that is a difference between two answers can show this. With
    a target, the like mistake is that it is off on many prompts.
    """
    n_firing = int(clean.count_nonzero())
    if task.metric == "target" and n_firing < _SMALLEST_ACCURACY * len(clean):
        warn(
            f"The target fires on only {n_firing} of {len(clean)} prompts, and is zero on the others, which count in "
            "every mean. Use prompts on which it fires, or check its position."
        )
    compares_two_answers = task.metric in ("logit_diff", "prob_diff") and task._cases[0].versus is not None
    if not compares_two_answers:
        return
    n_right = int((clean > 0).sum())
    if n_right < _SMALLEST_ACCURACY * len(clean) or clean.mean() <= 0:
        warn(
            f"The model doesn't do this task: it prefers the right answer in {n_right} of {len(clean)} examples, by "
            f"{clean.mean():.2g} on average. Check the answers, and that any token numbers are this model's."
        )


def warn_if_unaligned(experiment: Experiment) -> None:
    """Warn if units or means are by position while the prompts differ in length, so that positions don't correspond."""
    by_position = experiment.units.by_position
    uses_positions = by_position or experiment.baseline.name == "position_mean"
    lengths = {pair.length for pair in experiment.pairs}
    if uses_positions and len(lengths) > 1:
        option = "by_position" if by_position else 'baseline="position_mean"'
        warn(
            f"The prompts don't align: they have {min(lengths)} to {max(lengths)} tokens, so with {option} one "
            "position is different words in different prompts. Use prompts of one template, or leave it out."
        )
