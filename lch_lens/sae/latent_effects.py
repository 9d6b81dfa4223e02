"""`latent_effects`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Bool, Float
from sae_lens import SAE
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.circuits import Task
from lch_lens.circuits.experiment import Experiment, PairPatcher
from lch_lens.circuits.gaps import warn_if_not_done
from lch_lens.circuits.task_data import Scope, task_data
from lch_lens.engine.batch import Batch
from lch_lens.engine.closed_form import Centroid
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import Read, run
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError, check_count
from lch_lens.models.tokens import bos_of
from lch_lens.patching.baselines import zero_baseline
from lch_lens.patching.noise import RoundingNoise
from lch_lens.patching.patcher import finite
from lch_lens.patching.totals import EffectTotals
from lch_lens.sae.latents import LatentTarget, MlpLatents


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
    """Switch latents off one at a time, as `steer` does, and rank them by what that does to a task.

    Args:
        sae: An SAE of a plain or gated MLP's centroids.
        model: Its model.
        task: A `circuits.Task`. Its counterfactuals aren't used.
        latents: Their numbers; or how many to take, of those that fire most on the task's prompts.
        n_controls: How many times to make changes of the same size, at the same tokens, in random directions.
        max_change: As in `steer`.
        seed: For those directions.
        **options: As in `circuits.effects`.

    Returns:
        A row for each latent, largest `effect` first: the metric less the metric with the latent off, so positive if it
        helps, and its `stderr` over examples. `control` is the root mean square of the random changes' effects.
        `tokens` counts where it fired, `failed` where it stayed on, and `change` is the mean share of the input's
        length moved.

    Example:
        >>> lch.sae.latent_effects(sae, model, lch.circuits.Task.example(), 10)
    """
    check_count("n_controls", n_controls)
    check_count("seed", seed, least=0)
    own = MlpLatents(sae, model)
    with (
        task_data(model, task, Scope("neurons", own.layer, False, "zero"), "Switch off", **options) as data,
        torch.no_grad(),
    ):
        experiment, processes = Experiment(data, zero_baseline(data.units)), data.processes
        bos = bos_of(own.anatomy.model, options.get("processor"))
        chosen = (
            list(dict.fromkeys(map(own.checked, latents)))
            if isinstance(latents, Iterable)
            else _most_active(own, experiment, bos, latents)
        )
        if not chosen:
            raise CentroidError(
                "There are no latents to switch off: the list is empty, or none fires on these prompts."
            )
        totals, noise, counts, clean = EffectTotals(), RoundingNoise(own.anatomy, processes), [], []
        for patcher in experiment.patchers(data.pairs):
            effects, count = _on_batch(own, patcher, chosen, bos, n_controls, max_change, seed)
            totals.add(effects)
            noise.add(patcher)
            counts.append(count)
            clean.append(patcher.clean_metric)
        totals = totals.gathered(processes)
        counts, clean = ([each for part in processes.gather(found) for each in part] for found in (counts, clean))
        means, errors = (each.reshape(len(chosen), -1) for each in (totals.mean, totals.stderr))
        noise.warn_of_effects(means[:, 0])
    warn_if_not_done(task, torch.cat(clean))
    tokens, failed, moved = torch.stack(counts).sum(dim=0).T.numpy()
    table = pd.DataFrame({"latent": chosen, "effect": means[:, 0], "stderr": errors[:, 0]})
    table["control"] = np.sqrt(np.square(means[:, 1:]).mean(axis=1))
    table = table.assign(tokens=tokens.astype(int), failed=failed.astype(int), change=moved / np.maximum(tokens, 1))
    return table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)


def _read(
    latents: MlpLatents, batch: Batch, bos: int | None
) -> tuple[Tensor, Float[Tensor, "row latent"], Bool[Tensor, " row"]]:
    """Return the MLP's input, and for each of its vectors the latents' values and whether it is a real token but
    BOS."""
    reads: dict[str, Read] = {
        "x": Activation(latents.located.start),
        "span": Centroid(latents.located, latents.request),
    }
    found = run(latents.anatomy, batch, reads)
    values = latents.encoded(found["span"].centroid.flatten(end_dim=-2).to(latents.dtype))[1]
    real = (
        (batch.token_mask & (batch.input != (-1 if bos is None else bos))).flatten()
        if batch.is_text
        else torch.ones_like(values[:, 0]).bool()
    )
    return found["x"].tensor, values, real.to(values.device)


def _most_active(latents: MlpLatents, experiment: Experiment, bos: int | None, count: int) -> list[int]:
    check_count("latents", count)
    total = torch.zeros(latents.sae.cfg.d_sae, device="cpu")
    for patcher in experiment.patchers(experiment.pairs):
        _, values, real = _read(latents, patcher.batch.prompts, bos)
        total += values[real].sum(dim=0).cpu()
    sums, best = torch.stack(experiment.processes.gather(total)).sum(dim=0).topk(min(count, len(total)))
    return best[sums > 0].tolist()


def _on_batch(
    latents: MlpLatents,
    patcher: PairPatcher,
    chosen: list[int],
    bos: int | None,
    n_controls: int,
    most: float,
    seed: int,
) -> tuple[Float[Tensor, "pair latent 1+control"], Float[Tensor, "latent 3"]]:
    """Return each latent's effects and its controls'; and its tokens, failures and summed change."""
    x, values, real = _read(latents, patcher.batch.prompts, bos)
    flat, effects, counts = x.flatten(end_dim=-2).to(latents.dtype), [], []
    for latent in chosen:
        fires = real & (values[:, latent] != 0)
        shift = latents.shift_for(flat[fires], LatentTarget(latent, 0), most)
        lengths, random = shift.norm(dim=-1, keepdim=True), np.random.default_rng([seed, latent])
        # Each control is one direction for all tokens, as the real changes are much alike too.
        directions = nn.functional.normalize(
            torch.from_numpy(random.standard_normal((n_controls, 1, x.shape[-1]))).to(flat), dim=-1
        )
        effects.append(torch.zeros(1 + n_controls, len(patcher.batch), dtype=torch.float64, device="cpu"))
        for index, own in enumerate([shift, *(directions * lengths)] if fires.any() else []):
            edit = Edit(latents.located.start, shift=torch.zeros_like(flat).index_put((fires,), own).view(x.shape))
            effects[-1][index] = patcher.clean_metric - finite(patcher.under([edit])[0][0])
        failed = latents.values_at(flat[fires] + shift, latent).count_nonzero()
        counts.append([float(each) for each in (fires.sum(), failed, (lengths[:, 0] / flat[fires].norm(dim=-1)).sum())])
    return rearrange(effects, "latent change pair -> pair latent change"), torch.tensor(counts, device="cpu")
