"""`latent_effects`: what switching off each of an SAE's latents does to a task.

Unless the user lists the latents, one gradient for each batch screens them all, and twice as many as were asked for go
on. Each of those is then switched off alone, in a real pass. The same pass is repeated with *controls*: shifts of the
same length at the same tokens, in random directions. They show how much of an effect any change of that size has.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from sae_lens import SAE
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.circuits import Task
from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.circuits.measuring.gaps import warn_if_model_fails_task
from lch_lens.data.distributed import Processes
from lch_lens.engine.edits import Edit
from lch_lens.errors import CentroidError, check_count
from lch_lens.latents.dictionary import for_inference, with_training_bos
from lch_lens.latents.metadata import RowMetadata
from lch_lens.latents.mlp_latents import checked_latent
from lch_lens.models import anatomy_of
from lch_lens.patching.baselines import zero_baseline
from lch_lens.patching.patcher import require_finite
from lch_lens.patching.precision import N_LARGEST, PrecisionName, TrialResult
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.totals import EffectTotals
from lch_lens.sae.interpreting.switches import DecodingSwitch, MlpInputSwitch, Switch
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.task_data import Scope, task_data

Item = TypeVar("Item")

_CANDIDATES_PER_LATENT = 2
"""How many latents pass the screen for each that is asked for, since a first-order estimate may misrank them."""
_TINY = 1e-30


@public
def latent_effects(
    sae: SAE,
    model: nn.Module,
    task: Task,
    latents: int | Iterable[int] = 20,
    *,
    n_controls: int = 4,
    max_change: float = 1.0,
    seed: int = 0,
    batch_size: int | None = None,
    processor: Any = None,
    progress: bool = True,
    distributed: bool = False,
    precision: PrecisionName = "auto",
    **model_kwargs: Any,
) -> pd.DataFrame:
    """Switch latents off one at a time, at every token that the SAE covers, and rank them by the effect on a task.

    Args:
        sae: An SAE of activations or a transcoder, whose latent is taken out of its decoding. Or an SAE of a plain or
            gated MLP's centroids, whose latent is switched off as `steer` does.
        model: The SAE's model.
        task: A `circuits.Task`. Its counterfactuals aren't used.
        latents: A list of latents; or a number, for that many of the latents that matter most. Twice that number are
            chosen by a first-order screen, and measured. Fewer are returned if fewer pass it.
        n_controls: How many times to make changes of the same size, at the same tokens, in random directions.
        max_change: For an SAE of centroids, the longest change to the MLP's input, as a share of its length.
        seed: Seeds the controls' directions. The global generator is left alone.
        batch_size: Examples in a forward pass. Defaults to a size that suits the model and the prompts' lengths.
        processor: The tokenizer or image processor. Defaults to the model's.
        progress: Whether to show a progress bar.
        distributed: Under `torchrun`, share the work. Every process must then make this call.
        precision: For a model in half precision. "auto" computes in float32 unless a trial shows that rounding is
            harmless, "float32" always does, and "model" never does.
        **model_kwargs: `prepend_bos`, which defaults to the SAE's own, `template_options`, and other arguments of the
            model's forward pass.

    Returns:
        A row for each `latent`, with the largest effect first. `effect` is the metric less the metric with the latent
        off, so it is positive if the latent helps, and `stderr` is its standard error over examples. `control` is the
        root mean square of the random changes' effects. `tokens` counts where the latent fired, and `failed` where it
        stayed on. `change` is the mean length of the edit, as a share of the edited tensor's. `computed_in` names the
        dtype that the effects were computed in.

    Example:
        >>> lch.sae.latent_effects(sae, model, lch.circuits.Task.example(8), 2)
    """
    check_count("n_controls", n_controls)
    check_count("seed", seed, least=0)
    sae = for_inference(sae)
    anatomy = anatomy_of(model)
    # The switch makes the edits, so no unit is ever masked. The scope only names units at the edited layer.
    switch: Switch
    if RowMetadata.of(sae).kind == "centroids":
        switch = MlpInputSwitch(sae, anatomy, processor, max_change)
        scope = Scope("neurons", switch.layer, by_position=False, baseline="zero")
    else:
        switch = DecodingSwitch(sae, anatomy, processor)
        scope = Scope([sae], None, by_position=False, baseline="zero")
    settings = RunSettings(
        batch_size=batch_size,
        processor=processor,
        progress=progress,
        distributed=distributed,
        precision=precision,
        model_kwargs=with_training_bos(sae, anatomy, model_kwargs),
    )

    with task_data(model, task, scope, "Switch off", settings=settings) as data:
        experiment = Experiment(data, zero_baseline(data.units))
        candidates = _choose_candidates(sae, switch, experiment, latents)
        experiment.choose_precision(partial(_precision_trial, switch, experiment, candidates[:N_LARGEST]), data.pairs)
        table, clean_metric = _measure(switch, experiment, candidates, n_controls, seed)
        table["computed_in"] = data.precision.computed_in
    warn_if_model_fails_task(task, clean_metric)
    table = table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)
    return table if isinstance(latents, Iterable) else table[:latents]


def _choose_candidates(sae: SAE, switch: Switch, experiment: Experiment, latents: int | Iterable[int]) -> list[int]:
    """Return the latents to measure: those that the user listed, each once, or else those estimated to matter most."""
    if isinstance(latents, Iterable):
        candidates = list(dict.fromkeys(checked_latent(sae, latent) for latent in latents))
    else:
        check_count("latents", latents)
        candidates = _screen(switch, experiment, _CANDIDATES_PER_LATENT * latents)
    if not candidates:
        raise CentroidError("There are no latents to switch off: the list is empty, or none fires on these prompts.")
    return candidates


def _screen(switch: Switch, experiment: Experiment, count: int) -> list[int]:
    """Return up to `count` latents with the largest first-order effects, largest first, leaving out effects of zero.

    It takes one gradient for each batch, where measuring every latent would take a pass for each.
    """

    def estimate(patcher: PairPatcher) -> Float[Tensor, " latent"]:
        latents = switch.read(patcher.batch.prompts)
        # The gradient in a shift of zero is the gradient in the tensor that it is added to.
        shift = torch.zeros_like(latents.edited_tensor, requires_grad=True)
        metric = patcher.run_with_edits([Edit(switch.site, shift=shift)])[0].sum()
        (gradient,) = torch.autograd.grad(metric, shift, materialize_grads=True)
        estimates = switch.estimate_effects(latents, gradient)
        if experiment.data.metric == "kl":
            # The KL divergence has a gradient of zero at the unedited model, so the latents' values rank them.
            estimates = latents.values.abs()
        return estimates.sum(dim=(0, 1))

    totals = EffectTotals()
    for estimates in experiment.map(estimate, experiment.pairs):
        totals.add(estimates[None])
    magnitudes = np.abs(totals.gather(experiment.processes).mean)
    largest = np.argsort(-magnitudes, kind="stable")[:count]
    return [latent for latent in largest.tolist() if magnitudes[latent] != 0]


def _precision_trial(switch: Switch, experiment: Experiment, latents: list[int], pairs: Sequence[Pair]) -> TrialResult:
    """Return a few latents' effects on the metric, measured on a few examples.

    It is run both in half precision and in float32, to see whether rounding would spoil the full result.
    """
    totals = EffectTotals()
    for measured in experiment.map(partial(_measure_batch, switch, latents=latents, n_controls=0, seed=0), pairs):
        totals.add(measured.effects)
    return TrialResult.of_effects(totals.gather(experiment.processes).mean)


def _measure(
    switch: Switch, experiment: Experiment, latents: list[int], n_controls: int, seed: int
) -> tuple[pd.DataFrame, Float[Tensor, " pair"]]:
    """Switch each latent off on the whole task. Return the table, unsorted, and the unedited model's metrics."""
    processes = experiment.processes
    totals = EffectTotals()
    tallies = []
    clean_metrics = []
    measure_batch = partial(_measure_batch, switch, latents=latents, n_controls=n_controls, seed=seed)
    for measured in experiment.map(measure_batch, experiment.pairs):
        totals.add(measured.effects)
        tallies.append(measured.tallies)
        clean_metrics.append(measured.clean_metric)
    totals = totals.gather(processes)
    n_tokens, n_failed, summed_change = torch.stack(_gather_lists(processes, tallies)).sum(dim=0).T.numpy()
    clean_metric = torch.cat(_gather_lists(processes, clean_metrics))

    # Each latent's first column is its own effect, and the others are its controls'.
    means = totals.mean.reshape(len(latents), -1)
    stderrs = totals.stderr.reshape(len(latents), -1)
    table = pd.DataFrame(
        {
            "latent": latents,
            "effect": means[:, 0],
            "stderr": stderrs[:, 0],
            "control": np.sqrt(np.square(means[:, 1:]).mean(axis=1)),
            "tokens": n_tokens.astype(int),
            "failed": n_failed.astype(int),
            "change": summed_change / np.maximum(n_tokens, 1),
        }
    )
    return table, clean_metric


def _gather_lists(processes: Processes, items: list[Item]) -> list[Item]:
    """Return the items of every process of the job as one list, in the order of the processes."""
    return [item for items_of_process in processes.gather(items) for item in items_of_process]


class _BatchMeasurement(NamedTuple):
    """What switching off each of some latents does on one batch."""

    effects: Float[Tensor, "pair latent 1+control"]
    """How far the metric falls with the latent off, and then under each of its controls."""
    tallies: Float[Tensor, "latent 3"]
    """The tokens where the latent fires, those where it stays on, and the sum of its shifts' relative lengths."""
    clean_metric: Float[Tensor, " pair"]


@torch.no_grad()
def _measure_batch(
    switch: Switch, patcher: PairPatcher, latents: list[int], n_controls: int, seed: int
) -> _BatchMeasurement:
    """Measure on one batch what switching off each latent does to the metric, and what random shifts as long do.

    Each latent takes one pass, and one for each of the `n_controls` random shifts. One that never fires takes none.
    """
    batch_latents = switch.read(patcher.batch.prompts)
    edited_tensor = batch_latents.edited_tensor
    effects = []
    tallies = []
    for latent in latents:
        shift, n_failed = switch.switch_off(batch_latents, latent)
        shift_lengths = shift.norm(dim=-1, keepdim=True)
        n_tokens = int(batch_latents.values[..., latent].count_nonzero())
        latent_effect = torch.zeros(1 + n_controls, len(patcher.batch), dtype=torch.float64, device="cpu")
        if n_tokens:
            controls = _control_shifts(shift, shift_lengths, n_controls, np.random.default_rng([seed, latent]))
            for index, tried_shift in enumerate([shift, *controls]):
                edit = Edit(switch.site, shift=tried_shift.view(edited_tensor.shape))
                latent_effect[index] = patcher.clean_metric - require_finite(patcher.run_with_edits([edit])[0][0])
        effects.append(latent_effect)
        tensor_lengths = edited_tensor.to(shift).norm(dim=-1).view(shift_lengths.shape).clamp(min=_TINY)
        tallies.append([n_tokens, n_failed, float((shift_lengths / tensor_lengths).sum())])
    return _BatchMeasurement(
        rearrange(effects, "latent change pair -> pair latent change"),
        torch.tensor(tallies, device="cpu"),
        patcher.clean_metric,
    )


def _control_shifts(
    shift: Float[Tensor, "batch pos d"],
    lengths: Float[Tensor, "batch pos 1"],
    n_controls: int,
    generator: np.random.Generator,
) -> list[Float[Tensor, "batch pos d"]]:
    """Return random shifts as long as a latent's `shift` at each token, to show what any change of that size does.

    Each has one direction for all tokens, because the real shifts of one latent are much alike too.
    """
    directions = torch.from_numpy(generator.standard_normal((n_controls, shift.shape[-1]))).to(shift)
    return [lengths * direction for direction in nn.functional.normalize(directions)]
