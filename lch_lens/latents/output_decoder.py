"""A centroid SAE's second decoder, from its codes to its MLP's output, kept right when the SAE's weights change.

SAELens's `fold_W_dec_norm` multiplies each latent's codes by a factor, and knows nothing of this decoder. So a sketch
of the encoder is kept with the decoder. If the encoder has since only been rescaled latent by latent, the decoder is
rescaled to match. After any other change, the codes are others than it was fitted to, and it is refused.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from sae_lens import SAE
from torch import Tensor

from lch_lens.errors import CentroidError
from lch_lens.models.parts.unhooked_calls import untapped

_SCALED_WITH_A_LATENT = ("b_enc", "threshold", "b_gate", "b_mag")
_TOLERANCE = 1e-2
"""The share by which a part of a sketch may change. Rounding to half precision changes it by less."""
_ROUNDING = 1e-6
_TINY = 1e-30


class _EncoderSketch(NamedTuple):
    """Enough of an encoder to tell a rescaling of its latents from any other change. It is on the CPU."""

    lengths: Float[Tensor, " latent"]
    """The length of each latent's encoder vector."""
    invariants: dict[str, Tensor]
    """What a rescaling leaves as it is."""


def attach_decoder(sae: SAE, weight: Float[Tensor, "latent d_out"], bias: Float[Tensor, " d_out"]) -> None:
    """Give an SAE a decoder to an MLP's output that fits its present codes, as the buffers `W_out` and `b_out`.

    The buffers aren't persistent, which keeps them out of the weights file that SAELens writes.
    """
    # A tensor that is made in inference mode can't be used later where gradients are taken.
    with torch.inference_mode(False):
        sae.register_buffer("W_out", weight.to(sae.W_dec, copy=True), persistent=False)
        sae.register_buffer("b_out", bias.to(sae.W_dec, copy=True), persistent=False)
        sae.encoder_of_W_out = untapped(partial(_sketch_of, sae))


def output_decoder(sae: SAE) -> tuple[Float[Tensor, "latent d_out"], Float[Tensor, " d_out"]]:
    """Return the weight and the bias that take an SAE's codes, as they are now, to its MLP's output."""
    fitted_to: _EncoderSketch | None = getattr(sae, "encoder_of_W_out", None)
    if fitted_to is None:  # The user set `W_out` by hand.
        return sae.W_out, sae.b_out
    now = untapped(partial(_sketch_of, sae))
    factors = now.lengths / fitted_to.lengths
    invariants = [(now.invariants[name], before) for name, before in fitted_to.invariants.items()]
    if hasattr(sae.activation_fn, "k"):  # Its latents compete, so with unequal factors others would fire.
        invariants.append((factors / factors.median(), torch.ones_like(factors)))
    if any((after - before).norm() > _TOLERANCE * before.norm() for after, before in invariants):
        raise CentroidError(
            "This SAE's encoder has changed since its decoder to the MLP's output was fitted, as it does under "
            "fold_activation_norm_scaling_factor. Load the SAE again, or refit that decoder with lch.sae.fit_decoder."
        )
    if (factors - 1).abs().max() <= _ROUNDING:
        return sae.W_out, sae.b_out
    with torch.inference_mode(False):
        return (sae.W_out / factors.to(sae.W_out.device)[:, None]).to(sae.W_out), sae.b_out


@torch.no_grad()
def _sketch_of(sae: SAE) -> _EncoderSketch:
    """Return a few numbers for each latent of an SAE's encoder."""
    encoder = sae.W_enc.float()
    lengths = encoder.norm(dim=0).clamp(min=_TINY)
    arbitrary_row = torch.arange(len(encoder), device="cpu").square().cos().to(encoder)
    invariants = {"W_enc": (arbitrary_row @ encoder) / lengths}
    for name in _SCALED_WITH_A_LATENT:
        if getattr(sae, name, None) is not None:
            invariants[name] = getattr(sae, name).float() / lengths
    if sae.cfg.apply_b_dec_to_input:
        invariants["b_dec"] = sae.b_dec.float()
    if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
        lengths = lengths * sae.W_dec.float().norm(dim=-1).clamp(min=_TINY)
    return _EncoderSketch(lengths.cpu(), {name: part.to("cpu", copy=True) for name, part in invariants.items()})
