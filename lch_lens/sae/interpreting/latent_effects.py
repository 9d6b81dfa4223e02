"""`latent_effects`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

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
from lch_lens.circuits.measuring.gaps import warn_if_not_done
from lch_lens.engine.edits import Edit
from lch_lens.errors import CentroidError, check_count
from lch_lens.latents.dictionary import for_inference, with_own_bos
from lch_lens.latents.metadata import RowMetadata
from lch_lens.latents.mlp_latents import checked_latent
from lch_lens.models import anatomy_of
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.patching.baselines import zero_baseline
from lch_lens.patching.patcher import finite
from lch_lens.patching.precision import N_LARGEST, Figures
from lch_lens.patching.totals import EffectTotals
from lch_lens.sae.interpreting.switches import Decoding, Moving, Switch
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.task_data import Scope, task_data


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
    **options: Any,
) -> pd.DataFrame:
    """Switch latents off one at a time, at every token but BOS, and rank them by what that does to a task.

    Args:
        sae: An SAE of activations or a transcoder, whose latent is taken out of its decoding. Or an SAE of a plain or
            gated MLP's centroids, whose latent is switched off as `steer` does.
        model: Its model.
        task: A `circuits.Task`. Its counterfactuals aren't used.
        latents: Their numbers; or how many of those that matter most. Twice as many are tried, by a first-order screen.
        n_controls: How many times to make changes of the same size, at the same tokens, in random directions.
        max_change: As in `steer`.
        seed: For those directions.
        **options: As in `circuits.effects`.

    Returns:
        A row for each latent, largest `effect` first: the metric less the metric with the latent off, so positive if it
        helps, and its `stderr` over examples. `control` is the root mean square of the random changes' effects.
        `tokens` counts where it fired, `failed` where it stayed on, and `change` is the mean share of the edited
        tensor's length moved. `attrs["computed_in"]` names the dtype that the effects were computed in.

    Example:
        >>> lch.sae.latent_effects(sae, model, lch.circuits.Task.example(8), 2)
    """
    check_count("n_controls", n_controls)
    check_count("seed", seed, least=0)
    sae, anatomy = for_inference(sae), anatomy_of(model)
    bos = bos_of(anatomy.model, options.get("processor"))
    is_of_centroids = RowMetadata.of(sae).kind == "centroids"
    switch = Moving(sae, anatomy, bos, max_change) if is_of_centroids else Decoding(sae, anatomy, bos)
    scope = Scope("neurons", switch.layer, False, "zero") if is_of_centroids else Scope([sae], None, False, "zero")
    with task_data(model, task, scope, "Switch off", **with_own_bos(sae, anatomy, options)) as data:
        experiment, processes = Experiment(data, zero_baseline(data.units)), data.processes
        if isinstance(latents, Iterable):
            latents = len(chosen := list(dict.fromkeys(checked_latent(sae, each) for each in latents)))
        else:
            check_count("latents", latents)
            chosen = _screened(switch, experiment, 2 * latents)
        if not chosen:
            raise CentroidError(
                "There are no latents to switch off: the list is empty, or none fires on these prompts."
            )
        experiment.choose_precision(partial(_trial, switch, experiment, chosen[:N_LARGEST]), data.pairs)
        totals = EffectTotals()
        counts = []
        clean = []
        for patcher in experiment.patchers(data.pairs):
            effects, count = _on_batch(switch, patcher, chosen, n_controls, seed)
            totals.add(effects)
            counts.append(count)
            clean.append(patcher.clean_metric)
        totals = totals.gathered(processes)
        counts, clean = ([each for part in processes.gather(found) for each in part] for found in (counts, clean))
        means, errors = (each.reshape(len(chosen), -1) for each in (totals.mean, totals.stderr))
        computed_in = data.precision.computed_in
    warn_if_not_done(task, torch.cat(clean))
    tokens, failed, moved = torch.stack(counts).sum(dim=0).T.numpy()
    table = pd.DataFrame({"latent": chosen, "effect": means[:, 0], "stderr": errors[:, 0]})
    table["control"] = np.sqrt(np.square(means[:, 1:]).mean(axis=1))
    table = table.assign(tokens=tokens.astype(int), failed=failed.astype(int), change=moved / np.maximum(tokens, 1))
    table.attrs["computed_in"] = computed_in
    return table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)[:latents]


def _trial(switch: Switch, experiment: Experiment, chosen: list[int], pairs: Sequence[Pair]) -> Figures:
    """Return some latents' effects on a few pairs, without controls."""
    totals = EffectTotals()
    for patcher in experiment.patchers(pairs):
        totals.add(_on_batch(switch, patcher, chosen, n_controls=0, seed=0)[0])
    return Figures.of_effects(totals.gathered(experiment.processes).mean)


def _screened(switch: Switch, experiment: Experiment, count: int) -> list[int]:
    totals = EffectTotals()
    for patcher in experiment.patchers(experiment.pairs):
        rows = switch.read(patcher.batch.prompts)
        shift = torch.zeros_like(rows.tensor, requires_grad=True)
        metric = patcher.under([Edit(switch.site, shift=shift)])[0].sum()
        (gradient,) = torch.autograd.grad(metric, shift, materialize_grads=True)
        estimates = switch.estimates(rows, gradient)
        # The KL divergence is flat at the whole model, so the latents' sizes stand in.
        totals.add((rows.values.abs() if experiment.data.metric == "kl" else estimates).sum(dim=(0, 1))[None])
    sizes = np.abs(totals.gathered(experiment.processes).mean)
    return [latent for latent in np.argsort(-sizes, kind="stable")[:count].tolist() if sizes[latent]]


@torch.no_grad()
def _on_batch(
    switch: Switch, patcher: PairPatcher, chosen: list[int], n_controls: int, seed: int
) -> tuple[Float[Tensor, "pair latent 1+control"], Float[Tensor, "latent 3"]]:
    """Return each latent's effects and its controls'; and its tokens, failures and summed change."""
    rows, effects, counts = switch.read(patcher.batch.prompts), [], []
    for latent in chosen:
        shift, failed = switch.off(rows, latent)
        lengths, random = shift.norm(dim=-1, keepdim=True), np.random.default_rng([seed, latent])
        # Each control is one direction for all tokens, as the real changes are much alike too.
        directions = torch.from_numpy(random.standard_normal((n_controls, shift.shape[-1]))).to(shift)
        effects.append(torch.zeros(1 + n_controls, len(patcher.batch), dtype=torch.float64, device="cpu"))
        if fired := int(rows.values[..., latent].count_nonzero()):
            for index, own in enumerate([shift, *(lengths * each for each in nn.functional.normalize(directions))]):
                edit = Edit(switch.site, shift=own.view(rows.tensor.shape))
                effects[-1][index] = patcher.clean_metric - finite(patcher.under([edit])[0][0])
        sizes = rows.tensor.to(shift).norm(dim=-1).view(lengths.shape).clamp(min=1e-30)
        counts.append([fired, failed, float((lengths / sizes).sum())])
    return rearrange(effects, "latent change pair -> pair latent change"), torch.tensor(counts, device="cpu")
