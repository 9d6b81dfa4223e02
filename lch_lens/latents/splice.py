"""An SAE's latents as units of a pass: the tensor that it stands in for is its decoded codes plus their error.

Decoding is ``scale · codes W + offset``. The scale and the offset hold all that isn't a latent: the bias, a
normalisation that is undone, and a transcoder's skip path. Only the latents that fire in a batch are carried on from
the encoder, which is run again in the backward pass only if a gradient has to go through it.

An SAE encodes once in a pass. Where nested blocks edit its latents, each goes on from the codes that the last one left,
and whatever else has changed the tensor in between is part of the error.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.engine.edits import ByPosition, Edit, Value
from lch_lens.engine.forward import ForwardPass, notes_of
from lch_lens.errors import CentroidError
from lch_lens.latents.dictionary import fingerprint, for_inference
from lch_lens.latents.metadata import RowMetadata
from lch_lens.latents.mlp_latents import MlpLatents
from lch_lens.latents.sae_sites import places_of
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site


class Encoded(NamedTuple):
    """Some tokens' codes, and what else their decoding takes."""

    codes: Float[Tensor, "*rows latent"]
    scale: Float[Tensor, "*rows 1"]
    offset: Float[Tensor, "*rows d_out"]


class Splice:
    """One SAE or transcoder on one model."""

    def __init__(self, sae: Any, anatomy: Anatomy) -> None:
        self.sae = sae = for_inference(sae)
        record = RowMetadata.of(sae)
        self._centroids = MlpLatents(sae, anatomy.model) if record.kind == "centroids" else None
        if self._centroids is None:
            record.require_model(anatomy, None)
        elif not hasattr(sae, "W_out"):
            raise CentroidError(
                "This SAE decodes to centroids, which aren't in the pass. Open its folder with lch.sae.load, which "
                "also reads its decoder to the MLP's output; or give it one with lch.sae.fit_decoder."
            )
        self.read, self.written = places_of(sae, record, anatomy)
        self.input = self.read.site
        mark = fingerprint(sae)
        self.note = (self.input.module, self.written.site.module, self.written.site.side, mark)
        """The key of this SAE's edited codes among a pass's notes."""
        self.edited_codes = replace(self.written.site, view=partial(self._edited_codes, anatomy))
        """Shows the codes that an enclosing block's edit left, then their scale and offset; or else no entries."""
        self._n_heads = anatomy.units("heads", self.read.layer).count if self.read.name == "z" else 1
        self._weight, self._bias = (
            (sae.W_out, sae.b_out) if self._centroids else (sae.W_dec.detach(), sae.b_dec.detach())
        )
        self._lengths = None
        if not self._centroids and getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
            self._lengths = self._weight.norm(dim=-1).clamp(min=1e-8)
        if not self._centroids:
            self._check_decoder()
        written = self.written
        units = partial(Units, layer=written.layer, site=written.site, place=written.name, coding=self, mark=mark)
        self.latents = units("latents", count=sae.cfg.d_sae)
        self.error = units("error", count=1, width=self._weight.shape[1])

    @torch.no_grad()
    def _check_decoder(self) -> None:
        """Some kinds leave out their bias, and some read other tokens too."""
        x = torch.arange(3 * self.sae.cfg.d_in, device="cpu").square().cos().view(1, 3, -1).to(self._weight)
        x = x - x.mean(dim=-1, keepdim=True)
        expected = self.sae(self._shaped(x)).flatten(2)
        for bias in (self._bias, 0 * self._bias):
            self._bias, own = bias, torch.cat([self.encode(x[:, [i]]).codes for i in range(3)], dim=1)
            found = self.decode(self.encode(x)._replace(codes=own))
            if (found - expected).norm() <= max(1e-3, 4 * torch.finfo(x.dtype).eps) * expected.norm():
                return
        raise CentroidError(
            f"A {type(self.sae).__name__}'s output isn't a sum of each token's own latents, so they can't be taken one "
            "by one. Use another kind of SAE."
        )

    def _shaped(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self._n_heads, -1)) if self.sae.hook_z_reshaping_mode else x

    def encode(self, x: Float[Tensor, "*rows d_in"]) -> Encoded:
        """Return the codes of what the SAE reads. They have a gradient in that."""
        return self.encode_rows(self.rows_at(x))

    def rows_at(self, x: Float[Tensor, "*rows d_in"], *, follows_weights: bool = False) -> Float[Tensor, "*rows d_in"]:
        """Return what the encoder is given: the tensor that is read, or the MLP's centroids there."""
        return x if self._centroids is None else self._centroids.centroids_at(x, follows_weights=follows_weights)

    def encode_rows(self, x: Float[Tensor, "*rows d_in"]) -> Encoded:
        """Return the codes of such rows."""
        sae, x = self.sae, x.to(self._weight)
        if x.shape[-1] != sae.cfg.d_in:
            raise CentroidError(
                f"This SAE takes {sae.cfg.d_in} values, and {self.input.name!r} has {x.shape[-1]}. Pass its own model."
            )
        mean = x.mean(dim=-1, keepdim=True) * self.read.is_centred
        codes, ends = sae.encode(self._shaped(x - mean)).to_dense(), torch.stack([0 * mean, 1 + 0 * mean])
        if not (self._centroids or hasattr(sae.cfg, "d_out")):
            ends = sae.run_time_activation_norm_fn_out(ends)
        scale = ends[1] - ends[0]
        offset = scale * self._bias + ends[0] + (mean if self.read is self.written else 0)
        return Encoded(codes, scale, offset + (x - mean) @ sae.W_skip.detach().T if hasattr(sae, "W_skip") else offset)

    def rows(self, latents: Int[Tensor, " chosen"] | slice = slice(None)) -> Float[Tensor, "chosen d_out"]:
        """Return what some latents decode to."""
        return self._weight[latents] if self._lengths is None else self._weight[latents] / self._lengths[latents, None]

    def decode(self, encoded: Encoded) -> Float[Tensor, "*rows d_out"]:
        """Return the SAE's estimate."""
        firing = _firing(encoded.codes != 0)
        return encoded.scale * (encoded.codes[..., firing] @ self.rows(firing)) + encoded.offset

    # ---- What `Units` asks of a coding

    def _edited_codes(self, anatomy: Anatomy, raw: Tensor) -> Tensor:
        if (edited := notes_of(anatomy).get(self.note)) is None:
            return self.written.site.view(raw)[..., :0]
        return torch.cat(edited(), dim=-1)

    def _encoded(self, seen: Mapping[Site, Tensor]) -> Encoded:
        if not (edited := seen[self.edited_codes]).numel():
            return self.encode(seen[self.input])
        return Encoded(*edited.split([self.sae.cfg.d_sae, 1, self._weight.shape[1]], dim=-1))

    def values(self, seen: Mapping[Site, Tensor]) -> dict[str, Tensor]:
        """Return the latents and the error, given the tensors of a pass."""
        encoded, y = self._encoded(seen), seen[self.written.site]
        return {"latents": encoded.codes, "error": y.to(encoded.offset) - self.decode(encoded)}

    def pulled(self, gradient: Tensor, seen: Mapping[Site, Tensor]) -> Tensor:
        """Return the gradient in the latents, given that in what they decode to."""
        return (gradient.to(self._weight) * self._scale(seen)) @ self.rows().T

    def pushed(self, change: Tensor, seen: Mapping[Site, Tensor]) -> Tensor:
        """Return what a change in the latents decodes to."""
        firing = _firing(change != 0)
        return self._scale(seen) * (change[..., firing].to(self._weight) @ self.rows(firing))

    def _scale(self, seen: Mapping[Site, Tensor]) -> Tensor | int:
        is_fixed = self.sae.cfg.normalize_activations in ("none", "expected_average_only_in")
        return 1 if is_fixed else self._encoded({site: each.detach() for site, each in seen.items()}).scale.detach()

    def edit(self, masks: tuple[Tensor, Tensor], baselines: tuple[Value, Value], options: Mapping[str, Any]) -> Spliced:
        """Return the edit that puts the latents and the error under their masks."""
        return Spliced(self, masks, baselines, options)


def _firing(fires: Bool[Tensor, "*rows latent"]) -> Int[Tensor, " chosen"] | slice:
    """Return the latents that do anywhere; or if most do, all."""
    latents = fires.flatten(end_dim=-2).any(dim=0).nonzero()[:, 0]
    return latents if 2 * len(latents) < fires.shape[-1] else slice(None)


class _Encode(torch.autograd.Function):
    """Gives an encoding that has been computed its gradient, without keeping the encoder's graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, encode: Callable[[Tensor], Encoded], firing: Any, found: Encoded) -> Any:
        ctx.encode, ctx.firing, ctx.x = encode, firing, x.detach()
        return found.codes[..., firing], found.scale, found.offset

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if not any(each.any() for each in gradients):
            return None, None, None, None
        with torch.enable_grad():
            codes, *rest = ctx.encode(x := ctx.x.clone().requires_grad_())
            total: Any = sum(
                (own * each).sum() for own, each in zip((codes[..., ctx.firing], *rest), gradients, strict=True)
            )
        return torch.autograd.grad(total, x)[0], None, None, None


@dataclass(frozen=True)
class Spliced:
    """An edit: the latents and the error each take the value ``b + k (a − b)``."""

    splice: Splice
    masks: tuple[Float[Tensor, "#row #position latent"], Float[Tensor, "#row #position 1"]]
    baselines: tuple[Value, Value]
    options: Mapping[str, Any]
    """Those of an `Edit`."""

    def install(self, forward: ForwardPass) -> None:
        """Tap the model."""
        inputs: list[Tensor] = []
        if self.splice.read is not self.splice.written:
            forward.on_begin.append(inputs.clear)
            forward.tap(self.splice.input, lambda site, raw: inputs.append(forward.laid_out(site, raw)[0]))
        forward.tap(self.splice.written.site, partial(self._visit, forward, inputs), edits=True)

    def _visit(self, forward: ForwardPass, inputs: list[Tensor], site: Site, raw: Tensor) -> Tensor:
        if self.masks[0].requires_grad:
            forward.graph.open()
        splice = self.splice
        y, layout = forward.laid_out(site, raw)
        positions = partial(forward.positions_of, y, layout)
        x = inputs.pop() if inputs else y
        encode = splice.encode
        if not forward.is_ours:  # The user may want a gradient in the MLP's weights, on which its centroids depend.
            x, encode = splice.rows_at(x, follows_weights=True), splice.encode_rows

        earlier = forward.notes.get(splice.note)
        if earlier is None:
            with torch.no_grad():
                found = encode(x)
        else:
            found = earlier()
        baseline, error = (
            Edit(site, baseline=value).applied(like.detach(), layout, positions).detach()
            for value, like in zip(self.baselines, (found.codes, found.offset), strict=True)
        )
        # An earlier mask of zero still has a gradient.
        firing = _firing((found.codes != 0) | (baseline != 0)) if earlier is None else slice(None)
        codes, scale, offset = _Encode.apply(x, encode, firing, found) if earlier is None else found
        baseline = baseline[..., firing]

        def at_tokens(mask: Tensor) -> Tensor:
            mask = mask.to(codes)
            if layout.axis is None:
                return mask[:, 0]
            return mask if mask.shape[1] == 1 else ByPosition(mask).at(positions())

        keep, keep_error = at_tokens(self.masks[0].to(codes.device)[..., firing]), at_tokens(self.masks[1])

        def edited_codes() -> Encoded:
            change = (keep - 1) * (codes - baseline)
            edited = Edit(site, shift=change, **self.options).applied(codes, layout, positions)
            dense = edited.new_zeros(*edited.shape[:-1], splice.sae.cfg.d_sae)
            dense[..., firing] = edited
            return Encoded(dense, scale, offset)

        if forward.open_blocks[-1] is not forward:  # Only a block inside this one can want them.
            forward.notes[splice.note] = edited_codes
        decoded = ((keep - keep_error) * codes + (1 - keep) * baseline) @ splice.rows(firing)
        shift = (1 - keep_error) * (error + offset - y.to(offset)) + scale * decoded
        return forward.edited(Edit(site, shift=shift, **self.options), site, raw)
