"""The two ways to switch a latent off. Both come down to adding a shift to one tensor of the forward pass.

An SAE of activations, or a transcoder, decodes to a tensor of the pass, so the latent's part of that decoding is
subtracted. A centroid isn't part of the pass, so for an SAE of centroids the MLP's input is moved until the latent no
longer fires, as `steer` does.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from jaxtyping import Float
from sae_lens import SAE
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid_reads import Centroid
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import Read
from lch_lens.engine.reads import Activation
from lch_lens.latents.coverage import Coverage, coverage_of
from lch_lens.latents.mlp_latents import LatentTarget, MlpLatents
from lch_lens.latents.splice import Splice
from lch_lens.models import Anatomy
from lch_lens.models.parts.sites import Site

_FIRINGS_AT_ONCE = 1024


class BatchLatents(NamedTuple):
    """An SAE's latents on one batch, in a pass without edits."""

    values: Float[Tensor, "batch pos latent"]
    """Each latent's value on each token. It is zero at padding and where the SAE doesn't cover the token."""
    edited_tensor: Float[Tensor, "batch ..."]
    """The tensor to which a shift will be added, in its own shape and dtype."""
    activations: Mapping[Site, Tensor]
    """The tensors of the pass from which the switch computes its shifts, by site."""


class Ablation(NamedTuple):
    """The edit that switches one latent off on one batch."""

    shift: Float[Tensor, "batch pos d"]
    """What to add to the edited tensor. It is zero at the tokens where the latent doesn't fire."""
    n_failed: int
    """At how many tokens the latent still fires after the shift."""


class Switch(Protocol):
    """A way to switch off one SAE's latents."""

    site: Site
    """Where the shift is added."""
    layer: int

    def read(self, batch: Batch) -> BatchLatents:
        """Run a batch without edits, and return the SAE's latents and the tensors needed to switch them off."""

    def estimate_effects(self, latents: BatchLatents, gradient: Tensor) -> Float[Tensor, "batch pos latent"]:
        """Return how far a metric would fall with each latent off at each token, to first order.

        `gradient` is the metric's gradient with respect to the edited tensor.
        """

    def switch_off(self, latents: BatchLatents, latent: int) -> Ablation:
        """Return the edit that switches one latent off at every token where it fires."""


def _where_covered(
    values: Float[Tensor, "batch ... latent"], batch: Batch, coverage: Coverage, rows_by_kind: Mapping[str, Tensor]
) -> Float[Tensor, "batch pos latent"]:
    """Return latents' values as `[batch, pos, latent]`, zeroed at padding and wherever nothing is to be edited."""
    values = values.reshape(len(values), -1, values.shape[-1])
    is_covered = coverage.batch_mask(batch, values.shape[1], **rows_by_kind)
    return values * is_covered[..., None].to(values.device)


class DecodingSwitch:
    """The `Switch` of an SAE of activations or a transcoder: it takes the latent out of the SAE's decoding."""

    def __init__(self, sae: SAE, anatomy: Anatomy, tokenizer: object) -> None:
        self._splice = Splice(sae, anatomy)
        self._anatomy = anatomy
        # The splice's values are zero at sinks already.
        self._coverage = coverage_of(sae, anatomy.model, tokenizer).without_limits("activations")
        self.site = self._splice.latents.site
        self.layer = self._splice.latents.layer

    @torch.no_grad()
    def read(self, batch: Batch) -> BatchLatents:
        """Run a batch without edits, and return the SAE's latents and the tensors needed to switch them off."""
        units = self._splice.latents
        results = run(self._anatomy, batch, {site: Activation(site) for site in units.read_at})
        activations = {site: result.tensor for site, result in results.items()}
        values = _where_covered(units.values(activations), batch, self._coverage, {})
        return BatchLatents(values, activations[self.site], activations)

    def estimate_effects(self, latents: BatchLatents, gradient: Tensor) -> Float[Tensor, "batch pos latent"]:
        """Return each latent's effect on a metric to first order: its value times the metric's gradient in it.

        `gradient` is the metric's gradient with respect to the tensor that the SAE decodes to.
        """
        latent_gradient = self._splice.gradient_in_latents(gradient, latents.activations)
        return latents.values * latent_gradient.view(latents.values.shape)

    def switch_off(self, latents: BatchLatents, latent: int) -> Ablation:
        """Return the shift that subtracts what one latent decodes to. It can't fail at any token."""
        code_change = torch.zeros_like(latents.values)
        code_change[..., latent] = -latents.values[..., latent]
        code_change = code_change.view(*latents.edited_tensor.shape[:-1], -1)
        shift = self._splice.decode_change(code_change, latents.activations)
        return Ablation(shift.view(*latents.values.shape[:2], -1), n_failed=0)


class MlpInputSwitch:
    """The `Switch` of an SAE of an MLP's centroids: it moves the MLP's input until the latent no longer fires.

    `max_change` is the longest move, as a share of the input's length.
    """

    def __init__(self, sae: SAE, anatomy: Anatomy, tokenizer: object, max_change: float) -> None:
        self._mlp_latents = MlpLatents(sae, anatomy.model, tokenizer)
        self._max_change = max_change
        self.site = self._mlp_latents.located.start
        self.layer = self._mlp_latents.layer

    @torch.no_grad()
    def read(self, batch: Batch) -> BatchLatents:
        """Run a batch without edits, and return the latents of the MLP's centroids, along with the MLP's input."""
        mlp_latents = self._mlp_latents
        reads: dict[str, Read] = {
            "input": Activation(self.site),
            "centroid": Centroid(mlp_latents.located, mlp_latents.request),
        }
        results = run(mlp_latents.anatomy, batch, reads)
        mlp_input = results["input"].tensor
        centroids = results["centroid"].centroid.flatten(end_dim=-2).to(mlp_latents.dtype)
        _, values = mlp_latents.encode(centroids)
        values = values.view(*mlp_input.shape[:-1], -1)
        values = _where_covered(values, batch, mlp_latents.coverage, mlp_latents.rows_for_sink_limits(mlp_input))
        input_by_token = mlp_input.to(mlp_latents.dtype).view(*values.shape[:2], -1)
        return BatchLatents(values, mlp_input, {self.site: input_by_token})

    @torch.no_grad()
    def estimate_effects(self, latents: BatchLatents, gradient: Tensor) -> Float[Tensor, "batch pos latent"]:
        """Return how far a metric would fall with each latent off at each token, to first order.

        `gradient` is the metric's gradient with respect to the MLP's input. Wherever a latent fires, it is multiplied
        by the shortest move of that input which takes the latent to zero.
        """
        mlp_input = latents.activations[self.site]
        effects = torch.zeros_like(latents.values)
        for firings in latents.values.nonzero().split(_FIRINGS_AT_ONCE):
            example, position, latent = firings.T
            moves = self._mlp_latents.steps_to_zero(mlp_input[example, position], latent)
            metric_change = (moves * gradient.view(mlp_input.shape)[example, position]).sum(dim=-1)
            effects[example, position, latent] = -metric_change
        return effects

    def switch_off(self, latents: BatchLatents, latent: int) -> Ablation:
        """Search for a move of the MLP's input that stops a latent firing, and count the tokens where none is found."""
        mlp_input = latents.activations[self.site]
        fires = latents.values[..., latent] != 0
        firing_inputs = mlp_input[fires]
        moves = self._mlp_latents.shift_for(firing_inputs, LatentTarget(latent, 0), self._max_change)
        n_failed = int(self._mlp_latents.values_at(firing_inputs + moves, latent).count_nonzero())
        return Ablation(torch.zeros_like(mlp_input).index_put((fires,), moves), n_failed)
