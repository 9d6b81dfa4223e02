"""Each example's metric with every unit and with none, and what makes those doubtful."""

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


@dataclass(frozen=True)
class Gaps:
    """``m(M)`` and ``m(∅)`` of the pairs at some places in their task."""

    places: Int[Tensor, " pair"]
    clean: Float[Tensor, " pair"]
    empty: Float[Tensor, " pair"]

    @classmethod
    def of(cls, patcher: PairPatcher, clean: Tensor, empty: Tensor) -> Gaps:
        """Return those of one batch."""
        return cls(torch.tensor([pair.place for pair in patcher.batch.pairs], device="cpu"), clean, empty)

    @classmethod
    def gathered(cls, parts: Sequence[Gaps], processes: Processes) -> Gaps:
        """Return those of every process's batches, in a row."""
        every = [vars(part).values() for own in processes.gather(parts) for part in own]
        return cls(*map(torch.cat, zip(*every, strict=True)))

    @property
    def each(self) -> Float[Tensor, " pair"]:
        """Each one's gap."""
        return self.clean - self.empty

    def _is_rounding(self, anatomy: Anatomy) -> str | None:
        size = float(self.each.abs().mean())
        if size > tolerance(anatomy.like.dtype) * max(float(self.clean.abs().mean()), 0.1):
            return None
        return f"The gap is near zero: removing all these units moves the metric by {size:.1g}"

    def why_unusable(self, anatomy: Anatomy) -> str | None:
        """Return a clause that says why nothing can be divided by the mean gap, if that is so."""
        mean, size = self.each.mean(), self.each.abs().mean()
        if mean.abs() < 0.05 * size:
            return f"The mean gap is near zero: {mean:.2g}, where single examples have {size:.2g}"
        return self._is_rounding(anatomy)

    def require(self, anatomy: Anatomy) -> None:
        """Refuse a task on which the units make no difference."""
        if cause := self._is_rounding(anatomy):
            raise CentroidError(
                f"{cause}, so there is no behaviour here to explain. Check that the counterfactuals differ from the "
                "prompts in a way that changes the answer, or choose another baseline."
            )


def warn_if_not_done(task: Task, clean: Float[Tensor, " pair"]) -> None:
    """Point out a model that doesn't prefer the right answers."""
    if task.metric in ("logit_diff", "prob_diff") and task._cases[0].versus is not None:
        right = int((clean > 0).sum())
        if right < 0.6 * len(clean) or clean.mean() <= 0:
            warn(
                f"The model doesn't do this task: it prefers the right answer in {right} of {len(clean)} examples, by "
                f"{clean.mean():.2g} on average. Check the answers, and that any token numbers are this model's."
            )


def warn_if_unaligned(experiment: Experiment) -> None:
    """Point out that a position isn't the same thing in every prompt."""
    lengths = {pair.length for pair in experiment.pairs}
    if (experiment.units.by_position or experiment.baseline.name == "position_mean") and len(lengths) > 1:
        option = "by_position" if experiment.units.by_position else 'baseline="position_mean"'
        warn(
            f"The prompts don't align: they have {min(lengths)} to {max(lengths)} tokens, so with {option} one "
            "position is different words in different prompts. Use prompts of one template, or leave it out."
        )
