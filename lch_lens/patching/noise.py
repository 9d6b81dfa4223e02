"""How far rounding moves an effect in half precision, where there is no float32 result to compare it with.

An effect is a difference between two passes, each of which rounds every activation. To measure that, the units are
scaled by a few of their last bits, up and then down. The true changes cancel in the mean of those two passes, so what
separates that mean from the unedited pass is rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.data.distributed import Processes
from lch_lens.engine.edits import Edit
from lch_lens.patching.patcher import Patcher, require_finite
from lch_lens.patching.totals import EffectTotals

PatcherMap = Callable[[Callable[[Patcher[Any]], Tensor]], Iterable[Tensor]]
"""Applies a function to the patcher of each batch of some examples, and yields the results."""

_N_DRAWS = 3
"""How many samples of the noise are taken on each example."""
_VARIANCE_OF_AN_EFFECT = 2
_VARIANCE_OF_A_DRAW = 1.5
"""Both as multiples of the variance that rounding gives one pass. An effect is one pass less another, and a draw is
the mean of two passes less a third."""


def rounding_noise(map_patchers: PatcherMap, processes: Processes) -> float:
    """Estimate how far half-precision rounding moves a mean effect on these batches, with no float32 pass to go by."""
    totals = EffectTotals()
    for draws in map_patchers(_draw_noises):
        totals.add(draws)
    totals = totals.gather(processes)
    noise_if_independent = float((totals.mean_squares.mean() / totals.count).sqrt())
    # Examples that are much alike are also rounded alike, so their noise may not average out.
    noise_of_the_mean = float(np.sqrt(np.square(totals.mean).mean()))
    return max(noise_if_independent, noise_of_the_mean)


def _draw_noises(patcher: Patcher[Any]) -> Float[Tensor, "example draw"]:
    """Return a few samples of the rounding noise in each example's effect, from the same draws on every batch."""
    random = np.random.default_rng(0)
    return torch.stack([_draw_noise(patcher, random) for _ in range(_N_DRAWS)], dim=1)


def _draw_noise(patcher: Patcher[Any], random: np.random.Generator) -> Float[Tensor, " example"]:
    """Return one sample of the rounding noise in each example's effect.

    The units are scaled by a few last bits in random directions, and then in the opposite ones. The true changes cancel
    in the mean of the two passes, so its distance from the unedited metric is rounding.
    """
    anatomy = patcher.units.anatomy
    step = 2 * torch.finfo(anatomy.compute_dtype).eps
    signs_by_site = [
        (
            group.site,
            torch.from_numpy(random.choice([-1, 1], group.count * group.width)).to(anatomy.activation_template),
        )
        for group in patcher.units.groups
        if group.kind != "latents"  # They aren't the site's tensor. Their SAE's error has its site and its width.
    ]

    def metric_when_scaled(change: float) -> Float[Tensor, " example"]:
        edits = [Edit(site, keep=1 + change * signs) for site, signs in signs_by_site]
        return require_finite(patcher.run_with_edits(edits).metrics[0])

    rounding = (metric_when_scaled(step) + metric_when_scaled(-step)) / 2 - patcher.clean_metric
    return rounding * (_VARIANCE_OF_AN_EFFECT / _VARIANCE_OF_A_DRAW) ** 0.5
