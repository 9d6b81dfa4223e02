"""Putting an SAE's latents and its error under a mask, during a pass.

The tensor `y` that an SAE stands in for is ``scale · codes W + offset + error``. The codes and the error each become
``b + k (a − b)``, and the edit adds the difference that this makes to `y`, so a mask of ones changes nothing at all.
Only the latents that are active in the batch or in the baseline are carried on from the encoder. The encoder keeps no
autograd graph, and is run again in the backward pass only if a gradient has to go through it.

An SAE encodes once in a pass. Where nested `with` blocks edit its latents, each goes on from the codes that the last
one left, and whatever else has changed the tensor in between is part of the error. Tokens that the SAE doesn't cover
are left as they are, whatever the masks say.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.engine.edits import ByPosition, Edit, FirstPosition, Scattered, Value
from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.interfaces import never_reached_error
from lch_lens.engine.positions import Pos, TokenLayout
from lch_lens.errors import CentroidError
from lch_lens.latents.encoded import Encoded, LatentSelection, active_latents
from lch_lens.models.parts.sites import Site
from lch_lens.spans import Span

if TYPE_CHECKING:
    from lch_lens.latents.splice import Splice

GroupMask = Float[Tensor, "#row #position unit"] | Scattered
"""The mask of an SAE's latents, or of its error."""


class _Tokens(NamedTuple):
    """How the tensor that an SAE stands in for is laid out, in one pass."""

    layout: TokenLayout
    """Which of its axes has the positions, and which of those are padding."""
    positions: Callable[[], Int[Tensor, "#batch pos"]]
    """Returns each token's position among its row's real tokens."""
    is_covered: Bool[Tensor, "*rows 1"] | None
    """Which tokens the SAE covers, or None if all."""

    def where_covered(self, values: Tensor) -> Tensor:
        """Return `values` with zeros at the tokens that the SAE doesn't cover."""
        return values if self.is_covered is None else values.where(self.is_covered.to(values.device), 0)

    def mask_by_token(self, mask: GroupMask, codes: Tensor, units: LatentSelection = slice(None)) -> Tensor:
        """Return some units' mask as it broadcasts over a pass's `codes`, giving each token its position's entries."""
        if isinstance(mask, Scattered):
            return mask.at(self.positions()).to(codes.device)[..., units].to(codes)
        mask = mask.to(codes.device)[..., units].to(codes)
        if self.layout.axis is None:
            return mask[:, 0]
        return mask if mask.shape[1] == 1 else ByPosition(mask).at(self.positions())

    def baseline_by_token(self, site: Site, baseline: Value, values: Tensor) -> Tensor:
        """Return the baseline of each entry of `values`, detached. An edit that keeps nothing does the broadcasting."""
        return Edit(site, baseline=baseline).apply(values.detach(), self.layout, self.positions).detach()


class _ActiveCodes(NamedTuple):
    """A pass's encoding and its baselines, for only the latents that an edit can make a difference to."""

    latents: LatentSelection
    """Which latents those are."""
    encoded: Encoded
    """Their codes, with the scale and the offset. Gradients pass through all three."""
    baseline: Float[Tensor, "*rows chosen"]
    """Their baseline."""
    error_baseline: Float[Tensor, "*rows d_out"]
    """The baseline of the SAE's error."""


@dataclass(frozen=True)
class LatentEdit:
    """An edit of a pass, in which an SAE's latents and its error each take the value ``b + k (a − b)``."""

    splice: Splice
    """The SAE, on its model."""
    latent_mask: GroupMask
    """The latents' `k`."""
    error_mask: GroupMask
    """The error's `k`."""
    latent_baseline: Value
    """The latents' `b`."""
    error_baseline: Value
    """The error's `b`."""
    pos: Pos
    """The only positions that are edited, or None for all."""
    first_position: FirstPosition
    """Positions before this one are not edited."""

    def install(self, forward: ForwardPass) -> None:
        """Add the taps that make this edit: at the tensor that the SAE stands in for, and at its input, if separate."""
        pending_inputs: list[Tensor] = []

        def keep_input(site: Site, raw: Tensor) -> None:
            """Keep the SAE's input until the pass reaches the tensor that it decodes to, where it is encoded."""
            tensor, _ = forward.tensor_and_layout(site, raw)
            pending_inputs.append(tensor)

        if self.splice.read is not self.splice.written:
            forward.on_begin.append(pending_inputs.clear)
            forward.tap(self.splice.input, keep_input)
        forward.tap(self.splice.written.site, partial(self._edit_tensor, forward, pending_inputs), edits=True)
        if self.splice.written.name == "hook_embed":
            self._refuse_bypassed_embeddings(forward)

    def _refuse_bypassed_embeddings(self, forward: ForwardPass) -> None:
        """Refuse a pass that comes to the first block without having come to the embeddings that are to be edited."""
        was_reached = False

        def note_reached(*_: object) -> None:
            nonlocal was_reached
            was_reached = True

        def require_reached(*_: object) -> None:
            nonlocal was_reached
            if not was_reached:
                raise CentroidError(
                    "This pass bypasses hook_embed, as a HookedTransformer's generate does, so its SAE can't edit it. "
                    "Call model(tokens) for each step, or load the model as a bridge or a plain model."
                )
            was_reached = False

        forward.tap(self.splice.written.site, note_reached)
        forward.tap(forward.anatomy.locate(Span.blocks(0)).start, require_reached)

    def _edit_tensor(self, forward: ForwardPass, pending_inputs: list[Tensor], site: Site, raw: Tensor) -> Tensor:
        """Return the tensor that the SAE stands in for, as it is with the latents and the error under their masks."""
        mask = self.latent_mask
        if (mask.values if isinstance(mask, Scattered) else mask).requires_grad:
            forward.graph.open()
        actual, layout = forward.tensor_and_layout(site, raw)
        if self.splice.read is not self.splice.written and not pending_inputs:
            raise never_reached_error(self.splice.input)
        sae_input = pending_inputs.pop() if pending_inputs else actual
        is_covered = self.splice.covered_in_pass(forward, raw, sae_input) if self.splice.coverage_sites else None
        tokens = _Tokens(layout, partial(forward.positions_of, actual, layout), is_covered)
        active = self._active_codes(forward, site, sae_input, tokens)
        codes, scale, offset = active.encoded
        keep = tokens.mask_by_token(self.latent_mask, codes, active.latents)
        keep_error = tokens.mask_by_token(self.error_mask, codes)

        is_innermost_block = forward.open_blocks[-1] is forward
        if not is_innermost_block:  # A `with` block inside this one may edit or read the same latents.
            forward.notes[self.splice.note] = partial(self._edited_encoding, site, active, keep, tokens)

        # The live error is the actual tensor less the decoding. With that put in, the codes are decoded only once.
        decoded = ((keep - keep_error) * codes + (1 - keep) * active.baseline) @ self.splice.decoder_rows(
            active.latents
        )
        shift = (1 - keep_error) * (active.error_baseline + offset - actual.to(offset)) + scale * decoded
        return forward.apply_edit(self._shift_edit(site, tokens.where_covered(shift)), site, raw)

    def _shift_edit(self, site: Site, shift: Tensor) -> Edit:
        """Return the plain edit that adds `shift`, at only those positions that this edit may change."""
        return Edit(site, shift=shift, pos=self.pos, first_position=self.first_position)

    def _active_codes(self, forward: ForwardPass, site: Site, sae_input: Tensor, tokens: _Tokens) -> _ActiveCodes:
        """Return this pass's codes and baselines, without the latents that are zero in both, which saves work.

        If an outer `with` block has already edited this SAE's latents, its codes are used, and none is left out.
        """
        compute_earlier_codes = forward.notes.get(self.splice.note)
        if compute_earlier_codes is not None:
            # All latents are kept, as one that an earlier mask of zero switched off still has a gradient in that mask.
            encoded = compute_earlier_codes()
            return _ActiveCodes(slice(None), encoded, *self._baselines_for(site, encoded, tokens))

        encode: Callable[[Tensor], Encoded] = self.splice.encode
        if not forward.is_called_by_library:
            # The user may want a gradient in the MLP's weights, on which its centroids depend.
            sae_input = self.splice.rows_at(sae_input, follows_weights=True)
            encode = self.splice.encode_rows
        with torch.no_grad():
            encoded = encode(sae_input)
        baseline, error_baseline = self._baselines_for(site, encoded, tokens)
        latents = active_latents((encoded.codes != 0) | (baseline != 0))
        with_gradient = Encoded(*_RecomputedEncoding.apply(sae_input, encode, latents, encoded))
        return _ActiveCodes(latents, with_gradient, baseline[..., latents], error_baseline)

    def _baselines_for(self, site: Site, encoded: Encoded, tokens: _Tokens) -> tuple[Tensor, Tensor]:
        """Return what the SAE's latents, and then its error, become at each token where their mask is zero."""
        latent_baseline = tokens.baseline_by_token(site, self.latent_baseline, encoded.codes)
        error_baseline = tokens.baseline_by_token(site, self.error_baseline, encoded.offset)
        return latent_baseline, error_baseline

    def _edited_encoding(self, site: Site, active: _ActiveCodes, keep: Tensor, tokens: _Tokens) -> Encoded:
        """Return all latents' codes as this edit leaves them, for a nested `with` block to read or to edit further."""
        codes = active.encoded.codes
        change = (keep - 1) * (codes - active.baseline)
        edited = self._shift_edit(site, change).apply(codes, tokens.layout, tokens.positions)
        all_codes = edited.new_zeros(*edited.shape[:-1], self.splice.sae.cfg.d_sae)
        all_codes[..., active.latents] = tokens.where_covered(edited)
        return active.encoded._replace(codes=all_codes)


class _RecomputedEncoding(torch.autograd.Function):
    """Gives an encoding that was computed without autograd its gradient, by running the encoder again if need be.

    An encoder's graph holds every latent at every token, which is far larger than the few that are active.
    """

    @staticmethod
    def forward(
        ctx: Any, sae_input: Tensor, encode: Callable[[Tensor], Encoded], latents: LatentSelection, encoded: Encoded
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the chosen parts of `encoded`, which is `encode(sae_input)`, and keep what `backward` reruns."""
        ctx.encode = encode
        ctx.latents = latents
        ctx.sae_input = sae_input.detach()
        return encoded.codes[..., latents], encoded.scale, encoded.offset

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, None, None]:
        """Rerun the encoder for the gradient in its input. Skip that if all gradients are zero, as with no ablation."""
        if not any(gradient.any() for gradient in gradients):
            return None, None, None, None
        with torch.enable_grad():
            sae_input = ctx.sae_input.clone().requires_grad_()
            codes, scale, offset = ctx.encode(sae_input)
            outputs = (codes[..., ctx.latents], scale, offset)
            products = [(output * gradient).sum() for output, gradient in zip(outputs, gradients, strict=True)]
            total = products[0] + products[1] + products[2]
        (input_gradient,) = torch.autograd.grad(total, sae_input)
        return input_gradient, None, None, None
