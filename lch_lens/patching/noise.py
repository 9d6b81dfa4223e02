"""How far rounding moves an effect in half precision.

An effect is a difference between two passes, each of which rounds every activation. To measure that, the units are
scaled by a few of their last bits, up and then down. The true changes cancel in the mean of those two passes, so what
separates that from the unedited pass is rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from lch_lens.calls import warn
from lch_lens.data.distributed import Processes
from lch_lens.engine.edits import Edit
from lch_lens.models import Anatomy
from lch_lens.patching.patcher import Patcher, finite
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units import Mask

_DRAWS, _N_LARGEST, _WITHIN = 3, 20, 0.1
_MOST_AVERAGED = 4
"""More examples than this don't make a gradient's noise smaller: they share the weights, and often a template."""


class RoundingNoise:
    """The noise in some batches' metrics. In float32 it is taken to be zero, and nothing is run."""

    def __init__(self, anatomy: Anatomy, processes: Processes) -> None:
        self._anatomy, self._processes, self._totals = anatomy, processes, EffectTotals()
        self._dtype = str(anatomy.compute_dtype).removeprefix("torch.")

    @property
    def _step(self) -> float:
        """A few of a number's last bits, as a share of it."""
        return 2 * torch.finfo(self._anatomy.compute_dtype).eps

    def add(self, patcher: Patcher[Any]) -> None:
        """Take in a batch."""
        if not self._anatomy.rounds_coarsely:
            return
        random, draws = np.random.default_rng(0), []
        for _ in range(_DRAWS):
            signs = [
                (site, torch.from_numpy(random.choice([-1, 1], size)).to(self._anatomy.like))
                for units, (site, size) in zip(patcher.units.groups, patcher.units.sites, strict=True)
                if units.kind != "latents"
            ]
            up, down = (
                finite(patcher.under([Edit(site, 1 + scale * sign) for site, sign in signs])[0][0])
                for scale in (self._step, -self._step)
            )
            # This has one and a half times the variance of a pass, and an effect has twice.
            draws.append(((up + down) / 2 - patcher.clean_metric) * (2 / 1.5) ** 0.5)
        self._totals.add(torch.stack(draws, dim=1))

    def measured(self) -> tuple[float, float]:
        """Return the noise in one example's effect, and in the mean over all of them."""
        if not self._anatomy.rounds_coarsely:
            return 0, 0
        totals = self._totals.gathered(self._processes)
        each = float((totals.squares.mean() / totals.count).sqrt())
        # Examples that are much alike are also rounded alike.
        return each, max(each / totals.count**0.5, float(np.sqrt(np.square(totals.mean).mean())))

    def warn_of_effects(self, effects: Float[np.ndarray, " unit"] | Sequence[float], noun: str = "effects") -> float:
        """Point out that the largest mean effects aren't known to within 10%. Return the noise in each."""
        noise, largest = self.measured()[1], np.sort(np.abs(effects))[-_N_LARGEST:]
        if (known := int((_WITHIN * largest >= 3 * noise).sum())) < len(largest):
            warn(
                f"In {self._dtype}, rounding moves each of these {noun} by about {noise:.2g}. So of the {len(largest)} "
                f"largest, only {known} can be trusted to within 10%, and the sign of any below {3 * noise:.2g} may be "
                "wrong. Load the model in float32."
            )
        return noise

    def warn_of_gradients(self, patcher: Patcher[Any], mask: Mask, n_examples: int) -> None:
        """Point out that the largest gradients in a mask aren't known to within 10%, going by one batch."""
        signs = torch.from_numpy(np.random.default_rng(0).choice([-1, 1], mask.shape)).to(mask)
        masks = (mask + by * signs for by in (0, self._step, -self._step))
        slopes = (patcher.gradients(each[None, None])[1][0].flatten(1) for each in masks)
        own = next(slopes)
        best = own.mean(dim=0).abs().topk(min(_N_LARGEST, own.shape[1])).indices
        misses = sum(each[:, best] for each in slopes) / 2 - own[:, best]
        each = float(misses.norm() / own[:, best].norm()) / 1.5**0.5
        if 3 * (share := each / min(n_examples, _MOST_AVERAGED) ** 0.5) > _WITHIN:
            warn(
                f"In {self._dtype}, rounding moves the largest of these effects by about {share:.0%} of their size, so "
                "they can't be trusted to within 10%. Load the model in float32."
            )

    def warn_of_shares(self, gap: float) -> None:
        """Point out that rounding is a large part of what single examples' gaps are, on average."""
        if (noise := self.measured()[0]) > _WITHIN / 2 * gap:
            warn(
                f"In {self._dtype}, rounding moves an example's metric by about {noise:.2g}, which is "
                f"{noise / gap:.0%} of the behaviour. An error or a remainder can't be told from zero below that, and "
                "small effects are noise. Load the model in float32."
            )
