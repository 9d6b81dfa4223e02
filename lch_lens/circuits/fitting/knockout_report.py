"""What a report says of a circuit's knockout besides its metric: its side effects, and its answer's probability."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxtyping import Int
from torch import Tensor

from lch_lens.circuits.fitting.goals import REMOVE
from lch_lens.circuits.fitting.measurements import CircuitTest, measure
from lch_lens.circuits.fitting.report import Report
from lch_lens.circuits.fitting.retention import RetainedSplit, failure_in_words, why_out_of_reach
from lch_lens.circuits.interventions.applied_edits import AppliedEdit
from lch_lens.circuits.interventions.damage import SideEffects
from lch_lens.circuits.interventions.edit_effects import measure_edits
from lch_lens.circuits.measuring.experiment import Experiment
from lch_lens.engine.forward import following
from lch_lens.engine.state.edit_context import EditContext
from lch_lens.errors import CentroidError
from lch_lens.patching.baselines import Constant
from lch_lens.patching.means import Means
from lch_lens.patching.prefix import CACHE_ERRORS
from lch_lens.patching.units.sparse_masks import SparseMask
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.task_data import TaskData

_NO_MEANS = "the circuit has no means of this model, which a knockout without counterfactuals needs"


def knockout_baseline(experiment: Experiment, means: Means | None) -> Constant | None:
    """Return what `knockout` turns units into: the experiment's baseline, but the means in place of counterfactuals."""
    if isinstance(experiment.baseline, Constant):
        return experiment.baseline
    return None if means is None else means.baseline("mean", experiment.units)


@dataclass(frozen=True)
class SideEffectTest:
    """Measures circuits' knockouts on retained text that wasn't fitted."""

    data: TaskData
    baseline: Constant | None
    """The `knockout_baseline`."""
    text: RetainedSplit

    def measure(self, circuits: Sequence[Int[Tensor, " chosen"]]) -> list[SideEffects] | str:
        """Return the side effects of each circuit's knockout, or else why they can't be measured."""
        if self.text.why_none is not None:
            return self.text.why_none
        if self.baseline is None:
            return _NO_MEANS
        last_position = max(int(ids.max()) for ids in circuits if len(ids)) // self.data.units.count
        reason = why_out_of_reach(self.data, self.text.reported, last_position)
        return reason or self.data.processes.run_in_first(partial(self._measure, circuits, self.baseline))

    def _measure(self, circuits: Sequence[Tensor], baseline: Constant) -> list[SideEffects] | str:
        """Run the knockouts. A failure becomes a reason, so that it doesn't cost the user a finished fit."""
        units = self.data.units
        knockouts = []
        for ids in circuits:
            mask = SparseMask.removing(ids)[None]
            edits = units.edits(mask, baseline.constants, first_position=baseline.first_position)
            context = EditContext(units.anatomy, partial(following, units.anatomy, {}, edits))
            knockouts.append(AppliedEdit(units.anatomy, context, "The knockout"))
        try:
            return measure_edits(self.data.preprocessor, knockouts, self.text.reported, batch_size=self.data.batch_size)
        except (CentroidError, *CACHE_ERRORS) as error:
            return failure_in_words(error)


def with_side_effects(report: Report, result: SideEffects | str) -> Report:
    """Return a report with the side effects of its circuit's knockout, or with the reason why it has none."""
    if isinstance(result, str):
        return replace(report, why_no_side_effects=result)
    return replace(report, side_effects=result)


def has_lone_answers(data: TaskData) -> bool:
    """Return whether a task's metric is an answer's logit or log-probability, with no wrong answer to set it against.

    Such a behaviour is gone long before the metric has fallen to its value without any units, where the model says
    nothing sensible at all. The metric also falls if all logits shrink, which changes no answer.
    """
    return data.metric == "logit_diff" and len(data.pairs[0].answers) == 1


def on_probability(experiment: Experiment) -> Experiment:
    """Return the same experiment with the answer's probability as its metric."""
    changed = Experiment(replace(experiment.data, metric="prob_diff"), experiment.baseline)
    changed.limit = experiment.limit
    return changed


def with_probability(
    report: Report, experiment: Experiment, pairs: Sequence[Pair], ids: Int[Tensor, " chosen"]
) -> Report:
    """Return a report with its answer's probability before and after the knockout, if the task has lone answers."""
    if not has_lone_answers(experiment.data):
        return report
    measured = measure(on_probability(experiment), pairs, {"circuit": CircuitTest(ids, (REMOVE,))}, quiet=True)
    before = float(measured.gaps.clean.mean())
    return replace(report, probability=(before, float(measured.metrics["circuit", REMOVE].mean())))
