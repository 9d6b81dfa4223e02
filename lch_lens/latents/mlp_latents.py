"""An MLP centroid SAE's latents, as functions of the MLP's input.

A latent's input is ``mu·w_enc`` plus a constant, and ``mu = g W_inᵀ`` for the neurons' gains `g`. So it is the sum over
neurons of ``g_i (W_in[:, i]·w_enc)``, and a smooth function of the MLP's input, whose gradient says how to move it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from sae_lens import SAE
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.closed_form import Gains, mlp_centroid, neuron_gains
from lch_lens.engine.centroids.readout import checked
from lch_lens.engine.modes import differentiating
from lch_lens.errors import CentroidError, SpanError
from lch_lens.latents.dictionary import for_inference
from lch_lens.latents.metadata import RowMetadata
from lch_lens.models import anatomy_of

_MOST_STEPS, _LONGEST_STEP = 64, 0.04
"""The step is a share of the input's length."""
WITHIN = 0.02
"""How near its value a latent must come."""


@dataclass(frozen=True)
class LatentTarget:
    """A value that a latent is to take."""

    latent: int
    value: float

    def is_met(self, values: Tensor, within: float = WITHIN) -> Bool[Tensor, "..."]:
        """Return whether the latent's values are near enough. Zero must be met exactly."""
        return (values - self.value).abs() <= within * abs(self.value)


def checked_latent(sae: SAE, latent: object) -> int:
    """Return a latent's number."""
    if isinstance(latent, bool) or not isinstance(latent, Integral) or not 0 <= int(latent) < sae.cfg.d_sae:
        raise CentroidError(f"This SAE has latents 0 to {sae.cfg.d_sae - 1}, not {latent!r}.")
    return int(latent)


def _check_now(flag: Tensor, check: Callable[[], object]) -> None:
    if flag:
        check()


class MlpLatents:
    """An SAE beside the MLP whose centroids it was trained on."""

    def __init__(self, sae: SAE, model: nn.Module) -> None:
        sae = for_inference(sae)
        self.sae, self.anatomy, record = sae, anatomy_of(model), RowMetadata.of(sae)
        if record.kind != "centroids":
            raise CentroidError(
                "This SAE is of activations. To edit its latents, make a circuits.Circuit of them with units=sae, and "
                "use its knockout or scaled."
            )
        self.located = self.anatomy.locate(record.span)
        mlp = self.located.mlp
        if mlp is None or mlp.hidden is None or record.readout == "function":
            raise SpanError(
                "Only the latents of a plain or gated MLP, with no readout function, are sums over neurons. This "
                f"SAE is of {record.span}. Train one on Span.mlp."
            )
        if sae.cfg.normalize_activations not in ("none", "expected_average_only_in"):
            raise CentroidError(
                "This SAE normalises each row, so a latent's input isn't a sum over neurons. Train it without."
            )
        record.require_model(self.anatomy, None)
        self.layer, self.hidden, self.request = (
            mlp.layer,
            mlp.hidden,
            Request(checked(record.readout), allows_zero=True),
        )
        recovered = self.anatomy.checkpoint_weights(mlp, _check_now)
        self._is_recovered, weights = recovered is not None, recovered or mlp.hidden.weights()
        self.weights, self.dtype = weights, torch.promote_types(weights.w_out.dtype, torch.float32)
        with torch.inference_mode(False):
            v = weights.w_out.new_ones(()) if record.readout is None else weights.w_out.new_tensor(record.readout)
            self._v = v.expand(weights.w_out.shape[1])
            self.r = (weights.w_out @ self._v).to(self.dtype)

    def encoded(
        self, centroids: Float[Tensor, "row d"]
    ) -> tuple[Float[Tensor, "row latent"], Float[Tensor, "row latent"]]:
        """Return every latent's input and its value, from the SAE's own `encode`."""
        seen: dict[int, Tensor] = {}
        with self.sae.hook_sae_acts_pre.register_forward_hook(
            lambda _, __, pre: seen.update({threading.get_ident(): pre})
        ):
            values = self.sae.encode(centroids.to(self.sae.W_enc))
        if threading.get_ident() not in seen:
            raise CentroidError(
                f"A {type(self.sae).__name__}'s latents have no input that is linear in the centroid, so they can't be "
                "steered or traced to neurons. Use them as the units= of circuits."
            )
        return seen[threading.get_ident()].to(centroids), values.to_dense().to(centroids)

    def weights_of(self, latent: int) -> Gains:
        """Return what each of the neurons' gains adds to the latent's input."""
        with differentiating():
            zero = self.r.new_zeros(1, self.sae.cfg.d_in, requires_grad=True)
            (w_enc,) = torch.autograd.grad(self.encoded(zero)[0][0, latent], zero)[0]
        return Gains(*(w_enc @ w.to(w_enc) for w in (self.weights.w_pre, self.weights.w_up) if w is not None))

    def _inputs(self, x: Float[Tensor, "row d"], *, follows_weights: bool = False) -> list[Float[Tensor, "row neuron"]]:
        maps = [linear.map.read() for linear in (self.hidden.pre, self.hidden.up) if linear is not None]
        if not follows_weights:
            maps = [(w.detach(), None if b is None else b.detach()) for w, b in maps]
        return [functional.linear(x, w.T.to(x), None if b is None else b.to(x)) for w, b in maps]

    def _gains(self, inputs: list[Tensor]) -> Gains:
        return neuron_gains(self.hidden, inputs[0], inputs[1] if len(inputs) > 1 else None, self.r)

    def _encoded_at(self, inputs: list[Tensor], latent: int) -> tuple[Tensor, Tensor]:
        pre, values = self.encoded(mlp_centroid(self._gains(inputs), self.weights).to(self.dtype))
        return pre[:, latent], values[:, latent]

    @torch.no_grad()
    def values_at(self, x: Float[Tensor, "row d"], latent: int) -> Float[Tensor, " row"]:
        """Return a latent's value at some inputs of the MLP."""
        return self._encoded_at(self._inputs(x.to(self.dtype)), latent)[1]

    def _slope(self, inputs: list[Tensor], weights: Gains) -> Float[Tensor, "row d"]:
        """Return the gradient of a latent's input in the MLP's input."""
        with differentiating():
            pre, *up = leaves = [each.clone().requires_grad_() for each in inputs]
            post = self.hidden.activation(pre)
            (slope,) = torch.autograd.grad(post.sum(), pre, create_graph=True)
            if (
                not slope.requires_grad
                or not torch.autograd.grad(slope.sum(), pre, retain_graph=True, materialize_grads=True)[0].any()
            ):
                slope = torch.sigmoid(8 * pre / pre.detach().std(dim=-1, keepdim=True))  # ReLU's step, softened.
            terms = slope * weights.pre if weights.up is None else slope * up[0] * weights.pre + post * weights.up
            at_inputs = torch.autograd.grad((terms * self.r).sum(), leaves)
        maps = (linear.map.read()[0].detach() for linear in (self.hidden.pre, self.hidden.up) if linear is not None)
        parts = [einsum(g, w.to(g), "row neuron, d neuron -> row d") for g, w in zip(at_inputs, maps, strict=True)]
        return sum(parts[1:], parts[0])

    def steps_to_zero(self, x: Float[Tensor, "row d"], latents: Int[Tensor, " row"]) -> Float[Tensor, "row d"]:
        """Return the shortest change to each input that takes one latent's input to zero, to first order."""
        inputs, w_enc = self._inputs(x), self.sae.W_enc.detach().T[latents.to(self.sae.W_enc.device)].to(x)
        pre = self.encoded(mlp_centroid(self._gains(inputs), self.weights).to(x))[0].gather(1, latents[:, None])
        maps = (w_enc @ w.to(x) for w in (self.weights.w_pre, self.weights.w_up) if w is not None)
        slope = self._slope(inputs, Gains(*maps))
        return -pre * slope / slope.square().sum(dim=-1, keepdim=True).clamp(min=1e-30)

    def centroids_at(self, x: Float[Tensor, "*rows d"], *, follows_weights: bool = False) -> Float[Tensor, "*rows d"]:
        """Return the MLP's centroids at some inputs, with their gradient in those, and if asked in its weights."""
        pre, *up = self._inputs(x.to(self.dtype), follows_weights=follows_weights)
        keeps_graph = pre.requires_grad
        with differentiating():
            pre = pre if keeps_graph else pre.clone().requires_grad_()
            post = self.hidden.activation(pre)
            (slope,) = torch.autograd.grad(post.sum(), pre, create_graph=keeps_graph)
        gains = [slope * up[0], post if keeps_graph else post.detach()] if up else [slope]
        r, matrices = self.r, [w for w in (self.weights.w_pre, self.weights.w_up) if w is not None]
        if follows_weights and not self._is_recovered:
            w_out = self.hidden.out.map.read()[0]
            r = (w_out @ self._v.to(w_out)).to(self.dtype)
            matrices = [linear.map.read()[0] for linear in (self.hidden.pre, self.hidden.up) if linear is not None]
        parts = [(gain * r) @ w.to(gain).T for gain, w in zip(gains, matrices, strict=True)]
        return sum(parts[1:], parts[0])

    def shift_for(self, x: Float[Tensor, "row d"], target: LatentTarget, most: float) -> Float[Tensor, "row d"]:
        """Return a small change to each input with which the latent meets its target, or the nearest that was found.

        Each step is Newton's along the gradient, cut to a longest step that halves whenever it overshoots. To switch a
        latent off, its input is brought toward zero by a tenth of what it was at a time, since the SAE alone knows
        the threshold.
        """
        with torch.inference_mode(False), torch.no_grad():
            x, weights = x.detach().to(self.dtype, copy=True), self.weights_of(target.latent)
            shift, lengths, rows = torch.zeros_like(x), x.norm(dim=-1), torch.arange(len(x), device=x.device)
            reach, last, first = _LONGEST_STEP * lengths, torch.zeros_like(lengths), None
            for _ in range(_MOST_STEPS):
                inputs = self._inputs(x[rows] + shift[rows])
                pre, values = self._encoded_at(inputs, target.latent)
                first = pre if first is None else first
                if target.value:
                    miss, is_done = target.value - pre, (target.value - pre).abs() <= WITHIN / 4 * abs(target.value)
                else:  # One step more once it is off, so that rounding can't switch it on again.
                    miss = -first[rows] * torch.where(values == 0, 0.02, 0.1)
                    is_done = (values == 0) & ((last[rows] == 0) | (last[rows].abs() < 0.05 * first[rows].abs()))
                goes_on = ~is_done & (shift[rows].norm(dim=-1) < 0.999 * most * lengths[rows])
                if not len(rows := rows[goes_on]):
                    break
                miss, slope = miss[goes_on], self._slope([each[goes_on] for each in inputs], weights)
                # It has a floor, or under ReLU it would close in on a kink, where rounding decides the value.
                reach[rows] = (reach[rows] * torch.where(miss * last[rows] < 0, 0.5, 1)).maximum(0.002 * lengths[rows])
                size = slope.norm(dim=-1).clamp(min=1e-30)
                moved = shift[rows] + ((miss / size).clamp(-reach[rows], reach[rows]) / size)[:, None] * slope
                shift[rows] = moved * (most * lengths[rows] / moved.norm(dim=-1)).clamp(max=1)[:, None]
                last[rows] = miss
        return shift
