"""`Encoded`: what an SAE makes of some tokens."""

from __future__ import annotations

from typing import NamedTuple

from jaxtyping import Bool, Float, Int
from torch import Tensor

LatentSelection = Int[Tensor, " chosen"] | slice
"""Picks some of an SAE's latents, or all, along the last axis of its codes."""


class Encoded(NamedTuple):
    """Some tokens' codes, and what else is needed to decode them: the result is ``scale · codes W + offset``."""

    codes: Float[Tensor, "*rows latent"]
    """Each latent's value."""
    scale: Float[Tensor, "*rows 1"]
    """Undoes any normalisation of the SAE's input. It is 1 if there was none."""
    offset: Float[Tensor, "*rows d_out"]
    """All of the output that is no latent's: the decoder's bias, a mean that was taken out, and any skip path."""


def active_latents(is_active: Bool[Tensor, "*rows latent"]) -> LatentSelection:
    """Return the latents that are active in any row, so that the decoder can skip the rest.

    If half or more are, picking them out would cost more than it saves, so a slice of all latents is returned.
    """
    latents = is_active.flatten(end_dim=-2).any(dim=0).nonzero()[:, 0]
    return latents if 2 * len(latents) < is_active.shape[-1] else slice(None)
