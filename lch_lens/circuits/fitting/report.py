"""`Report`: how well a set of units explains a task."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from lch_lens.circuits.interventions.damage import SideEffects


@dataclass(frozen=True)
class Report:
    """A circuit `C` beside the whole model `M` and the empty circuit `∅`, by the task's metric `m`.

    Attributes:
        faithfulness: ``mean(m(C) − m(∅)) / mean(m(M) − m(∅))``. It can pass 1, and errors of both signs cancel in it.
        error: ``mean |m(C) − m(M)| / mean |m(M) − m(∅)|``: the share of the behaviour that is unexplained.
        knockout: ``mean(m(M) − m(M without C)) / mean(m(M) − m(∅))``: the share that removing the circuit takes away.
        gap: ``mean(m(M) − m(∅))``.
        n_examples: How many examples these figures are from.
        n_fitted: How many of the examples had a part in choosing the circuit. None if that isn't known, as for a
            circuit made by hand.
        n_skipped: Pairs that were left out because the prompt and its counterfactual differ in length.
        remainder: ``mean |m(M without C) − m(∅)| / mean |m(M) − m(∅)|``: the share that is left after removing the
            circuit, where overshooting counts too.
        intervals: The 95% interval over examples, as (low, high), of "faithfulness", "error", "knockout", "gap" and
            "remainder". They are NaN for one example. The intervals of faithfulness and knockout are infinite if the
            gap's interval includes zero.
        error_share: With SAEs, the share of the behaviour that goes when all their reconstruction errors are removed.
            Their latents can't explain that part. It has an interval too. None without SAEs.
        under_means: If these figures are against counterfactuals, the report of the same units and examples against
            the circuit's means. That is the edit which `knockout` and `only` make when they are given no
            counterfactuals. None if the circuit has no means of this model, or if they change nothing.
        computed_in: The name of the dtype that the passes were computed in, if it was recorded. For a model in half
            precision it is "float32", unless rounding was found to be harmless.
        side_effects: What `knockout(model)` does to retained text that the circuit wasn't fitted on, as
            `circuits.side_effects` measures it: its `kl`, `loss_change` and `top_changed`. None if that couldn't be
            measured, or if an older file doesn't have it.
        why_no_side_effects: Why they couldn't be measured, if they couldn't.
        probability: Under the goal "remove", for a task with no wrong answers, the answer's mean probability in the
            whole model and under the knockout. Otherwise None.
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
    side_effects: SideEffects | None = field(default=None, compare=False, repr=False)
    why_no_side_effects: str | None = field(default=None, compare=False, repr=False)
    probability: tuple[float, float] | None = field(default=None, compare=False)

    @property
    def held_out(self) -> bool:
        """Whether the circuit is known to have been chosen without any of these examples."""
        return self.n_fitted == 0
