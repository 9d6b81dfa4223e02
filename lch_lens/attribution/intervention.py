"""Proof by intervention: really ablate neurons, and see what the model's output does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.attribution.named_neurons import Neuron, checked_neurons
from lch_lens.attribution.sweep_result import Attribution
from lch_lens.attribution.sweep_runner import fingerprint, is_per_example
from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.modes import full_precision
from lch_lens.engine.positions import from_plain, plain
from lch_lens.errors import CentroidError, DataError, check_choice, check_count
from lch_lens.logit_readout import LogitDifference, LogitReadout, Target
from lch_lens.models import anatomy_of
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.baselines import zero_baseline
from lch_lens.patching.means import fit_means
from lch_lens.patching.patch_batch import PatchBatch
from lch_lens.patching.patcher import Patcher
from lch_lens.patching.precision import Figures, Precision, PrecisionName
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.kinds import unit_table

_VALUES_AT_ONCE = 512
"""Tokens in one batch of copies. An image counts as more, so it gets a pass of its own."""


@public
def intervene(
    model: nn.Module,
    input: Any,
    result: Attribution | None,
    neurons: int | Iterable[Neuron] = 10,
    *,
    ablation: Literal["zero", "mean"] = "zero",
    toward: Target = None,
    versus: Target = None,
    metric: Callable[[Tensor], Tensor] | None = None,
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
        result: The sweep, for its scores, its positions and its aim. With None, name the neurons, as a table from
            `sae.latent_neurons` does; they are then ablated at every position.
        neurons: How many of its top neurons to ablate, or their (layer, neuron) pairs.
        ablation: Set a neuron to zero, or to its mean over the tokens of `reference`. A causal model's first token is
            no part of that mean, and is left as it is.
        toward: Measure this logit less that of `versus`, or less the mean logit. Left out: the sweep's aim, or else the
            token or class that the model predicts. A sweep's answers for each prompt serve only its prompts.
            After a sweep with `readout=`, this or `metric` is needed.
        versus: The token, class or logit number whose logit is subtracted.
        metric: Measure this instead: a function from the logits at each example's last token, `[batch, vocab]`, to one
            number for each example.
        reference: The data for the means. Left out: `input`.
        n_controls: How many other neurons to ablate, drawn at random from the same layers.
        seed: Seeds all that is random. The global generator is left alone.
        batch_size: Examples in a forward pass. Left out: 16.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        precision: For a model in half precision, as in `circuits.effects`.
        **model_kwargs: `prepend_bos`, and other arguments of the model's forward pass.

    Returns:
        A row for each neuron: its `score`, whether it is a `control`, the measure's mean `before` the ablation, its
        mean `change`, that change's `stderr` over examples, and the `measure`'s name. `attrs["computed_in"]` names the
        dtype that the changes were computed in.

    Example:
        >>> sweep = lch.neuron_attribution(model, "The keys", toward=" are", versus=" is")
        >>> lch.intervene(model, "The keys", sweep, 5)
    """
    check_choice("ablation", ablation, ("zero", "mean"))
    check_count("n_controls", n_controls, least=0)
    if metric is not None and (toward is not None or versus is not None):
        raise CentroidError("metric= and toward= each say what to measure. Choose one.")
    anatomy = anatomy_of(model)
    preprocessor = Preprocessor(anatomy, processor, max_tokens, model_kwargs, continues=True)
    batches = Batches(preprocessor, input, batch_size, together=is_per_example(metric, model_kwargs))
    is_inherited = metric is None and toward is None and versus is None
    if not isinstance(result, Attribution) and (result is not None or isinstance(neurons, int)):
        raise CentroidError(
            "The third argument is a sweep from neuron_attribution; or None, followed by the neurons to ablate."
        )
    if is_inherited and result is not None:
        toward, versus = result.settings.toward, result.settings.versus
        _check_inherited(result, batches)
    aim = None if toward is None and versus is None else LogitReadout(preprocessor, toward, versus, batches.length)
    chosen = checked_neurons(
        anatomy, result.top(neurons) if result and isinstance(neurons, int) else cast(Any, neurons)
    )
    units = unit_table(anatomy, ["neurons"], {layer for layer, _ in chosen}, by_position=False)
    if result and any(len(result.get(own.layer, ())) != own.count for own in units.groups):
        raise CentroidError("The sweep has no scores for some of these neurons. Pass a sweep of them, on this model.")
    everyone = chosen + _controls({own.layer: own for own in units.groups}, chosen, n_controls, seed)
    table, alone = pd.DataFrame(everyone, columns=["layer", "neuron"]), Processes()
    ids = units.ids(table.rename(columns={"neuron": "index"}).assign(kind="neurons", position=None))

    pos = from_plain(result.settings.pos) if result else None
    if ablation == "mean" and reference is None and batches.once:
        raise DataError("A mean ablation reads the input twice, and an iterator can't be. Pass a list, or reference=.")
    later_batches = iter(batches)
    first_batch = next(later_batches)
    with (
        alone.bar(None, "Ablate", shown=progress, delay=2, unit=" passes") as bar,
        torch.no_grad(),
        full_precision(),
        Precision(anatomy, precision, alone, bar).applied(lambda: first_batch) as arithmetic,
    ):
        baseline = zero_baseline(units)
        if ablation == "mean":
            data = batches if reference is None else Batches(preprocessor, reference, batch_size)
            baseline = fit_means(units, data, alone, by_position=False).baseline("mean", units)
        if baseline.first_position and plain(pos) in (0, [0]):
            raise CentroidError(
                'This sweep scored the first token, which a mean leaves as it is. Pass ablation="zero".'
            )

        def patcher_of(batch: Batch) -> Patcher[PatchBatch]:
            measure = partial(_measured, metric or (aim and aim.difference(batch)))
            copies = _VALUES_AT_ONCE // batch.input.numel()
            return Patcher(units, baseline, PatchBatch(prompts=batch, metric=measure, pos=pos), copies, bar.update)

        def trial() -> Figures:
            return Figures.of_effects(_changes(patcher_of(first_batch), ids[: len(chosen)]).mean(dim=0).numpy())

        is_small = batches.length is not None and batches.length <= 2 * len(first_batch)
        arithmetic.choose(trial, lambda: [patcher_of(first_batch)], is_small=is_small)
        before = EffectTotals()
        changes = EffectTotals()
        for patcher in map(patcher_of, chain([first_batch], later_batches)):
            before.add(patcher.clean_metric[:, None])
            changes.add(_changes(patcher, ids))
        table.attrs["computed_in"] = arithmetic.computed_in
    table.attrs["ablation"] = ablation
    return table.assign(
        score=[float(result[layer][neuron]) if result else math.nan for layer, neuron in everyone],
        control=table.index >= len(chosen),
        before=before.mean[0],
        change=changes.mean,
        stderr=changes.stderr,
        measure=_measure_name(metric, toward, versus),
    )


def _changes(patcher: Patcher[PatchBatch], ids: Int[Tensor, " neuron"]) -> Float[Tensor, "example neuron"]:
    """Return how the measure changes when each of some neurons is ablated alone."""
    masks = (patcher.units.mask(one, 1, inside=0) for one in ids.split(1))
    return (patcher.metrics(masks) - patcher.clean_metric).T


def _check_inherited(result: Attribution, batches: Batches) -> None:
    """Refuse a sweep whose aim doesn't carry over to this input."""
    settings = result.settings
    if settings.readout == "custom":
        raise CentroidError(
            "The sweep's readout= is a direction inside the model, and no measure of its output. Pass toward= or "
            "metric= to say what to measure."
        )
    is_per_prompt = any(isinstance(targets, list) for targets in (settings.toward, settings.versus))
    if is_per_prompt and (
        batches.length != settings.n_examples or f"{sum(map(fingerprint, batches)):x}" != result._inputs
    ):
        raise CentroidError(
            "The sweep had an answer for each of its prompts, and these aren't known to be the same prompts in the "
            "same order. Give their answers again, with toward= and versus=."
        )


def _measure_name(metric: Any, toward: Any, versus: Any) -> str:
    def logit(target: Any, otherwise: str) -> str:
        own = plain(target)
        return otherwise if own is None else "each example's own logit" if isinstance(own, list) else f"logit {own!r}"

    if metric is not None:
        return f"metric {getattr(metric, '__name__', type(metric).__name__)}"
    return f"{logit(toward, 'the predicted logit')} - {logit(versus, 'the mean logit')}"


def _controls(units: Mapping[int, Units], chosen: Sequence[Neuron], count: int, seed: int) -> list[Neuron]:
    """Draw other neurons, from each chosen neuron's layer in turn."""
    random, taken = np.random.default_rng(seed), set(chosen)
    pools = {
        layer: [(layer, int(n)) for n in random.permutation(own.count) if (layer, n) not in taken]
        for layer, own in units.items()
    }
    turns = (pools[chosen[turn % len(chosen)][0]] for turn in range(count))
    return [pool.pop() for pool in turns if pool]


def _measured(measure: Any, logits: Float[Tensor, "batch 1 vocab"], clean: Callable[[], Tensor]) -> Tensor:
    """Return the measure; without one, the logit that the unedited model prefers."""
    value = (measure or LogitDifference(clean()[:, 0].argmax(-1).cpu(), None))(logits := logits[:, 0])
    if not isinstance(value, Tensor) or value.numel() != len(logits) or not value.isfinite().all():
        raise CentroidError(
            f"The metric must give one finite number for each example. It gets logits of shape {tuple(logits.shape)}."
        )
    return value.flatten()
