"""`latent_effects`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from sae_lens import SAE
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.circuits import Task
from lch_lens.circuits.patching import PatchedBatch, Patching, patching
from lch_lens.circuits.unit_effects import warn_if_not_done
from lch_lens.engine.batch import Batch
from lch_lens.engine.closed_form import Centroid
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import Read, run
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError, check_count
from lch_lens.models.tokens import bos_of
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
        patching(model, task, "neurons", own.layer, "zero", False, label="Switch off", **options) as setting,
        torch.no_grad(),
    ):
        bos = bos_of(own.anatomy.model, options.get("processor"))
        chosen = (
            list(dict.fromkeys(map(own.checked, latents)))
            if isinstance(latents, Iterable)
            else _most_active(own, setting, bos, latents)
        )
        if not chosen:
            raise CentroidError(
                "There are no latents to switch off: the list is empty, or none fires on these prompts."
            )
        found = [_on_batch(own, batch, chosen, bos, n_controls, max_change, seed) for batch in setting.batches()]
        found = [part for parts in setting.processes.gather(found) for part in parts]
    wholes, effects = (torch.cat([part[index] for part in found], dim=-1) for index in (0, 1))
    warn_if_not_done(task, wholes)
    tokens, failed, moved = torch.stack([part[2] for part in found]).sum(dim=0).T.numpy()
    table = pd.DataFrame(
        {"latent": chosen, "effect": effects[:, 0].mean(dim=-1), "stderr": pd.DataFrame(effects[:, 0].T).sem()}
    )
    table["control"] = effects[:, 1:].mean(dim=-1).square().mean(dim=-1).sqrt()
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
    return found["x"].tensor, values, real


def _most_active(latents: MlpLatents, setting: Patching, bos: int | None, count: int) -> list[int]:
    check_count("latents", count)
    total = torch.zeros(latents.sae.cfg.d_sae)
    for batch in setting.pair_batches(setting.pairs):
        _, values, real = _read(latents, batch.prompts, bos)
        total += values[real].sum(dim=0).cpu()
    sums, best = torch.stack(setting.processes.gather(total)).sum(dim=0).topk(min(count, len(total)))
    return best[sums > 0].tolist()


def _on_batch(
    latents: MlpLatents,
    batch: PatchedBatch,
    chosen: list[int],
    bos: int | None,
    n_controls: int,
    most: float,
    seed: int,
) -> tuple[Float[Tensor, " pair"], Float[Tensor, "latent 1+control pair"], Float[Tensor, "latent 3"]]:
    """Return the metric; each latent's effects and its controls'; and its tokens, failures and summed change."""
    x, values, real = _read(latents, batch.batch.prompts, bos)
    flat, effects, counts = x.flatten(end_dim=-2).to(latents.dtype), [], []
    for latent in chosen:
        fires = real & (values[:, latent] != 0)
        shift = latents.shift_for(flat[fires], LatentTarget(latent, 0), most)
        lengths, random = shift.norm(dim=-1, keepdim=True), np.random.default_rng([seed, latent])
        # Each control is one direction for all tokens, as the real changes are much alike too.
        directions = nn.functional.normalize(
            torch.from_numpy(random.standard_normal((n_controls, 1, x.shape[-1]))).to(flat), dim=-1
        )
        effects.append(torch.zeros(1 + n_controls, len(batch.pairs), dtype=torch.float64))
        for index, own in enumerate([shift, *(directions * lengths)] if fires.any() else []):
            edit = Edit(latents.located.start, shift=torch.zeros_like(flat).index_put((fires,), own).view(x.shape))
            effects[-1][index] = batch.whole - batch.measure(batch.logits([edit])["logits"]).cpu()
        failed = latents.values_at(flat[fires] + shift, latent).count_nonzero()
        counts.append([float(each) for each in (fires.sum(), failed, (lengths[:, 0] / flat[fires].norm(dim=-1)).sum())])
    return batch.whole, torch.stack(effects), torch.tensor(counts)
