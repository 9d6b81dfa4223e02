"""The latents of an SAE of one MLP's centroids, as functions of the MLP's input.

A latent's *pre-activation* is ``mu·w_enc`` plus a constant, for the centroid `mu`. And ``mu = g W_inᵀ``, for the
neurons' *gains* `g`, the gradient of the MLP's readout in each neuron's input. So the pre-activation is the sum over
neurons of ``g_i (W_in[:, i]·w_enc)``. That is a smooth function of the MLP's input, and its gradient says how to move
the input so as to switch the latent on or off.

A gated MLP's neurons have two inputs, `pre` and `up`, each with its own matrix and gains. So lists of the neurons'
inputs or of those matrices have one item for a plain MLP, and two for a gated one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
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
from lch_lens.engine.centroids.readout import check_readout
from lch_lens.engine.modes import gradients_enabled
from lch_lens.errors import CentroidError, SpanError
from lch_lens.latents.coverage import coverage_of
from lch_lens.latents.dictionary import for_inference
from lch_lens.latents.metadata import RowMetadata
from lch_lens.models import anatomy_of

TARGET_TOLERANCE = 0.02
"""How near a latent must come to the value that was asked for, as a share of that value."""

_MOST_STEPS = 64
_LONGEST_STEP = 0.04
_LEAST_STEP_LIMIT = 0.002
"""A step is cut to a limit that starts at `_LONGEST_STEP` and can fall to this, as shares of the input's length.
Without a floor, a search under ReLU would close in on a kink, where rounding decides the value."""
_SHARE_WHILE_ON = 0.1
_SHARE_ONCE_OFF = 0.02
"""To switch a latent off, each step aims to take away one of these shares of its first pre-activation."""
_SOFT_STEP_SHARPNESS = 8
"""ReLU's slope is replaced by a sigmoid of this many times a neuron's input, in standard deviations of its layer."""
_TINY = 1e-30
"""Keeps a gradient of zeros from being divided by its own length."""


@dataclass(frozen=True)
class LatentTarget:
    """A value that a latent is to take."""

    latent: int
    """The latent's number."""
    value: float
    """The value. Zero switches the latent off."""

    def is_met(self, values: Tensor, within: float = TARGET_TOLERANCE) -> Bool[Tensor, "..."]:
        """Return which `values` are no further from the target than `within` times its size. Zero must be exact."""
        return (values - self.value).abs() <= within * abs(self.value)


def checked_latent(sae: SAE, latent: object) -> int:
    """Return a user's argument as the number of one of an SAE's latents, or refuse it."""
    if isinstance(latent, bool) or not isinstance(latent, Integral) or not 0 <= int(latent) < sae.cfg.d_sae:
        raise CentroidError(f"This SAE has latents 0 to {sae.cfg.d_sae - 1}, not {latent!r}.")
    return int(latent)


def _check_now(flag: Tensor, check: Callable[[], object]) -> None:
    """Run a check at once if its flag is set. It stands in for `ForwardPass.check_later` where there is no pass."""
    if flag:
        check()


def _sum_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Return the sum of one or more tensors, without the copy that starting from zero would make."""
    return sum(tensors[1:], tensors[0])


class MlpLatents:
    """An SAE together with the MLP whose centroids it was trained on. Any other SAE or model is refused.

    Attributes:
        sae: The SAE, in its form for inference.
        anatomy: The anatomy of the model.
        coverage: The tokens at which its latents are counted and steered: those that the SAE covers.
        located: The MLP's span on the model.
        layer: The MLP's layer.
        hidden: The MLP's layer of neurons.
        request: Asks a pass for the centroids that the SAE was trained on.
        weights: The MLP's weights as its checkpoint has them, since centroids are those of the checkpoint.
        dtype: The dtype that is computed in here: that of the weights, but at least float32.
        r: ``W_out v`` for the readout `v`, which is how much each neuron's output adds to the readout.
    """

    def __init__(self, sae: SAE, model: nn.Module, tokenizer: object = None) -> None:
        self.sae = for_inference(sae)
        self.anatomy = anatomy_of(model)
        record = RowMetadata.of(self.sae)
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
        if self.sae.cfg.normalize_activations not in ("none", "expected_average_only_in"):
            raise CentroidError(
                "This SAE normalises each row, so a latent's input isn't a sum over neurons. Train it without."
            )
        record.require_model(self.anatomy, None)

        self.coverage = coverage_of(self.sae, model, tokenizer)
        self.layer = mlp.layer
        self.hidden = mlp.hidden
        self.request = Request(check_readout(record.readout), allows_zero=True)
        recovered_weights = self.anatomy.checkpoint_weights(mlp, _check_now)
        self._is_processed = recovered_weights is not None
        """Whether TransformerLens changed the live weights, so that they aren't `weights`."""
        self.weights = recovered_weights or mlp.hidden.weights()
        w_out = self.weights.w_out
        self.dtype = torch.promote_types(w_out.dtype, torch.float32)
        with torch.inference_mode(False):  # Later autograd graphs must be able to save these.
            readout = w_out.new_ones(()) if record.readout is None else w_out.new_tensor(record.readout)
            self._readout = readout.expand(w_out.shape[1])
            self.r = (w_out @ self._readout).to(self.dtype)

    # ---- From the MLP's input to the latents

    def _checkpoint_input_matrices(self) -> list[Float[Tensor, "d neuron"]]:
        """Return the checkpoint's matrices from the MLP's input to its neurons, which turn gains into a centroid."""
        return [matrix for matrix in (self.weights.w_pre, self.weights.w_up) if matrix is not None]

    def _live_input_layers(self) -> list[tuple[Float[Tensor, "d neuron"], Float[Tensor, " neuron"] | None]]:
        """Return the weight and the bias of each layer from the MLP's input to its neurons, as the model runs them."""
        return [linear.map.read() for linear in (self.hidden.pre, self.hidden.up) if linear is not None]

    def _neuron_inputs(
        self, x: Float[Tensor, "*rows d"], *, follows_weights: bool = False
    ) -> list[Float[Tensor, "*rows neuron"]]:
        """Return the neurons' pre-activations at the MLP's inputs `x`, followed for a gated MLP by its up projection.

        The MLP's weights are detached, unless `follows_weights` asks for gradients in them.
        """

        def as_used(parameter: Tensor) -> Tensor:
            return (parameter if follows_weights else parameter.detach()).to(x)

        return [
            functional.linear(x, as_used(weight.T), None if bias is None else as_used(bias))
            for weight, bias in self._live_input_layers()
        ]

    def _centroids_of(self, neuron_inputs: Sequence[Tensor]) -> Float[Tensor, "row d"]:
        """Return the MLP's centroids by the closed form, from `[pre]` or `[pre, up]`. Don't differentiate them."""
        up = neuron_inputs[1] if len(neuron_inputs) > 1 else None
        return mlp_centroid(neuron_gains(self.hidden, neuron_inputs[0], up, self.r), self.weights)

    @torch.no_grad()
    def rows_for_sink_limits(self, x: Float[Tensor, "*rows d"]) -> dict[str, Float[Tensor, "*rows d"]]:
        """Return by kind the rows that `coverage` needs to tell sinks, given the MLP's inputs. Most SAEs need none."""
        rows = {}
        if "centroids" in self.coverage.sink_limits:
            rows["centroids"] = self.centroids_at(x)
        if "activations" in self.coverage.sink_limits:
            pre, *up = self._neuron_inputs(x.to(self.dtype))
            post = self.hidden.activation(pre) * (up[0] if up else 1)
            weight, bias = self.hidden.out.map.read()
            rows["activations"] = functional.linear(post, weight.T.to(post), None if bias is None else bias.to(post))
        return rows

    def centroids_at(self, x: Float[Tensor, "*rows d"], *, follows_weights: bool = False) -> Float[Tensor, "*rows d"]:
        """Return the MLP's centroids at some inputs, in a form that can be differentiated in those inputs.

        With `follows_weights`, they can be differentiated in the MLP's weights too, as a user's backward pass may.
        """
        pre, *up = self._neuron_inputs(x.to(self.dtype), follows_weights=follows_weights)
        keeps_graph = pre.requires_grad
        with gradients_enabled():
            if not keeps_graph:
                pre = pre.clone().requires_grad_()
            post = self.hidden.activation(pre)
            (slope,) = torch.autograd.grad(post.sum(), pre, create_graph=keeps_graph)
        if not keeps_graph:
            post = post.detach()
        neuron_slopes = [slope * up[0], post] if up else [slope]  # Of each neuron's output, in each of its inputs.

        r = self.r
        matrices = self._checkpoint_input_matrices()
        if follows_weights and not self._is_processed:
            w_out, _ = self.hidden.out.map.read()
            r = (w_out @ self._readout.to(w_out)).to(self.dtype)
            matrices = [weight for weight, _ in self._live_input_layers()]
        pairs = zip(neuron_slopes, matrices, strict=True)
        return _sum_tensors([(slopes * r) @ matrix.to(slopes).T for slopes, matrix in pairs])

    def encode(
        self, centroids: Float[Tensor, "row d"]
    ) -> tuple[Float[Tensor, "row latent"], Float[Tensor, "row latent"]]:
        """Return every latent's pre-activation and value. SAELens returns only values, so a hook reads the rest."""
        pre_by_thread: dict[int, Tensor] = {}  # Another thread may be calling the same SAE.

        def keep(_: nn.Module, __: object, pre: Tensor) -> None:
            pre_by_thread[threading.get_ident()] = pre

        with self.sae.hook_sae_acts_pre.register_forward_hook(keep):
            values = self.sae.encode(centroids.to(self.sae.W_enc))
        if threading.get_ident() not in pre_by_thread:
            raise CentroidError(
                f"A {type(self.sae).__name__}'s latents have no input that is linear in the centroid, so they can't be "
                "steered or traced to neurons. Use them as the units= of circuits."
            )
        return pre_by_thread[threading.get_ident()].to(centroids), values.to_dense().to(centroids)

    def _latent_at(
        self, neuron_inputs: Sequence[Tensor], latent: int
    ) -> tuple[Float[Tensor, " row"], Float[Tensor, " row"]]:
        """Return one latent's pre-activation and value on the centroids that the MLP has at these neuron inputs."""
        pre_activations, values = self.encode(self._centroids_of(neuron_inputs).to(self.dtype))
        return pre_activations[:, latent], values[:, latent]

    @torch.no_grad()
    def values_at(self, x: Float[Tensor, "row d"], latent: int) -> Float[Tensor, " row"]:
        """Return a latent's value on the centroids that the MLP would have at the inputs `x`, without a pass."""
        _, values = self._latent_at(self._neuron_inputs(x.to(self.dtype)), latent)
        return values

    def weights_of(self, latent: int) -> Gains:
        """Return how much a latent's pre-activation grows with each neuron's gain, which is ``W_in[:, i]·w_enc``."""
        # Autograd finds `w_enc`, so that any scaling that the SAE does is included.
        with gradients_enabled():
            centroid = self.r.new_zeros(1, self.sae.cfg.d_in, requires_grad=True)
            pre_activations, _ = self.encode(centroid)
            (w_enc,) = torch.autograd.grad(pre_activations[0, latent], centroid)[0]
        return self._gain_weights(w_enc)

    def _gain_weights(self, w_enc: Float[Tensor, "*rows d"]) -> Gains:
        """Return ``w_enc W_in``: the weight of each neuron's gain in the input of a latent with encoder `w_enc`."""
        return Gains(*(w_enc @ matrix.to(w_enc) for matrix in self._checkpoint_input_matrices()))

    # ---- Moving the MLP's input

    def _gradient_in_input(self, neuron_inputs: Sequence[Tensor], gain_weights: Gains) -> Float[Tensor, "row d"]:
        """Return the gradient of a latent's pre-activation in the MLP's input, along which steering moves that input.

        `gain_weights` has the weight of each neuron's gain in that pre-activation, as from `weights_of`.
        """
        with gradients_enabled():
            leaves = [tensor.clone().requires_grad_() for tensor in neuron_inputs]
            post = self.hidden.activation(leaves[0])
            slope = _smooth_slope(post, leaves[0])
            if gain_weights.up is None:
                terms = slope * gain_weights.pre
            else:
                terms = slope * leaves[1] * gain_weights.pre + post * gain_weights.up
            gradients = torch.autograd.grad((terms * self.r).sum(), leaves)
        parts = [
            einsum(gradient, weight.detach().to(gradient), "row neuron, d neuron -> row d")
            for gradient, (weight, _) in zip(gradients, self._live_input_layers(), strict=True)
        ]
        return _sum_tensors(parts)

    def steps_to_zero(self, x: Float[Tensor, "row d"], latents: Int[Tensor, " row"]) -> Float[Tensor, "row d"]:
        """Return, to first order, the shortest change to `x[i]` that takes the pre-activation of `latents[i]` to zero.

        It lets `latent_effects` rank all latents without searching for each one's real shift.
        """
        neuron_inputs = self._neuron_inputs(x)
        w_enc = self.sae.W_enc.detach().T[latents.to(self.sae.W_enc.device)].to(x)
        all_pre_activations, _ = self.encode(self._centroids_of(neuron_inputs).to(x))
        pre_activations = all_pre_activations.gather(1, latents[:, None])
        gradient = self._gradient_in_input(neuron_inputs, self._gain_weights(w_enc))
        return -pre_activations * gradient / gradient.square().sum(dim=-1, keepdim=True).clamp(min=_TINY)

    def shift_for(self, x: Float[Tensor, "row d"], target: LatentTarget, max_change: float) -> Float[Tensor, "row d"]:
        """Return a small change to each input with which a latent meets its target, or else where the search ended.

        The search takes Newton's steps along the gradient of the latent's pre-activation. Each row has its own steps,
        and drops out when it is done or has moved as far as it may.

        Args:
            x: The MLP's inputs.
            target: The latent and its value.
            max_change: The longest change that is allowed, as a share of each input's length.
        """
        with torch.inference_mode(False), torch.no_grad():
            x = x.detach().to(self.dtype, copy=True)
            gain_weights = self.weights_of(target.latent)
            search = _ShiftSearch(x, target, max_change)
            for _ in range(_MOST_STEPS):
                neuron_inputs = self._neuron_inputs(x[search.rows] + search.shift[search.rows])
                wanted, is_done = search.wanted_changes(*self._latent_at(neuron_inputs, target.latent))
                goes_on = search.drop_finished_rows(is_done)
                if not len(search.rows):
                    break
                gradient = self._gradient_in_input([tensor[goes_on] for tensor in neuron_inputs], gain_weights)
                search.step(wanted[goes_on], gradient)
        return search.shift


def _smooth_slope(post: Tensor, pre: Tensor) -> Tensor:
    """Return the slope of the activation that made `post` from `pre`, in a form that has a gradient in `pre`.

    ReLU's slope is a step, whose gradient is zero and so gives no direction to move in. A soft step stands in for it.
    """
    (slope,) = torch.autograd.grad(post.sum(), pre, create_graph=True)
    if slope.requires_grad:
        (curvature,) = torch.autograd.grad(slope.sum(), pre, retain_graph=True, materialize_grads=True)
        if curvature.any():
            return slope
    return torch.sigmoid(_SOFT_STEP_SHARPNESS * pre / pre.detach().std(dim=-1, keepdim=True))


class _ShiftSearch:
    """The state of `MlpLatents.shift_for`.

    Attributes:
        shift: The change to each input so far.
        rows: The rows that are still being moved. The methods take and return values for these rows only.
    """

    def __init__(self, x: Float[Tensor, "row d"], target: LatentTarget, max_change: float) -> None:
        self.shift = torch.zeros_like(x)
        self.rows = torch.arange(len(x), device=x.device)
        self._target = target
        self._max_change = max_change
        self._input_lengths = x.norm(dim=-1)
        self._step_limits = _LONGEST_STEP * self._input_lengths
        self._last_wanted = torch.zeros_like(self._input_lengths)
        self._first_pre_activations: Tensor | None = None

    def wanted_changes(
        self, pre_activations: Float[Tensor, " row"], values: Float[Tensor, " row"]
    ) -> tuple[Float[Tensor, " row"], Bool[Tensor, " row"]]:
        """Return how much the next step should change a latent's pre-activation in each row, and which rows are done.

        Only the SAE knows the threshold below which a latent is off. So to switch one off, its pre-activation is
        lowered bit by bit until it is, and then by one small step more, so that rounding can't switch it on again.
        """
        if self._target.value:
            wanted = self._target.value - pre_activations
            return wanted, wanted.abs() <= TARGET_TOLERANCE / 4 * abs(self._target.value)
        if self._first_pre_activations is None:
            self._first_pre_activations = pre_activations
        first = self._first_pre_activations[self.rows]
        last_wanted = self._last_wanted[self.rows]
        is_off = values == 0
        was_off_already = (last_wanted == 0) | (last_wanted.abs() < _SHARE_WHILE_ON / 2 * first.abs())
        return -first * torch.where(is_off, _SHARE_ONCE_OFF, _SHARE_WHILE_ON), is_off & was_off_already

    def drop_finished_rows(self, is_done: Bool[Tensor, " row"]) -> Bool[Tensor, " row"]:
        """Stop moving the rows that are done or have all but reached the longest shift. Return which rows go on."""
        has_room = self.shift[self.rows].norm(dim=-1) < 0.999 * self._max_change * self._input_lengths[self.rows]
        goes_on = ~is_done & has_room
        self.rows = self.rows[goes_on]
        return goes_on

    def step(self, wanted: Float[Tensor, " row"], gradient: Float[Tensor, "row d"]) -> None:
        """Move each unfinished row along its `gradient` by Newton's step, to change its pre-activation by `wanted`.

        A step is cut to a limit that halves whenever the row overshoots, and the whole shift to `max_change`.
        """
        rows = self.rows
        lengths = self._input_lengths[rows]
        has_overshot = wanted * self._last_wanted[rows] < 0
        limits = (self._step_limits[rows] * torch.where(has_overshot, 0.5, 1)).maximum(_LEAST_STEP_LIMIT * lengths)
        gradient_lengths = gradient.norm(dim=-1).clamp(min=_TINY)
        step_lengths = (wanted / gradient_lengths).clamp(-limits, limits)
        shift = self.shift[rows] + (step_lengths / gradient_lengths)[:, None] * gradient
        shrinkage = (self._max_change * lengths / shift.norm(dim=-1)).clamp(max=1)

        self.shift[rows] = shift * shrinkage[:, None]
        self._step_limits[rows] = limits
        self._last_wanted[rows] = wanted
