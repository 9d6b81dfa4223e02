"""The centroid of an MLP, by the cheapest route that is the function that ran.

- Closed form, when no hook of the user's lies inside. The forward pass can stop at the neurons' inputs.
- Autograd through the whole MLP, when one does, or when the MLP is neither plain nor gated.
- Autograd across the neurons alone, when a hook lies inside but the weights must come from the
  checkpoint, or the neurons' gains are wanted.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lch_lens.engine.autograd_run import AutogradRun, Details, Request
from lch_lens.engine.closed_form import Gains, mlp_centroid, neuron_gains
from lch_lens.engine.graph import Graph
from lch_lens.engine.positions import Frame, framed
from lch_lens.engine.readout import direction
from lch_lens.errors import SpanError
from lch_lens.hosts import Host, Located
from lch_lens.hosts.base import is_hook_point
from lch_lens.hosts.mlp import MlpWeights, Neurons
from lch_lens.hosts.sites import Site, hooked_after, hooked_before, tap


@dataclass(frozen=True)
class NeuronState:
    """An MLP's neurons at the chosen positions of one forward pass."""

    layer: int
    neurons: Neurons
    weights: MlpWeights
    pre: Float[Tensor, "*rows neuron"]
    up: Float[Tensor, "*rows neuron"] | None
    r: Float[Tensor, "*#rows neuron"]
    keep: Bool[Tensor, "*rows 1"] | None
    """The rows that are real and within `end_pos`; None for all."""
    positions: Int[Tensor, "*rows 1"] | None
    """For attribution: each of those rows' place among its example's real tokens, and -1 for the others."""
    edited_gains: Gains | None
    """The gains by autograd, if a hook edited the neurons."""

    def gains(self) -> Gains:
        """Return the gains at the point."""
        return self.edited_gains or neuron_gains(self.neurons, self.pre, self.up, self.r)


class MlpRun(AutogradRun):
    """Hands `deliver` the centroid or, if it is given, hands `on_neurons` the neurons instead."""

    def __init__(
        self,
        host: Host,
        located: Located,
        request: Request,
        graph: Graph,
        deliver: Callable[[Tensor], None],
        on_neurons: Callable[[NeuronState], None] | None = None,
    ) -> None:
        assert located.mlp is not None
        self.mlp, self.on_neurons = located.mlp, on_neurons
        self._watchers = ExitStack()
        super().__init__(host, located, request, graph, deliver)

    def check(self) -> None:
        if self.mlp.neurons is None:
            self._require_autograd(
                "it isn't a plain or gated MLP (it may be a mixture of experts, SoLU, adapted or quantised)"
            )

    def _require_autograd(self, cause: str) -> None:
        """Refuse unless autograd through the whole MLP would give what was asked for."""
        if self.on_neurons is not None:
            raise SpanError(f"The neurons of {self.span} can't be scored: {cause}. Its centroid is still available.")
        self.host.check_recoverable(self.located, self.request.readout)

    def reset(self) -> None:
        super().reset()
        self._forget()

    def _forget(self) -> None:
        self._watchers.close()
        self._weights: MlpWeights | None = None
        self._recovered = self._hooked = self._edited = False
        self._seen: dict[str, Tensor] = {}
        self._edges: dict[str, GradientEdge] = {}
        self._post: GradientEdge | None = None
        self._end_mark: tuple[int, int] | None = None

    def begin_pass(self) -> None:
        """An MLP saves no tensor made before its start, so inference mode can stay on until then."""

    def install(self, stack: ExitStack) -> None:
        super().install(stack)
        if (neurons := self.mlp.neurons) is not None:
            tap(stack, neurons.pre.site, partial(self._at_input, "pre"), first=True)
            if neurons.up is not None:
                tap(stack, neurons.up.site, partial(self._at_input, "up"), first=True)
            tap(stack, neurons.out.site, self._at_post)

    def enter(self, site: Site, tensor: Tensor) -> Tensor | None:
        neurons = self.mlp.neurons
        if neurons is None:
            return super().enter(site, tensor)
        body = [module for module in self.mlp.body if module is not site.module or site.side == "input"]
        before, after = list(filter(hooked_before, body)), list(filter(hooked_after, body))
        recovered = self.host.checkpoint_weights(self.mlp)
        self._hooked, self._recovered = bool(before or after), recovered is not None
        if self._hooked and recovered is None and self.on_neurons is None:
            return super().enter(site, tensor)
        self._weights = recovered or neurons.weights()
        if self._hooked:
            self.graph.open()
            for module in before:
                self._note_edit(module is neurons.out.site.module)
            for module in dict.fromkeys(after):
                self._watch(module, neurons)
            return self.graph.fork(tensor) if tensor.is_inference() else None
        return None

    def _watch(self, module: nn.Module, neurons: Neurons) -> None:
        """Find out whether the user's hooks on a module edit its output, or only read it."""
        marks = []

        def mark(tensor: Tensor) -> None:
            marks.append(_mark(tensor))
            if module is self.located.end.module:
                self._end_mark = marks[0]  # The span is over before the second tap below is reached.
            elif len(marks) == 2 and marks[0] != marks[1]:
                sites = [part.site for part in (neurons.pre, neurons.up, neurons.out) if part is not None]
                is_activation = not is_hook_point(module) and next(module.parameters(), None) is None
                self._note_edit(
                    any(site.module is module and site.side == "output" for site in sites)
                    or (is_activation and "pre" in self._seen and self._post is None)
                )

        site = Site(self.mlp.start.name, module)
        tap(self._watchers, site, mark, first=True)
        tap(self._watchers, site, mark)

    def _note_edit(self, at_neurons: bool) -> None:
        if not at_neurons:
            self._require_autograd("a hook inside it edits something other than its neurons")
        self._edited = True

    @property
    def _needs_end(self) -> bool:
        return self._hooked or self.request.details or callable(self.request.readout)

    def _at_input(self, part: str, tensor: Tensor) -> Tensor | None:
        if self._weights is None:
            return None
        fork = self.graph.fork(tensor) if self._hooked else None
        if fork is not None:
            self._edges[part] = get_gradient_edge(fork)
        complete = len(self._seen) + 1 == (1 if self._weights.w_up is None else 2)
        # Unless it is used at once, an in-place hook or activation could overwrite it.
        now = complete and not self._needs_end
        self._seen[part] = tensor.detach() if now else tensor.detach().clone()
        if now:
            self._conclude(None)
        return fork

    def _at_post(self, tensor: Tensor) -> None:
        if self._weights is not None:
            self._seen["post"] = tensor
            self._post = get_gradient_edge(tensor) if tensor.requires_grad else None

    def leave(self, tensor: Tensor) -> Tensor | None:
        if self._starts:
            return super().leave(tensor)
        if self._weights is None:
            return None
        if self._end_mark not in (None, _mark(tensor)):
            self._note_edit(at_neurons=False)
        self._conclude(tensor)
        return self.graph.strip(tensor)

    def _conclude(self, raw_end: Tensor | None) -> None:
        state = self._state(raw_end)
        if self._hooked:
            self.graph.close()
        self._forget()
        if self.on_neurons is not None:
            self.done = True
            self.on_neurons(state)
            self.deliver(state.pre.new_empty(0))
            return
        centroid = mlp_centroid(state.gains(), state.weights)
        self.finish(centroid if state.keep is None else centroid.where(state.keep, 0))

    def _framed(self, site: Site, tensor: Tensor) -> tuple[Tensor, Frame]:
        return framed(site, tensor, self.host.real, tokenwise=True)

    def _state(self, raw_end: Tensor | None) -> NeuronState:
        neurons, weights, request = self.mlp.neurons, self._weights, self.request
        assert neurons is not None
        assert weights is not None
        pre, frame = self._framed(neurons.pre.site, self._seen["pre"])
        self.layout, w_out = (frame, frame.length(pre)), weights.w_out
        end = w_out.new_empty(()).expand(*pre.shape[:-1], w_out.shape[1])
        if raw_end is not None and callable(request.readout):
            end = self._framed(self.located.end, raw_end)[0]
            if self._recovered:
                post = self._framed(neurons.out.site, self._seen["post"].detach())[0]
                end = nn.functional.linear(post, w_out.T, weights.b_out)
        keep = frame.mask(end, request.end_pos)
        v = direction(request.readout, end, keep).to(w_out.dtype)
        if v.ndim == 1:
            r, stride = w_out @ v, max(1, len(w_out) // 32)
            self.check_not_cancelled(r[::stride], w_out[::stride] * v)

        if raw_end is not None and request.details:
            activation = self._framed(self.located.end, raw_end)[0].detach().clone()
            self.details = Details(frame, frame, activation, (v if keep is None else v * keep).expand_as(end))
        pos = request.pos if self.on_neurons is None else frame.default(request.pos)

        def pick(tensor: Tensor) -> Tensor:
            return frame.select(tensor, pos)

        def picked(raw: Tensor) -> Tensor:
            return pick(self._framed(neurons.pre.site, raw)[0])

        if v.ndim > 1:
            r = (v if pos is None else pick(v.expand_as(end))) @ w_out.T
        positions = None
        if self.on_neurons is not None:
            positions = pick(frame.places(pre) * (1 if keep is None else keep)) - 1
        if pos is not None:
            keep = pick(pre.new_ones((*pre.shape[:-1], 1), dtype=torch.bool) if keep is None else keep)
        edited = None
        if self._edited:
            gains = [picked(gain) for gain in self._gains_by_autograd((v @ w_out.T).expand_as(pre))]
            edited = Gains(gains[0], gains[1] if len(gains) > 1 else None)
        up = picked(self._seen["up"]) if "up" in self._seen else None
        return NeuronState(self.mlp.layer, neurons, weights, pick(pre), up, r, keep, positions, edited)

    def _gains_by_autograd(self, r: Tensor) -> list[Tensor]:
        if self._post is None:
            raise self._disconnected()
        edges = [self._edges[part] for part in ("pre", "up") if part in self._edges]
        r = r.reshape(self._seen["post"].shape).to(self._seen["post"].dtype)
        gains = torch.autograd.grad([self._post], edges, [r], retain_graph=True, allow_unused=True)
        if all(gain is None for gain in gains):
            raise self._disconnected()
        return [torch.zeros_like(r) if gain is None else gain for gain in gains]


def _mark(tensor: Tensor) -> tuple[int, int]:
    """Return what changes when a hook replaces a tensor or edits it in place."""
    return tensor.data_ptr(), tensor._version
