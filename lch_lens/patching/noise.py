"""How far rounding moves an effect in half precision, where there is no float32 result to compare it with.

An effect is a difference between two passes, each of which rounds every activation. To measure that, the units are
scaled by a few of their last bits, up and then down. The true changes cancel in the mean of those two passes, so what
separates that from the unedited pass is rounding.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.data.distributed import Processes
from lch_lens.engine.edits import Edit
from lch_lens.patching.patcher import Patcher, finite
from lch_lens.patching.totals import EffectTotals

_DRAWS = 3


def rounding_noise(patchers: Iterable[Patcher[Any]], processes: Processes) -> float:
    """Return the noise in an effect's mean over some batches."""
    totals = EffectTotals()
    for patcher in patchers:
        random = np.random.default_rng(0)
        totals.add(torch.stack([_one_draw(patcher, random) for _ in range(_DRAWS)], dim=1))
    totals = totals.gathered(processes)
    if_independent = float(totals.squares.mean().sqrt()) / totals.count
    # Examples that are much alike are also rounded alike.
    return max(if_independent, float(np.sqrt(np.square(totals.mean).mean())))


def _one_draw(patcher: Patcher[Any], random: np.random.Generator) -> Float[Tensor, " example"]:
    """Return one sample of the noise in each example's effect."""
    units = patcher.units
    step = 2 * torch.finfo(units.anatomy.compute_dtype).eps
    signs = [
        (site, torch.from_numpy(random.choice([-1, 1], size)).to(units.anatomy.like))
        for group, (site, size) in zip(units.groups, units.sites, strict=True)
        if group.kind != "latents"
    ]

    def metric_when_scaled(by: float) -> Tensor:
        return finite(patcher.under([Edit(site, 1 + by * sign) for site, sign in signs])[0][0])

    rounding = (metric_when_scaled(step) + metric_when_scaled(-step)) / 2 - patcher.clean_metric
    # This has one and a half times the variance of a pass, and an effect has twice.
    return rounding * (2 / 1.5) ** 0.5
