"""`intervene`: really ablate neurons, and see what the model's output does.

A sweep's score says how a neuron shapes a centroid, and not whether the output depends on it. So here each chosen
neuron is set to zero or to its mean, one at a time, and the change in a *measure* of the logits is averaged over the
examples. Random neurons of the same layers are ablated in the same way, as controls.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.attribution.named_neurons import Neuron, checked_neurons
from lch_lens.attribution.sweep_result import Attribution
from lch_lens.attribution.sweep_runner import fingerprint, needs_whole_batch
from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.data.pass_limit import Part, PassLimit
from lch_lens.engine.batch import Batch
from lch_lens.engine.modes import full_precision
from lch_lens.engine.positions import Pos, from_json_value, to_json_value
from lch_lens.errors import CentroidError, DataError, check_choice, check_count
from lch_lens.logit_readout import LogitDifference, LogitReadout, Target
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.patching.baselines import Baseline, zero_baseline
from lch_lens.patching.means import fit_means
from lch_lens.patching.patch_batch import PatchBatch
from lch_lens.patching.patcher import Patcher
from lch_lens.patching.precision import Precision, PrecisionName, TrialResult
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.sparse_masks import SparseMask
from lch_lens.patching.units.unit_choice import unit_table
from lch_lens.patching.units.unit_set import UnitSet

Ablation = Literal["zero", "mean"]
LogitMetric = Callable[[Tensor], Tensor]
"""A function from the logits at each example's last token, `[batch, vocab]`, to one number for each example."""

_INPUT_VALUES_PER_PASS = 512
"""How many tokens the copies of a batch may have in one pass. An image has more values, so it gets no copies."""


@public
def intervene(
    model: nn.Module,
    input: Any,
    result: Attribution | None,
    neurons: int | Iterable[Neuron] = 10,
    *,
    ablation: Ablation = "zero",
    toward: Target = None,
    versus: Target = None,
    metric: LogitMetric | None = None,
    reference: Any = None,
    n_controls: int = 20,
    seed: int = 0,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    precision: PrecisionName = "auto",
    **model_kwargs: Any,
) -> pd.DataFrame:
    """Ablate neurons one at a time, at the positions that a sweep scored, and report how the output changes.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder.
        result: The sweep, which gives the scores, the positions and the aim. With None, name the neurons, as a table
            from `sae.latent_neurons` does. They are then ablated at every position.
        neurons: How many of the sweep's top neurons to ablate, or a list of (layer, neuron) pairs.
        ablation: Set a neuron to zero, or to its mean over the tokens of `reference`. A causal model's first token is
            no part of that mean, and is left as it is.
        toward: Measure this logit less that of `versus`, or less the mean logit. Defaults to the sweep's aim, or else
            to the token or class that the model predicts. A sweep's list of answers serves only that sweep's prompts.
            After a sweep with `readout=`, this or `metric` is needed.
        versus: The token, class or logit number whose logit is subtracted.
        metric: Measure this instead: a function from the logits at each example's last token, `[batch, vocab]`, to one
            number for each example.
        reference: The data over which the means are taken. Defaults to `input`.
        n_controls: How many other neurons to ablate, drawn at random from the same layers.
        seed: Seeds all that is random. The global generator is left alone.
        batch_size: How many examples a forward pass takes. Defaults to 16, or fewer if they are long or don't fit.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        precision: What a model in half precision computes in: "auto", "float32" or "model", as in `circuits.effects`.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        A row for each neuron: its `score`, whether it is a `control`, the measure's mean `before` the ablation, the
        mean `change`, and that change's `stderr` over examples. Three more columns are the same in every row: the
        `measure`'s name, the kind of `ablation`, and the dtype that the changes were `computed_in`.

    Example:
        >>> sweep = lch.neuron_attribution(model, "The keys", toward=" are", versus=" is")
        >>> lch.intervene(model, "The keys", sweep, 5)
    """
    check_choice("ablation", ablation, get_args(Ablation))
    check_count("n_controls", n_controls, least=0)
    if metric is not None and (toward is not None or versus is not None):
        raise CentroidError("metric= and toward= each say what to measure. Choose one.")
    anatomy = anatomy_of(model)
    preprocessor = Preprocessor(anatomy, processor, max_tokens, model_kwargs, continues=True)
    batches = Batches(preprocessor, input, batch_size, together=needs_whole_batch(metric, model_kwargs))
    _check_sweep_argument(result, neurons)
    measure = _choose_measure(metric, toward, versus, result, batches)
    plan = _plan_ablations(anatomy, result, neurons, n_controls, seed)

    mean_data = None
    if ablation == "mean":
        if reference is None and batches.is_single_use:
            raise DataError(
                "A mean ablation reads the input twice, and an iterator can't be. Pass a list, or reference=."
            )
        mean_data = batches if reference is None else Batches(preprocessor, reference, batch_size)
    outcome = _run_ablations(plan, measure, batches, mean_data, precision, progress)

    table = pd.DataFrame(plan.neurons, columns=["layer", "neuron"])
    return table.assign(
        score=[math.nan if result is None else float(result[layer][neuron]) for layer, neuron in plan.neurons],
        control=table.index >= plan.n_chosen,
        before=outcome.before,
        change=outcome.changes.mean,
        stderr=outcome.changes.stderr,
        measure=measure.name,
        ablation=ablation,
        computed_in=outcome.computed_in,
    )


def _check_sweep_argument(result: object, neurons: int | Iterable[Neuron]) -> None:
    """Refuse an `intervene` call whose `result` is no sweep. None will do if `neurons` lists them, and is no count."""
    if isinstance(result, Attribution):
        return
    if result is not None or isinstance(neurons, int):
        raise CentroidError(
            "The third argument is a sweep from neuron_attribution; or None, followed by the neurons to ablate."
        )


@dataclass(frozen=True)
class _Measure:
    """The number that is read from each example's logits, before and after an ablation."""

    name: str
    """How the table describes it."""
    metric: LogitMetric | None = None
    """The user's function, if there is one."""
    aim: LogitReadout | None = None
    """The logit difference, if there is one. With neither, the measure is the predicted logit less the mean logit."""

    def metric_for(self, batch: Batch) -> LogitMetric | None:
        """Return the function of a batch's logits that ablations are judged by. None means the predicted logit."""
        return self.metric if self.aim is None else self.aim.difference(batch)


def _choose_measure(
    metric: LogitMetric | None, toward: Target, versus: Target, sweep: Attribution | None, batches: Batches
) -> _Measure:
    """Choose what ablations are judged by: `metric`, else `toward` and `versus`, the sweep's, or the top logit."""
    if metric is not None:
        return _Measure(f"metric {getattr(metric, '__name__', type(metric).__name__)}", metric=metric)
    if toward is None and versus is None and sweep is not None:
        _check_aim_carries_over(sweep, batches)
        toward = sweep.settings.toward
        versus = sweep.settings.versus
    aim = None
    if toward is not None or versus is not None:
        aim = LogitReadout(batches.preprocessor, toward, versus, batches.length)
    return _Measure(f"{_logit_name(toward, 'the predicted logit')} - {_logit_name(versus, 'the mean logit')}", aim=aim)


def _logit_name(target: Target, default: str) -> str:
    """Describe `toward=` or `versus=` for `intervene`'s table, as in "logit ' are'". None gives `default`."""
    if target is None:
        return default
    plain_target = to_json_value(target)
    return "each example's own logit" if isinstance(plain_target, list) else f"logit {plain_target!r}"


def _check_aim_carries_over(sweep: Attribution, batches: Batches) -> None:
    """Refuse to reuse a sweep's `toward=` in `intervene` if it had a `readout=`, or a list for other prompts."""
    settings = sweep.settings
    if settings.readout == "custom":
        raise CentroidError(
            "The sweep's readout= is a direction inside the model, and no measure of its output. Pass toward= or "
            "metric= to say what to measure."
        )
    if not isinstance(settings.toward, list) and not isinstance(settings.versus, list):
        return
    # The lengths are compared first. An iterator has none, and taking its fingerprint would use it up.
    if batches.length != settings.n_examples or f"{sum(map(fingerprint, batches)):x}" != sweep._examples_fingerprint:
        raise CentroidError(
            "The sweep had an answer for each of its prompts, and these aren't known to be the same prompts in the "
            "same order. Give their answers again, with toward= and versus=."
        )


@dataclass(frozen=True)
class _AblationPlan:
    """Which neurons are ablated, and where."""

    neurons: list[Neuron]
    """The chosen neurons, followed by the controls."""
    n_chosen: int
    units: UnitSet
    """All the neurons of those layers, as the patcher's masks number them."""
    unit_ids: Int[Tensor, " neuron"]
    """The number, in `units`, of each of `neurons`."""
    pos: Pos
    """The positions at which they are ablated. None is all."""


def _plan_ablations(
    anatomy: Anatomy, sweep: Attribution | None, neurons: int | Iterable[Neuron], n_controls: int, seed: int
) -> _AblationPlan:
    """Choose the neurons and draw their controls. Refuse a sweep that has no scores for their layers on this model."""
    if sweep is not None and isinstance(neurons, int):
        chosen = checked_neurons(anatomy, sweep.top(neurons))
    else:
        chosen = checked_neurons(anatomy, cast("Iterable[Neuron]", neurons))
    units = unit_table(anatomy, ["neurons"], {layer for layer, _ in chosen}, by_position=False)
    widths = {group.layer: group.count for group in units.groups}
    if sweep is not None and any(len(sweep.get(layer, ())) != width for layer, width in widths.items()):
        raise CentroidError("The sweep has no scores for some of these neurons. Pass a sweep of them, on this model.")
    ablated = chosen + _draw_controls(widths, chosen, n_controls, seed)
    unit_ids = units.ids(pd.DataFrame(ablated, columns=["layer", "index"]).assign(kind="neurons", position=None))
    pos = None if sweep is None else from_json_value(sweep.settings.pos)
    return _AblationPlan(ablated, len(chosen), units, unit_ids, pos)


def _draw_controls(widths: dict[int, int], chosen: Sequence[Neuron], n_controls: int, seed: int) -> list[Neuron]:
    """Draw random other neurons to ablate as controls. There are fewer than `n_controls` if a layer runs out.

    They come from each chosen neuron's layer in turn, so that they are spread over the layers as the chosen ones are.
    `widths` has each layer's number of neurons.
    """
    generator = np.random.default_rng(seed)
    excluded = set(chosen)
    candidates = {}
    for layer, width in widths.items():
        shuffled = generator.permutation(width).tolist()
        candidates[layer] = [neuron for neuron in shuffled if (layer, neuron) not in excluded]
    controls = []
    for turn in range(n_controls):
        layer, _ = chosen[turn % len(chosen)]
        if candidates[layer]:
            controls.append((layer, candidates[layer].pop()))
    return controls


class _Outcome(NamedTuple):
    """What the ablations did, over all the examples."""

    before: float
    """The measure's mean on the unedited model."""
    changes: EffectTotals
    """Each neuron's change of the measure."""
    computed_in: str
    """The name of the dtype that the passes computed in."""


def _run_ablations(
    plan: _AblationPlan,
    measure: _Measure,
    batches: Batches,
    mean_data: Batches | None,
    precision_name: PrecisionName,
    progress: bool,
) -> _Outcome:
    """Ablate each planned neuron alone on every batch, and total the changes in the measured output.

    A neuron is set to its mean over `mean_data`, or with None to zero. `precision_name` is the user's `precision=`.
    """
    later_batches = iter(batches)
    first_batch = next(later_batches)
    first_example = first_batch if batches.splitter.limit.is_fixed else first_batch.part(slice(0, 1))
    limit_on_copies = PassLimit(_INPUT_VALUES_PER_PASS)
    processes = Processes()
    with (
        processes.bar(None, "Ablate", shown=progress, delay=2, unit=" passes") as bar,
        torch.no_grad(),
        full_precision(),
        Precision(plan.units.anatomy, precision_name, processes, bar).applied(lambda: first_example) as precision,
    ):
        baseline = _baseline(plan, mean_data)

        def patcher_for(batch: Batch, copies: int = 1) -> Patcher[PatchBatch]:
            """Return a patcher that ablates neurons in this batch, and reads the chosen metric from the logits."""
            metric = partial(_read_measure, measure.metric_for(batch))
            patch_batch = PatchBatch(prompts=batch, metric=metric, pos=plan.pos)
            return Patcher(plan.units, baseline, patch_batch, copies, bar.update)

        def ablate(unit_ids: Int[Tensor, " neuron"], batch: Batch) -> tuple[Tensor, Float[Tensor, "example neuron"]]:
            """Return each example's unedited metric, and how it changes when each of some neurons is ablated."""

            def with_copies(part: Part) -> tuple[Tensor, Tensor]:
                patcher = patcher_for(batch, part.copies)
                return patcher.clean_metric, _changes_by_neuron(patcher, unit_ids)

            # This limit takes the batch as one example. If even one copy doesn't fit, the splitter halves the batch.
            return next(limit_on_copies.map(with_copies, [batch.input.numel()], room=len(unit_ids)))

        def precision_trial() -> TrialResult:
            """Return the chosen neurons' effects on the first batch, to compare between half precision and float32."""
            parts = batches.splitter.map(partial(ablate, plan.unit_ids[: plan.n_chosen]), [first_batch])
            trial_changes = torch.cat([changes for _, changes in parts])
            return TrialResult.of_effects(trial_changes.mean(dim=0).numpy())

        def map_patchers(work: Callable[[Patcher[PatchBatch]], Tensor]) -> Iterable[Tensor]:
            return batches.splitter.map(lambda batch: work(patcher_for(batch)), [first_batch])

        # A trial runs the first batch twice, so it can't pay off for two batches or fewer.
        is_small = batches.length is not None and batches.length <= 2 * len(first_batch)
        precision.choose(precision_trial, map_patchers, is_small=is_small)

        before = EffectTotals()
        changes = EffectTotals()
        all_batches = chain([first_batch], later_batches)
        for clean_metric, batch_changes in batches.splitter.map(partial(ablate, plan.unit_ids), all_batches):
            before.add(clean_metric[:, None])
            changes.add(batch_changes)
        return _Outcome(before.mean[0], changes, precision.computed_in)


def _baseline(plan: _AblationPlan, mean_data: Batches | None) -> Baseline:
    """Return what an ablated neuron is set to: its mean over `mean_data`, or without such data, zero.

    A mean leaves a causal model's first token as it is. If only that token is to be ablated, every change would be
    zero, so the call is refused.
    """
    if mean_data is None:
        return zero_baseline(plan.units)
    means = fit_means(plan.units, mean_data, mean_data.splitter, Processes(), by_position=False)
    baseline = means.baseline("mean", plan.units)
    if baseline.first_position and to_json_value(plan.pos) in (0, [0]):
        raise CentroidError('This sweep scored the first token, which a mean leaves as it is. Pass ablation="zero".')
    return baseline


def _changes_by_neuron(
    patcher: Patcher[PatchBatch], unit_ids: Int[Tensor, " neuron"]
) -> Float[Tensor, "example neuron"]:
    """Return how each example's metric changes when each of some neurons is ablated alone."""
    masks = (SparseMask.removing(unit_id) for unit_id in unit_ids.split(1))
    return (patcher.metrics(masks) - patcher.clean_metric).T


def _read_measure(
    metric: LogitMetric | None, logits: Float[Tensor, "batch 1 vocab"], clean_logits: Callable[[], Tensor]
) -> Float[Tensor, " batch"]:
    """Apply a metric to the logits at each example's last token, and check that it gives one finite number for each.

    Args:
        metric: With None, it is the logit that the unedited model ranks first, less the mean logit.
        clean_logits: Gives the unedited model's logits.
    """
    if metric is None:
        predicted = clean_logits()[:, 0].argmax(-1).cpu()
        metric = LogitDifference(predicted, None)
    last_logits = logits[:, 0]
    values = metric(last_logits)
    if not isinstance(values, Tensor) or values.numel() != len(last_logits) or not values.isfinite().all():
        raise CentroidError(
            "The metric must give one finite number for each example. "
            f"It gets logits of shape {tuple(last_logits.shape)}."
        )
    return values.flatten()
