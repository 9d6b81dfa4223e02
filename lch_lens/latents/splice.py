"""`Splice`: an SAE's latents and its error, as units of a model.

The tensor that an SAE stands in for is its decoded codes plus its reconstruction error. Decoding is
``scale · codes W + offset``, so each latent adds its own row of `W`, and can be changed alone. `latent_edit.py` does
that during a pass. At a token that the SAE doesn't cover, the codes are zero and nothing is edited.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Bool, Float
from sae_lens import SAE
from torch import Tensor

from lch_lens.engine.edits import FirstPosition, Value
from lch_lens.engine.forward import ForwardPass, current_pass, notes_of
from lch_lens.engine.positions import Pos
from lch_lens.errors import CentroidError
from lch_lens.latents.coverage import coverage_of
from lch_lens.latents.dictionary import fingerprint, for_inference
from lch_lens.latents.encoded import Encoded, LatentSelection, active_latents
from lch_lens.latents.latent_edit import GroupMask, LatentEdit
from lch_lens.latents.metadata import RowMetadata
from lch_lens.latents.mlp_latents import MlpLatents
from lch_lens.latents.output_decoder import output_decoder
from lch_lens.latents.sae_sites import places_of, require_own_decoder
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site

_N_TEST_TOKENS = 3
_LEAST_TOLERANCE = 1e-3
"""In any dtype, two decodings count as the same if they differ by no more than this share of their size."""


class Splice:
    """One SAE or transcoder on one model. An SAE that doesn't belong to the model is refused.

    Attributes:
        sae: The SAE, in its form for inference.
        read: The tensor that is encoded; or for an SAE of centroids, the MLP's input, from which they are computed.
        written: The tensor that the SAE stands in for. For an ordinary SAE, this is `read` itself.
        input: The site of `read`.
        note: The key under which an edit leaves this SAE's edited codes among a pass's notes, for nested `with`
            blocks.
        edited_codes: A site that shows those codes, and then their scale and offset, along its last axis. That axis is
            empty if no outer `with` block has edited the latents.
        coverage: Which tokens the SAE covers.
        coverage_sites: A site that shows 1 at those tokens and 0 at the others, or none if it covers them all.
        latents: The SAE's latents, as units.
        error: Its reconstruction error, as one unit.
    """

    def __init__(self, sae: SAE, anatomy: Anatomy) -> None:
        self.sae = for_inference(sae)
        record = RowMetadata.of(self.sae)
        self._mlp_latents = _checked_mlp_latents(self.sae, record, anatomy)
        """Computes the centroids that the SAE encodes. None for an SAE of activations."""
        self.read, self.written = places_of(self.sae, record, anatomy)
        self.input = self.read.site
        written_site = self.written.site
        mark = fingerprint(self.sae)
        self.note = (self.input.module, written_site.module, written_site.side, self.written.name, mark)
        self.edited_codes = replace(written_site, view=partial(self._view_edited_codes, anatomy))
        self.coverage = coverage_of(self.sae, anatomy.model)
        coverage_site = replace(written_site, view=partial(self._view_coverage, anatomy))
        self.coverage_sites = [] if self.coverage.is_everything else [coverage_site]
        self._n_heads = anatomy.units("heads", self.read.layer).count if self.read.name == "z" else 1

        self._decoder_norms: Float[Tensor, " latent"] | None = None
        """What each row of the decoder is divided by, for the SAEs that fold its length into their codes."""
        if self._mlp_latents is not None:
            self._decoder, self._bias = output_decoder(self.sae)
        else:
            self._decoder = self.sae.W_dec.detach()
            if getattr(self.sae.cfg, "rescale_acts_by_decoder_norm", False):
                self._decoder_norms = self._decoder.norm(dim=-1).clamp(min=1e-8)
            self._choose_bias()

        units = partial(
            Units, layer=self.written.layer, site=written_site, place=self.written.name, coding=self, mark=mark
        )
        self.latents = units("latents", count=self.sae.cfg.d_sae)
        self.error = units("error", count=1, width=self._decoder.shape[1])

    @torch.no_grad()
    def _choose_bias(self) -> None:
        """Set the bias with which `decode` gives the SAE's own output, and refuse an SAE for which none does.

        Some kinds of SAE have a decoder's bias and don't add it, so both it and zero are tried. Others let a token's
        output depend on other tokens, which shows because the test's tokens are encoded one at a time.
        """
        arbitrary_numbers = torch.arange(_N_TEST_TOKENS * self.sae.cfg.d_in, device="cpu").square().cos()
        x = arbitrary_numbers.view(1, _N_TEST_TOKENS, -1).to(self._decoder)
        x = x - x.mean(dim=-1, keepdim=True)  # So that it makes no difference whether `encode` takes the mean out.
        expected = self.sae(self._as_sae_input(x)).flatten(2)
        x = x + self.read.bias_like(x)
        allowed = max(_LEAST_TOLERANCE, 4 * torch.finfo(x.dtype).eps) * expected.norm()
        decoder_bias = self.sae.b_dec.detach()
        for bias in (decoder_bias, 0 * decoder_bias):
            self._bias = bias
            codes = torch.cat([self.encode(x[:, [token]]).codes for token in range(_N_TEST_TOKENS)], dim=1)
            decoded = self.decode(self.encode(x)._replace(codes=codes))
            if (decoded - self.written.bias_like(decoded) - expected).norm() <= allowed:
                return
        raise CentroidError(
            f"A {type(self.sae).__name__}'s output isn't a sum of each token's own latents, so they can't be taken one "
            "by one. Use another kind of SAE."
        )

    # ---- Encoding and decoding

    def _as_sae_input(self, rows: Float[Tensor, "*rows d_in"]) -> Tensor:
        """Return rows in the shape that the SAE takes. An SAE of `hook_z` may want an axis for the heads."""
        return rows.unflatten(-1, (self._n_heads, -1)) if self.sae.hook_z_reshaping_mode else rows

    def encode(self, x: Float[Tensor, "*rows d_in"]) -> Encoded:
        """Return the SAE's codes for the tensor that it reads, and what decodes them. They can be differentiated."""
        return self.encode_rows(self.rows_at(x))

    def rows_at(self, x: Float[Tensor, "*rows d_in"], *, follows_weights: bool = False) -> Float[Tensor, "*rows d_in"]:
        """Return what the SAE encodes, given the tensor at `self.input`: that tensor, or the MLP's centroids there.

        With `follows_weights`, the centroids can be differentiated in the MLP's weights too.
        """
        if self._mlp_latents is None:
            return x
        return self._mlp_latents.centroids_at(x, follows_weights=follows_weights)

    def encode_rows(self, rows: Float[Tensor, "*rows d_in"]) -> Encoded:
        """Return the codes of activations or centroids, and what decodes them as ``scale · codes W + offset``."""
        sae = self.sae
        rows = rows.to(self._decoder)
        if rows.shape[-1] != sae.cfg.d_in:
            raise CentroidError(
                f"This SAE takes {sae.cfg.d_in} values, and {self.input.name!r} has {rows.shape[-1]}. Pass its own "
                "model."
            )
        if self.read.folded_bias is not None:
            rows = rows - self.read.folded_bias.to(rows)
        # Zero unless the SAE knows its rows without their mean. As a product, it is always in the autograd graph.
        mean = rows.mean(dim=-1, keepdim=True) * float(self.read.is_centred)
        codes = sae.encode(self._as_sae_input(rows - mean)).to_dense()

        # An SAE that normalises its input undoes that by an affine map, which is read off from its values at 0 and 1.
        zero_and_one = torch.stack([0 * mean, 1 + 0 * mean])
        decodes_to_its_input = self._mlp_latents is None and not hasattr(sae.cfg, "d_out")
        if decodes_to_its_input:
            zero_and_one = sae.run_time_activation_norm_fn_out(zero_and_one)
        scale = zero_and_one[1] - zero_and_one[0]
        offset = scale * self._bias + zero_and_one[0] + self.written.bias_like(rows)
        if self.read is self.written:
            offset = offset + mean
        if hasattr(sae, "W_skip"):
            offset = offset + (rows - mean) @ sae.W_skip.detach().T
        return Encoded(codes, scale, offset)

    def decoder_rows(self, latents: LatentSelection = slice(None)) -> Float[Tensor, "chosen d_out"]:
        """Return the decoder's rows for some latents: what each adds to the output for a value of one."""
        if self._decoder_norms is None:
            return self._decoder[latents]
        return self._decoder[latents] / self._decoder_norms[latents, None]

    def decode(self, encoded: Encoded) -> Float[Tensor, "*rows d_out"]:
        """Return the SAE's reconstruction. Only the latents that fire are multiplied, which saves time."""
        active = active_latents(encoded.codes != 0)
        return encoded.scale * (encoded.codes[..., active] @ self.decoder_rows(active)) + encoded.offset

    # ---- The tokens that the SAE covers

    def covered_in_pass(self, forward: ForwardPass, raw: Tensor, sae_input: Tensor | None) -> Bool[Tensor, "*rows 1"]:
        """Return which tokens of the current pass are covered, given what the written site's hook received.

        The first edit's answer stands for the rest of the pass, so that a large edit can't make a token seem a sink.
        An edit gives the tensor at `self.input`. A read has none at hand, and `where_covered` judges that later.
        """
        key = (self.note, "covered")
        if key in forward.notes:
            return forward.notes[key]
        site = self.written.site
        actual, layout = forward.tensor_and_layout(site, raw)
        coverage = self.coverage.without_limits("centroids")
        is_covered = coverage.pass_mask(forward, site, actual, layout, activations=actual)[..., None]
        if sae_input is None:
            return is_covered
        forward.notes[key] = self._without_centroid_sinks(is_covered, sae_input)
        return forward.notes[key]

    def _without_centroid_sinks(
        self, is_covered: Bool[Tensor, "*rows 1"], sae_input: Tensor
    ) -> Bool[Tensor, "*rows 1"]:
        """Return a mask of tokens without those whose centroids are beyond the SAE's limit, if it has one."""
        limit = self.coverage.sink_limits.get("centroids")
        if limit is None:
            return is_covered
        return is_covered & limit.admits(self.rows_at(sae_input.detach()))[..., None].to(is_covered.device)

    def _view_coverage(self, anatomy: Anatomy, raw: Tensor) -> Tensor:
        """Return 1 for each covered token and 0 for each other, for a pass to read beside the written tensor."""
        is_covered = self.covered_in_pass(current_pass(anatomy), raw, None)
        return is_covered.to(raw.dtype).reshape(*self.written.site.view(raw).shape[:-1], 1)

    def where_covered(self, values: Float[Tensor, "*rows d"], tensors: Mapping[Site, Tensor]) -> Tensor:
        """Return `values` with zeros at the tokens that the SAE doesn't cover, in the pass that read `tensors`."""
        if not self.coverage_sites:
            return values
        is_covered = self._without_centroid_sinks(tensors[self.coverage_sites[0]] != 0, tensors[self.input])
        return values.where(is_covered.to(values.device), 0)

    # ---- What `Units` asks of its `coding`.

    def _view_edited_codes(self, anatomy: Anatomy, raw: Tensor) -> Tensor:
        """Return the codes, scale and offset that an outer `with` block's edit left, joined for a pass to read.

        Encoding the edited tensor again would give other codes. With no outer edit, the last axis is empty.
        """
        compute_edited_codes = notes_of(anatomy).get(self.note)
        if compute_edited_codes is None:
            return self.written.site.view(raw)[..., :0]
        return torch.cat(compute_edited_codes(), dim=-1)

    def encoding_in(self, tensors: Mapping[Site, Tensor]) -> Encoded:
        """Return the encoding of a pass's `tensors`: as an outer `with` block edited it, if one did, or else afresh."""
        edited = tensors[self.edited_codes]
        if not edited.numel():
            encoded = self.encode(tensors[self.input])
            return encoded._replace(codes=self.where_covered(encoded.codes, tensors))
        return Encoded(*edited.split([self.sae.cfg.d_sae, 1, self._decoder.shape[1]], dim=-1))

    def values(self, tensors: Mapping[Site, Tensor]) -> dict[str, Tensor]:
        """Return the SAE's "latents" and its reconstruction "error", from the `tensors` that a pass read for it."""
        encoded = self.encoding_in(tensors)
        actual = tensors[self.written.site].to(encoded.offset)
        return {"latents": encoded.codes, "error": actual - self.decode(encoded)}

    def gradient_in_latents(
        self, gradient: Float[Tensor, "*rows d_out"], tensors: Mapping[Site, Tensor]
    ) -> Float[Tensor, "*rows latent"]:
        """Return a metric's gradient in the latents, given its gradient in the tensor that they decode to."""
        require_own_decoder(self.sae)
        gradient = self.where_covered(gradient, tensors)
        return (gradient.to(self._decoder) * self._scale_in(tensors)) @ self.decoder_rows().T

    def decode_change(
        self, change: Float[Tensor, "*rows latent"], tensors: Mapping[Site, Tensor]
    ) -> Float[Tensor, "*rows d_out"]:
        """Return the change in the tensor that the SAE stands in for, given a change in the latents."""
        change = self.where_covered(change, tensors)
        changed = active_latents(change != 0)
        return self._scale_in(tensors) * (change[..., changed].to(self._decoder) @ self.decoder_rows(changed))

    def _scale_in(self, tensors: Mapping[Site, Tensor]) -> Float[Tensor, "*rows 1"] | int:
        """Return the factor that undoes the SAE's normalising of each row in a pass, or 1 if it doesn't normalise."""
        if self.sae.cfg.normalize_activations in ("none", "expected_average_only_in"):
            return 1
        detached = {site: tensor.detach() for site, tensor in tensors.items()}
        return self.encoding_in(detached).scale.detach()

    def edit(
        self, masks: Sequence[GroupMask], baselines: Sequence[Value], *, pos: Pos, first_position: FirstPosition
    ) -> LatentEdit:
        """Return the edit that ablates or patches this SAE's units. Each sequence is the latents', then the error's."""
        require_own_decoder(self.sae)
        latent_mask, error_mask = masks
        latent_baseline, error_baseline = baselines
        return LatentEdit(self, latent_mask, error_mask, latent_baseline, error_baseline, pos, first_position)


def _checked_mlp_latents(sae: SAE, record: RowMetadata, anatomy: Anatomy) -> MlpLatents | None:
    """Refuse an SAE that can't be spliced into a model. Return its `MlpLatents` if it is of centroids, or else None."""
    if record.kind != "centroids":
        record.require_model(anatomy, None)
        return None
    mlp_latents = MlpLatents(sae, anatomy.model)
    if not hasattr(sae, "W_out"):
        raise CentroidError(
            "This SAE decodes to centroids, which aren't in the pass. Open its folder with lch.sae.load, which "
            "also reads its decoder to the MLP's output; or give it one with lch.sae.fit_decoder."
        )
    return mlp_latents
