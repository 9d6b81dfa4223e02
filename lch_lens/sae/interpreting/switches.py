"""The two ways to switch a latent off: out of its SAE's decoding, or by moving the input of its MLP."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.closed_form import Centroid
from lch_lens.engine.forward import Read, run
from lch_lens.engine.reads import Activation
from lch_lens.latents.mlp_latents import LatentTarget, MlpLatents
from lch_lens.latents.splice import Splice
from lch_lens.models import Anatomy


class Firing(NamedTuple):
    """A batch, where a latent would be switched off."""

    tensor: Tensor
    """The one that is edited."""
    values: Float[Tensor, "batch pos latent"]
    """Zero at padding and at BOS."""
    seen: Any


def _on_real_tokens(values: Tensor, batch: Batch, bos: int | None) -> Float[Tensor, "batch pos latent"]:
    if not batch.is_text:
        return values.reshape(len(values), -1, values.shape[-1])
    return values * (batch.token_mask & (batch.input != (-1 if bos is None else bos)))[..., None].to(values.device)


class Decoding:
    """For an SAE of activations, or a transcoder."""

    def __init__(self, sae: Any, anatomy: Anatomy, bos: int | None) -> None:
        self._splice, self._anatomy, self._bos = Splice(sae, anatomy), anatomy, bos
        self.site, self.layer = self._splice.latents.site, self._splice.latents.layer

    @torch.no_grad()
    def read(self, batch: Batch) -> Firing:
        """Return the latents on a batch."""
        found = run(self._anatomy, batch, {site: Activation(site) for site in self._splice.latents.read_at})
        seen = {site: own.tensor for site, own in found.items()}
        return Firing(seen[self.site], _on_real_tokens(self._splice.latents.values(seen), batch, self._bos), seen)

    def estimates(self, rows: Firing, gradient: Tensor) -> Float[Tensor, "batch pos latent"]:
        """Return each latent's effect to first order, given the metric's gradient in the edited tensor."""
        return rows.values * self._splice.pulled(gradient, rows.seen).view(rows.values.shape)

    def off(self, rows: Firing, latent: int) -> tuple[Float[Tensor, "batch pos d"], int]:
        """Return the change that switches a latent off, and at how many tokens it fails to."""
        change = torch.zeros_like(rows.values)
        change[..., latent] = -rows.values[..., latent]
        change = self._splice.pushed(change.view(*rows.tensor.shape[:-1], -1), rows.seen)
        return change.view(*rows.values.shape[:2], -1), 0


class Moving:
    """For an SAE of an MLP's centroids. Its methods are those of `Decoding`."""

    def __init__(self, sae: Any, anatomy: Anatomy, bos: int | None, max_change: float) -> None:
        self._latents, self._bos, self._max_change = MlpLatents(sae, anatomy.model), bos, max_change
        self.site, self.layer = self._latents.located.start, self._latents.layer

    @torch.no_grad()
    def read(self, batch: Batch) -> Firing:
        own = self._latents
        reads: dict[str, Read] = {"x": Activation(self.site), "span": Centroid(own.located, own.request)}
        x, span = map(run(own.anatomy, batch, reads).__getitem__, reads)
        values = own.encoded(span.centroid.flatten(end_dim=-2).to(own.dtype))[1].view(*x.tensor.shape[:-1], -1)
        values = _on_real_tokens(values, batch, self._bos)
        return Firing(x.tensor, values, x.tensor.to(own.dtype).view(*values.shape[:2], -1))

    @torch.no_grad()
    def estimates(self, rows: Firing, gradient: Tensor) -> Float[Tensor, "batch pos latent"]:
        found = torch.zeros_like(rows.values)
        for some in rows.values.nonzero().split(1024):
            *at, latents = some.T
            steps = self._latents.steps_to_zero(rows.seen[at[0], at[1]], latents)
            found[at[0], at[1], latents] = -(steps * gradient.view(rows.seen.shape)[at[0], at[1]]).sum(dim=-1)
        return found

    def off(self, rows: Firing, latent: int) -> tuple[Float[Tensor, "batch pos d"], int]:
        x = rows.seen[fires := rows.values[..., latent] != 0]
        shift = self._latents.shift_for(x, LatentTarget(latent, 0), self._max_change)
        failed = int(self._latents.values_at(x + shift, latent).count_nonzero())
        return torch.zeros_like(rows.seen).index_put((fires,), shift), failed


Switch = Decoding | Moving
