"""An MLP's centroid without a backward pass through it.

With ``r = W_out v``, a plain MLP's centroid is ``g W_preᵀ`` for the gains ``g = act'(pre) * r``. A gated one has two
gains, ``act'(pre) * up * r`` and ``act(pre) * r``, and the sum of their two products. There are three routes:

- Only library code runs inside, and no hook that may edit: the closed form. The pass can stop at the neurons' inputs.
- Otherwise: autograd, as for any span.
- Otherwise, if the neurons are wanted or the weights must come from the checkpoint: the gains by autograd, and a check
  on this very pass that both sides of the neurons are still the two linear maps.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lch_lens.engine.centroids.centroid import AutogradReader, Request, SpanEnd, SpanResult, is_rounding_error
from lch_lens.engine.centroids.readout import direction
from lch_lens.engine.forward import ForwardPass, Reader, raising
from lch_lens.engine.modes import differentiating
from lch_lens.engine.taps import Stage, any_global_hook, may_edit, tap
from lch_lens.errors import SpanError
from lch_lens.models import Located
from lch_lens.models.parts.mlp import HiddenLayer, Mlp, MlpWeights, why_no_neurons
from lch_lens.models.parts.mlp_layouts import Linear
from lch_lens.models.rounding import tolerance

_EDITED = "a hook, a patch or an SAE inside it does something other than edit its neurons one by one"


@dataclass(frozen=True)
class Centroid:
    """Reads a span's `SpanResult`."""

    located: Located
    request: Request
    optional: bool = False

    def reader(self, forward: ForwardPass, key: Any) -> Reader:
        kind = AutogradReader if self.located.mlp is None else _MlpReader
        return kind(forward, key, self.located, self.request, self.optional)


class Neurons(Centroid):
    """Reads an MLP's `NeuronState`."""

    def reader(self, forward: ForwardPass, key: Any) -> Reader:
        return _NeuronReader(forward, key, self.located, self.request, self.optional)


@dataclass(frozen=True)
class Gains:
    """The gradient of ``v·f`` at each neuron's input or inputs."""

    pre: Float[Tensor, "*rows neuron"]
    up: Float[Tensor, "*rows neuron"] | None = None


@dataclass(frozen=True)
class NeuronState:
    """An MLP's neurons at the chosen positions of one forward pass."""

    layer: int
    hidden: HiddenLayer
    recovered: MlpWeights | None
    """The checkpoint's weights, if the model's own were processed."""
    pre: Float[Tensor, "*rows neuron"]
    up: Float[Tensor, "*rows neuron"] | None
    r: Float[Tensor, "*#rows neuron"]
    observed: Gains | None
    """The gains by autograd, if something may have edited the neurons."""
    positions: Int[Tensor, "*rows 1"] | None = None
    """Each row's place among its example's real tokens; -1 for padding, and outside `end_pos`."""

    @cached_property
    def weights(self) -> MlpWeights:
        """They are read only now, since all layers' offloaded or quantised weights wouldn't fit together."""
        return self.recovered or self.hidden.weights()


def neuron_gains(
    hidden: HiddenLayer,
    pre: Float[Tensor, "*rows neuron"],
    up: Float[Tensor, "*rows neuron"] | None,
    r: Float[Tensor, "*#rows neuron"],
) -> Gains:
    """Return the gains, with the slope taken by autograd from the model's own activation."""
    r = r.to(pre.dtype)
    if up is None and hidden.gelu is not None:
        return Gains(torch.ops.aten.gelu_backward(r.expand_as(pre), pre, approximate=hidden.gelu))
    with differentiating():
        leaf = (pre.clone() if pre.is_inference() else pre.detach()).requires_grad_()
        post = hidden.activation(leaf)
        (gain,) = torch.autograd.grad(post, leaf, r.expand_as(pre) if up is None else up * r)
    # ReLU's slope at NaN is 1, which would pass for a result. Adding zero times the value keeps the NaN.
    return Gains(gain + 0 * post.detach(), None if up is None else post.detach() * r)


def mlp_centroid(gains: Gains, weights: MlpWeights) -> Float[Tensor, "*rows d_in"]:
    """Return the centroid that the gains give."""
    centroid = gains.pre.to(weights.w_pre.dtype) @ weights.w_pre.T
    if gains.up is not None and weights.w_up is not None:
        centroid += gains.up.to(weights.w_up.dtype) @ weights.w_up.T
    return centroid


def differs(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Bool[Tensor, ""]:
    """Return whether any entry is further from the expected one than rounding in `dtype` explains."""
    expected = expected.float()
    scale = expected.abs() + expected.square().mean(dim=-1, keepdim=True).sqrt()
    return ((actual - expected).abs() > 4 * tolerance(dtype) * scale).any()


class _MlpReader(AutogradReader):
    """The route is chosen as each pass enters the MLP, so its other taps are made only then."""

    wants_neurons = False

    def prepare(self) -> None:
        mlp, needs_neurons = self.located.mlp, self.forward.anatomy.processing or self.wants_neurons
        if mlp is not None and (needs_neurons or mlp.is_library_code) and mlp.hidden is None:
            self._require_autograd(why_no_neurons(mlp) if self.wants_neurons else "")

    def _require_autograd(self, cause: str) -> None:
        """Refuse unless autograd through the whole MLP would give what was asked for."""
        if self.wants_neurons:
            raise SpanError(f"The neurons of {self.span} can't be scored: {cause}. Its centroid is still available.")
        self.forward.anatomy.check_recoverable(self.located, self.request.readout)

    def reset(self) -> None:
        super().reset()
        self._forget()

    def _forget(self) -> None:
        vars(self).setdefault("_taps", ExitStack()).close()
        self._weights: MlpWeights | None = None
        self._seen: dict[str, Tensor] = {}
        self._inner_edges: dict[str, GradientEdge] = {}

    def begin_pass(self) -> None:
        """An MLP saves no tensor made before its start, so inference mode can stay on until then."""

    def enter(self, tensor: Tensor) -> Tensor | None:
        forward, taps = self.forward, vars(self)["_taps"]
        if not forward.is_ours:
            self.located = forward.anatomy.locate(self.span)  # The user may have changed it since the last pass.
        mlp = self.located.mlp
        assert mlp is not None
        tap(taps, mlp.end, partial(self.at_end, mlp.end))
        is_as_written = mlp.is_library_code and not self._is_hooked(mlp)
        recovered = forward.anatomy.checkpoint_weights(mlp, forward.later)
        if not (is_as_written or recovered or self.wants_neurons) or (hidden := mlp.hidden) is None:
            self._require_autograd(why_no_neurons(mlp) if self.wants_neurons else "")
            return super().enter(tensor)
        self._hidden, self._weights, self._is_recovered = hidden, recovered or hidden.weights(), recovered is not None
        for name, linear in (("pre", hidden.pre), ("up", hidden.up), ("post", hidden.out)):
            if linear is not None:
                stage = Stage.READS if name == "post" else Stage.BEFORE_HOOKS
                tap(taps, linear.site, partial(self._at_neurons, name, linear), stage=stage)
        return None if is_as_written else super().enter(tensor)

    def _is_hooked(self, mlp: Mlp) -> bool:
        """Return whether a hook that may edit runs between the MLP's start and its end."""
        first, last = mlp.parts[0], mlp.parts[-1]
        ends_inside = mlp.end.module is not last and mlp.end.module in last.modules()
        outside = [last] * ends_inside + [mlp.start.module] * (mlp.start.side == "output")
        tables = [(m, m._forward_pre_hooks) for m in mlp.body if m is not first or mlp.start.module is first]
        tables += [(m, m._forward_hooks) for m in mlp.body if m not in outside]
        return any_global_hook() or any(table and may_edit(m, table, self.forward.caching) for m, table in tables)

    def _at_neurons(self, name: str, linear: Linear, tensor: Tensor) -> Tensor | None:
        if name in self._seen:
            raise self.ran_twice(linear.site)
        is_last_input = len(self._seen) + 1 == (1 if self._hidden.up is None else 2)
        now = is_last_input and not (self._edges or self.request.with_end or callable(self.request.readout))
        # Unless it is used at once, an in-place hook or activation could overwrite it.
        self._seen[name] = linear.of(tensor.detach()) if now or name == "post" else linear.of(tensor.detach()).clone()
        if now:
            self._conclude(None)
        if not self._edges:
            return None
        fork = self.graph.fork(tensor)
        self._inner_edges[name] = get_gradient_edge(fork)
        return fork

    def leave(self, tensor: Tensor) -> Tensor | None:
        if self._weights is None:
            self._forget()
            return super().leave(tensor)
        if len(self._seen) < (2 if self._hidden.up is None else 3):
            self._require_autograd(_EDITED)
        self._conclude(tensor)
        return self.graph.strip(tensor)

    def _conclude(self, raw_end: Tensor | None) -> None:
        forward, request, hidden, weights = self.forward, self.request, self._hidden, self._weights
        assert weights is not None
        pre, layout = forward.laid_out(hidden.pre.site, self._seen["pre"])
        w_out = weights.w_out
        end = ran = w_out.new_empty(()).expand(*pre.shape[:-1], w_out.shape[1])
        if raw_end is not None:
            end = ran = forward.laid_out(self.located.end, raw_end.detach())[0]
            if self._is_recovered and callable(request.readout):
                end = nn.functional.linear(self._seen["post"], w_out.T, weights.b_out).view_as(ran)
        keep = layout.mask(end, request.end_pos)
        v = direction(request.readout, end, keep, forward.later).to(w_out.dtype)
        pos = layout.default(request.pos) if self.wants_neurons else request.pos

        def pick(tensor: Tensor) -> Tensor:
            return layout.select(tensor.reshape(*pre.shape[:-1], -1), pos)

        if v.ndim == 1:
            r, stride = w_out @ v, max(1, len(w_out) // 32)
            forward.later(is_rounding_error(r[::stride], w_out[::stride] * v), raising(self.cancelled))
        else:
            r = (v if pos is None else pick(v.expand_as(end))) @ w_out.T
        observed = None
        if raw_end is not None and self._edges:
            observed = Gains(*map(pick, self._observed_gains(raw_end, (v @ w_out.T).expand_as(pre))))
            self.close()
        up = pick(self._seen["up"]) if "up" in self._seen else None
        state = NeuronState(
            self.span._layers[0], hidden, weights if self._is_recovered else None, pick(pre), up, r, observed
        )
        self._forget()
        if self.wants_neurons:
            # It is used after the pass, by when an in-place activation may have overwritten what wasn't copied.
            state = replace(state, pre=pre.clone(), up=up if up is None else up.clone()) if pos is None else state
            positions = pick(layout.places(pre) * (1 if keep is None else keep)) - 1
            forward.deliver(self.key, replace(state, positions=positions))
            return
        centroid = mlp_centroid(observed or neuron_gains(hidden, state.pre, up, r), weights)
        centroid = self.checked(centroid if keep is None else centroid.where(pick(keep), 0))
        kept = (
            SpanEnd(ran.clone(), layout, (v if keep is None else v * keep).expand_as(ran)) if request.with_end else None
        )
        forward.deliver(self.key, SpanResult(centroid, layout, layout.length(pre), kept))

    def _observed_gains(self, end: Tensor, r: Float[Tensor, "*rows neuron"]) -> list[Tensor]:
        """Return the gains by autograd, and check the closed form's other assumptions along a random readout."""
        self.require_connected(end)
        live, post, edges = self._hidden.weights(), self._seen["post"], self._inner_edges
        inputs = [edges[name] for name in ("pre", "up") if name in edges]
        u = torch.randn(end.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu").to(end)
        # Each row has its own factor, so that an edit which mixes positions shows too.
        factors = (2 + torch.arange(end.numel() // len(u), device="cpu").cos()).to(end).view(*end.shape[:-1], 1)
        wanted = [*self._edges, edges["post"], *inputs]
        at_start, at_post, *gains = torch.autograd.grad(end, wanted, factors * u, retain_graph=True, allow_unused=True)
        if at_start is None or at_post is None:
            raise self.disconnected()
        r = r.reshape(post.shape).to(post.dtype)
        own: Any = torch.autograd.grad([edges["post"]], inputs, [r], retain_graph=True, allow_unused=True)
        maps = list(filter(None, (self._hidden.pre, self._hidden.up)))
        gains, own = (
            [torch.zeros_like(r) if gain is None else linear.of(gain) for linear, gain in zip(maps, each, strict=True)]
            for each in (gains, own)
        )
        pairs = [(at_post, (factors * (live.w_out @ u.to(live.w_out))).view_as(post))]
        pairs += [(at_start, mlp_centroid(Gains(*gains), live).view_as(at_start))]
        pairs += [(gain.float() * r, mine.float() * at_post) for gain, mine in zip(gains, own, strict=True)]
        if self._is_recovered and callable(self.request.readout):
            pairs += [(end.detach(), nn.functional.linear(post, live.w_out.T, live.b_out).view_as(end))]
        dtype = torch.bfloat16 if self._hidden.is_quantised else post.dtype
        is_edited = torch.stack([differs(actual, expected, dtype) for actual, expected in pairs]).any()
        self.forward.later(is_edited, partial(self._require_autograd, _EDITED))
        return list(own)


class _NeuronReader(_MlpReader):
    wants_neurons = True
