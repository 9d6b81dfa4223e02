"""Reading an MLP's centroid or its neurons, by the cheapest route that is right for the pass.

The route is chosen as each pass enters the MLP, since hooks can come and go between passes:

- **The closed form**, if only library code runs inside the MLP, and no hook that may edit. No graph is recorded, and
  the pass can usually stop at the neurons' inputs.
- **Observed gains**, if something may edit the MLP, but its neurons are wanted, or its weights were processed and must
  come from the checkpoint. Autograd gives the gains, and the closed form does the rest. The same pass is checked to
  show that only the neurons were edited, one by one, so that both sides of them are still the two linear maps.
- **Autograd** through the whole MLP otherwise, as for any span.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lch_lens.engine.centroids import span_errors
from lch_lens.engine.centroids.autograd_reader import AutogradReader, is_rounding_error
from lch_lens.engine.centroids.centroid import Request, SpanEnd, SpanResult
from lch_lens.engine.centroids.closed_form import Gains, NeuronState, differs, mlp_centroid, neuron_gains
from lch_lens.engine.centroids.readout import fixed_noise, readout_vector
from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.positions import Columns, Pos, TokenLayout
from lch_lens.engine.state.pending_checks import failing_check
from lch_lens.engine.taps import Stage, tap
from lch_lens.engine.user_code import any_global_hook, may_edit
from lch_lens.errors import SpanError
from lch_lens.models import Located
from lch_lens.models.parts.mlp import HiddenLayer, Mlp, MlpWeights, why_no_neurons
from lch_lens.models.parts.mlp_layouts import Linear

_NeuronSide = Literal["pre", "up", "post"]
"""The neurons' input, their second input in a gated MLP, or their output."""
_EDITED = "a hook, a patch or an SAE inside it does something other than edit its neurons one by one"
_NEURONS_SAMPLED = 32
"""About how many neurons are looked at to see whether the readout cancels in `W_out`."""


@dataclass(frozen=True)
class _MlpInPass:
    """The MLP that the closed form is applied to in one pass."""

    hidden: HiddenLayer
    weights: MlpWeights
    is_recovered: bool
    """Whether the weights are the checkpoint's, in place of the model's own processed ones."""

    @property
    def n_inputs(self) -> int:
        """How many inputs each neuron has: one in a plain MLP, and two in a gated one."""
        return 1 if self.hidden.up is None else 2


@dataclass(frozen=True)
class _Rows:
    """The rows of an MLP's tensors in one pass, and which of them the request wants."""

    shape: torch.Size
    """All axes but the last, such as `[batch, pos]`."""
    layout: TokenLayout
    pos: Pos | Columns
    is_summed: Bool[Tensor, "..."] | None
    """Which rows are real tokens within `end_pos`. None if all are."""

    def select(self, tensor: Tensor) -> Tensor:
        """Return the wanted rows of a tensor, whose example and position axes the model may have merged."""
        return self.layout.select(tensor.reshape(*self.shape, -1), self.pos)


class MlpReader(AutogradReader):
    """Follows one MLP through each pass, and delivers its `SpanResult`."""

    wants_neurons = False

    def __init__(self, forward: ForwardPass, key: Hashable, located: Located, request: Request, optional: bool) -> None:
        self._route_taps = ExitStack()
        """The taps after the MLP's start. They depend on the route, so each pass adds and removes its own."""
        super().__init__(forward, key, located, request, optional)

    def prepare(self) -> None:
        """Before any pass, refuse an MLP without recognisable neurons if autograd can't replace the closed form."""
        mlp = self.located.mlp
        assert mlp is not None
        may_use_neurons = self.forward.anatomy.processing or self.wants_neurons or mlp.is_library_code
        if may_use_neurons and mlp.hidden is None:
            self._refuse_unless_autograd_serves(why_no_neurons(mlp) if self.wants_neurons else "")

    def _refuse_unless_autograd_serves(self, cause: str) -> None:
        """Where the closed form doesn't hold, refuse what needs it: neurons, or a centroid on processed weights."""
        if self.wants_neurons:
            raise SpanError(f"The neurons of {self.span} can't be scored: {cause}. Its centroid is still available.")
        self.forward.anatomy.check_recoverable(self.located, self.request.readout)

    def reset(self) -> None:
        """Forget the last pass, and remove the taps that it needed inside the MLP."""
        super().reset()
        self._forget_route()

    def _forget_route(self) -> None:
        """Remove this pass's taps inside the MLP, and let go of the weights and the tensors that they kept."""
        self._route_taps.close()
        self._mlp: _MlpInPass | None = None
        self._neurons: dict[_NeuronSide, Tensor] = {}
        self._neuron_edges: dict[_NeuronSide, GradientEdge] = {}

    def begin_pass(self) -> None:
        """Do nothing. An MLP's graph saves no tensor made before its start, so inference mode can stay on till then."""

    # ---- Following the pass

    def open_span(self, start: Tensor) -> Tensor | None:
        """At the MLP's start, choose the closed form, autograd, or autograd for the gains alone, and add its taps."""
        forward = self.forward
        if not forward.is_called_by_library:
            self.located = forward.anatomy.locate(self.span)  # The user may have changed the MLP since the last pass.
        mlp = self.located.mlp
        assert mlp is not None
        tap(self._route_taps, mlp.end, partial(self.at_end, mlp.end))

        is_as_written = mlp.is_library_code and not self._has_editing_hook(mlp)
        recovered = forward.anatomy.checkpoint_weights(mlp, forward.check_later)
        uses_neurons = is_as_written or recovered is not None or self.wants_neurons
        hidden = mlp.hidden if uses_neurons else None
        if hidden is None:
            self._refuse_unless_autograd_serves(why_no_neurons(mlp) if self.wants_neurons else "")
            return super().open_span(start)

        self._mlp = _MlpInPass(hidden, recovered or hidden.weights(), is_recovered=recovered is not None)
        # The neurons' inputs are tapped before any hook, and their output after all, so every edit lies in between.
        self._tap_neurons("pre", hidden.pre, Stage.BEFORE_HOOKS)
        if hidden.up is not None:
            self._tap_neurons("up", hidden.up, Stage.BEFORE_HOOKS)
        self._tap_neurons("post", hidden.out, Stage.READS)
        return None if is_as_written else super().open_span(start)

    def _has_editing_hook(self, mlp: Mlp) -> bool:
        """Return whether a hook that may edit runs between the MLP's start and end, which rules out the closed form."""
        first = mlp.parts[0]
        last = mlp.parts[-1]
        starts_inside_first = mlp.start.module is not first
        ends_inside_last = mlp.end.module is not last and mlp.end.module in last.modules()
        caching_ids = self.forward.caching_hook_ids
        for module in mlp.body:
            if not (module._forward_pre_hooks or module._forward_hooks):
                continue
            pre_hooks_precede_start = module is first and starts_inside_first
            hooks_precede_start = module is mlp.start.module and mlp.start.side == "output"
            hooks_follow_end = module is last and ends_inside_last
            if not pre_hooks_precede_start and may_edit(module, module._forward_pre_hooks, caching_ids):
                return True
            if not (hooks_precede_start or hooks_follow_end) and may_edit(module, module._forward_hooks, caching_ids):
                return True
        return any_global_hook()

    def _tap_neurons(self, side: _NeuronSide, linear: Linear, stage: Stage) -> None:
        """For this pass only, tap the neurons' input ("pre", or "up" if gated) or output ("post") at a linear map."""
        tap(self._route_taps, linear.site, partial(self._at_neurons, side, linear), stage=stage)

    def _at_neurons(self, side: _NeuronSide, linear: Linear, tensor: Tensor) -> Tensor | None:
        """Keep the neurons' input or output, and deliver the result at once if the closed form needs nothing more.

        If a graph is being recorded, return the tensor as a new node of it, at which the gains will be taken.
        """
        assert self._mlp is not None
        if side in self._neurons:
            raise span_errors.ran_twice_error(self.span, linear.site)
        is_recording = bool(self._start_edges)
        needs_end = is_recording or self.request.with_end or callable(self.request.readout)
        is_last_input = len(self._neurons) + 1 == self._mlp.n_inputs
        can_deliver = is_last_input and not needs_end

        values = linear.entries_of(tensor.detach())
        if side != "post" and not can_deliver:
            values = values.clone()  # An in-place hook or activation function could overwrite them.
        self._neurons[side] = values
        if can_deliver:
            self._deliver(self._mlp, raw_end=None)
        if not is_recording:
            return None
        fork = self.graph.fork(tensor)
        self._neuron_edges[side] = get_gradient_edge(fork)
        return fork

    def finish_span(self, raw_end: Tensor) -> Tensor | None:
        """At the MLP's end, deliver the result: from its neurons if they were tapped, and else by plain autograd."""
        mlp = self._mlp
        if mlp is None:
            self._forget_route()
            return super().finish_span(raw_end)
        skipped_a_linear_map = len(self._neurons) < mlp.n_inputs + 1
        if skipped_a_linear_map:
            self._refuse_unless_autograd_serves(_EDITED)
        self._deliver(mlp, raw_end)
        return self.graph.strip(raw_end)

    # ---- The result

    def _deliver(self, mlp: _MlpInPass, raw_end: Tensor | None) -> None:
        """Deliver the closed form's centroid, or the neurons if wanted. `raw_end` is None before the MLP has ended."""
        request = self.request
        w_out = mlp.weights.w_out
        pre, layout = self.forward.tensor_and_layout(mlp.hidden.pre.site, self._neurons["pre"])
        if raw_end is None:  # A fixed readout needs only the end's shape, dtype and device.
            end = w_out.new_empty(()).expand(*pre.shape[:-1], w_out.shape[1])
        else:
            end, _ = self.forward.tensor_and_layout(self.located.end, raw_end.detach())
        rows = _Rows(pre.shape[:-1], layout, self._wanted_positions(layout), layout.mask(end, request.end_pos))
        v = self._readout_vector(mlp, end, rows)
        r = self._readout_at_neurons(v, w_out, end, rows)

        observed = None
        if raw_end is not None and self._start_edges:
            gains = self._observed_gains(mlp, raw_end, (v @ w_out.T).expand_as(pre))
            observed = Gains(*map(rows.select, gains))
            self.close_span()
        state = NeuronState(
            layer=self.span._layers[0],
            hidden=mlp.hidden,
            recovered=mlp.weights if mlp.is_recovered else None,
            pre=rows.select(pre),
            up=rows.select(self._neurons["up"]) if "up" in self._neurons else None,
            r=r,
            observed=observed,
        )
        self._forget_route()

        if self.wants_neurons:
            self.forward.deliver(self.key, _for_use_after_the_pass(state, pre, rows))
            return
        centroid = self._centroid(state, mlp.weights, rows)
        kept_end = _span_end(end, v, rows) if request.with_end else None
        self.forward.deliver(self.key, SpanResult(centroid, layout, layout.length(pre), kept_end))

    def _wanted_positions(self, layout: TokenLayout) -> Pos | Columns:
        """Return the request's `pos`. For neurons, a sweep's default of -1 means all rows if there are no tokens."""
        pos = self.request.pos
        return layout.applicable_pos(pos) if self.wants_neurons and not isinstance(pos, Columns) else pos

    def _readout_vector(self, mlp: _MlpInPass, end: Tensor, rows: _Rows) -> Tensor:
        """Return `v`. On processed weights, a readout function is shown the output that the checkpoint would give."""
        readout = self.request.readout
        weights = mlp.weights
        if mlp.is_recovered and callable(readout):
            end = nn.functional.linear(self._neurons["post"], weights.w_out.T, weights.b_out).view_as(end)
        return readout_vector(readout, end, rows.is_summed, self.forward.check_later).to(weights.w_out.dtype)

    def _readout_at_neurons(
        self, v: Tensor, w_out: Float[Tensor, "neuron d_out"], end: Tensor, rows: _Rows
    ) -> Float[Tensor, "*#rows neuron"]:
        """Return ``r = W_out v`` at the wanted rows. If they share one `v`, queue a check that it doesn't cancel."""
        if v.ndim != 1:
            v_at_rows = v if rows.pos is None else rows.select(v.expand_as(end))
            return v_at_rows @ w_out.T
        r = w_out @ v
        stride = max(1, len(w_out) // _NEURONS_SAMPLED)
        cancels = is_rounding_error(r[::stride], w_out[::stride] * v)
        self.forward.check_later(
            cancels, failing_check(partial(span_errors.cancelled_error, self.span, self.located.end))
        )
        return r

    def _centroid(self, state: NeuronState, weights: MlpWeights, rows: _Rows) -> Float[Tensor, "*rows d_in"]:
        """Return the centroid at the wanted rows, zero at padding and outside `end_pos`, and queue the checks on it."""
        gains = state.observed or neuron_gains(state.hidden, state.pre, state.up, state.r)
        centroid = mlp_centroid(gains, weights)
        if rows.is_summed is not None:
            centroid = centroid.where(rows.select(rows.is_summed), 0)
        self.check_values_later(centroid)
        return centroid

    # ---- The route of observed gains

    def _observed_gains(self, mlp: _MlpInPass, end: Tensor, r: Float[Tensor, "*rows neuron"]) -> list[Tensor]:
        """Return the gains at `pre`, and at `up` if there is one, by autograd through whatever edited the neurons.

        A check is queued that refuses the pass unless the rest of the closed form holds. It pulls a random readout, the
        *probe*, back through the real pass, and compares each stage with what the closed form predicts.
        """
        self.require_connected(end)
        live_weights = mlp.hidden.weights()
        post = self._neurons["post"]
        post_edge = self._neuron_edges["post"]
        input_edges = [self._neuron_edges[side] for side in ("pre", "up") if side in self._neuron_edges]

        probe = fixed_noise(end.shape[-1:], end)
        row_factors = _distinct_row_factors(end)
        edges = [*self._start_edges, post_edge, *input_edges]
        probe_at_start, probe_at_post, *probe_at_inputs = torch.autograd.grad(
            end, edges, row_factors * probe, retain_graph=True, allow_unused=True
        )
        if probe_at_start is None or probe_at_post is None:
            raise self.disconnected_error()
        r = r.reshape(post.shape).to(post.dtype)
        r_at_inputs = torch.autograd.grad([post_edge], input_edges, [r], retain_graph=True, allow_unused=True)
        probe_gains = _gains_from_gradients(mlp.hidden, probe_at_inputs, r)
        gains = _gains_from_gradients(mlp.hidden, r_at_inputs, r)

        is_off = partial(differs, dtype=torch.bfloat16 if mlp.hidden.is_quantised else post.dtype)
        expected_at_post = row_factors * (live_weights.w_out @ probe.to(live_weights.w_out))
        expected_at_start = mlp_centroid(Gains(*probe_gains), live_weights)
        flags = [
            is_off(probe_at_post, expected_at_post.view_as(post)),
            is_off(probe_at_start, expected_at_start.view_as(probe_at_start)),
        ]
        # If neurons are edited one by one, a gain is a slope times the gradient at `post`, whatever the readout.
        for probe_gain, gain in zip(probe_gains, gains, strict=True):
            flags.append(is_off(probe_gain.float() * r, gain.float() * probe_at_post))
        if mlp.is_recovered and callable(self.request.readout):  # The readout was shown an end made from `post` alone.
            expected_end = nn.functional.linear(post, live_weights.w_out.T, live_weights.b_out)
            flags.append(is_off(end.detach(), expected_end.view_as(end)))
        self.forward.check_later(torch.stack(flags).any(), partial(self._refuse_unless_autograd_serves, _EDITED))
        return gains


class NeuronReader(MlpReader):
    """Follows one MLP through each pass, and delivers its `NeuronState` in place of its centroid."""

    wants_neurons = True


def _for_use_after_the_pass(state: NeuronState, pre: Float[Tensor, "*rows neuron"], rows: _Rows) -> NeuronState:
    """Return the neurons' state with each row's position, and with tensors that the rest of the pass can't overwrite.

    Args:
        pre: The neurons' input at all rows, not only the wanted ones.
    """
    if rows.pos is None:  # Selecting rows copies them. These are still the pass's own, and activations may be in place.
        state = replace(state, pre=pre.clone(), up=None if state.up is None else state.up.clone())
    positions_from_one = rows.layout.token_numbers(pre)
    if rows.is_summed is not None:
        positions_from_one = positions_from_one * rows.is_summed
    return replace(state, positions=rows.select(positions_from_one) - 1)


def _span_end(end: Tensor, v: Tensor, rows: _Rows) -> SpanEnd:
    """Return a copy of the MLP's output, with the readout in the same shape and zero where it isn't summed."""
    if rows.is_summed is not None:
        v = v * rows.is_summed
    return SpanEnd(end.clone(), rows.layout, v.expand_as(end))


def _distinct_row_factors(end: Float[Tensor, "*rows d_out"]) -> Float[Tensor, "*rows 1"]:
    """Return a different factor in [1, 3] for each row, so that a test readout exposes an edit that mixes rows."""
    n_rows = end.numel() // end.shape[-1]
    factors = 2 + torch.arange(n_rows, device="cpu").cos()
    return factors.to(end).view(*end.shape[:-1], 1)


def _gains_from_gradients(
    hidden: HiddenLayer, gradients: Sequence[Tensor | None], r: Float[Tensor, "*rows neuron"]
) -> list[Tensor]:
    """Return the gains at `pre` and at any `up`, given the gradients at the sites of those linear maps.

    One module may hold both maps, so each takes its own part. An input that an edit cut off has zeros, shaped like `r`.
    """
    linears = [hidden.pre] if hidden.up is None else [hidden.pre, hidden.up]
    return [
        torch.zeros_like(r) if gradient is None else linear.entries_of(gradient)
        for linear, gradient in zip(linears, gradients, strict=True)
    ]
