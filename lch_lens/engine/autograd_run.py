"""The centroid of any span: one backward pass, taken as the forward pass reaches the span's end."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lch_lens.engine.graph import Graph
from lch_lens.engine.positions import Frame, Pos, framed
from lch_lens.engine.readout import direction
from lch_lens.errors import CentroidError, SpanError
from lch_lens.hosts import Host, Located
from lch_lens.hosts.mlp import tolerance
from lch_lens.hosts.sites import Site, hooked_backward, tap


class NotFinite(CentroidError):
    """A centroid holds NaN or infinity."""


@dataclass(frozen=True)
class Request:
    """Which product is wanted of a span, and at which positions."""

    readout: Tensor | Callable[[Tensor], Tensor] | None = None
    end_pos: Pos = None
    pos: Any = None
    """A `Pos`, or `Columns`."""
    details: bool = False
    """Whether to keep the `Details` too."""
    allows_zero: bool = False
    """Whether a batch whose centroids are all zero is a result, as it is for a caller that sees other batches too."""


@dataclass(frozen=True)
class Details:
    """What lay behind a centroid."""

    start: Frame
    end: Frame
    activation: Tensor
    """The span's end tensor, at every position."""
    v: Tensor
    """The readout, in that tensor's shape, and zero where it isn't summed."""


class AutogradRun:
    """Follows one span through each forward pass, and hands its centroid to `deliver`."""

    def __init__(
        self, host: Host, located: Located, request: Request, graph: Graph, deliver: Callable[[Tensor], None]
    ) -> None:
        self.host, self.located, self.request, self.graph, self.deliver = (
            host,
            located,
            request,
            graph,
            deliver,
        )
        self.span = located.span
        self.reset()
        self.check()

    def check(self) -> None:
        """Refuse, before the model runs, what is already known to be unanswerable."""
        self.host.check_recoverable(self.located, self.request.readout)

    def reset(self) -> None:
        """Forget the last forward pass."""
        self.started = self.ended = self.done = self._held = False
        self.details: Details | None = None
        self.layout: tuple[Frame, int] | None = None
        """The frame of the start tensor, and its number of positions."""
        self._start: Site | None = None
        self._starts: list[tuple[GradientEdge, Tensor]] = []
        self._stream: Tensor | None = None

    def begin_pass(self) -> None:
        """Prepare for a forward pass."""
        self.graph.hold()
        self._held = True

    def install(self, stack: ExitStack) -> None:
        """Tap the model until `stack` closes."""
        for site in self.located.starts:
            if site.stream is not None:
                tap(stack, site.stream[0], self._at_upstream)
                tap(stack, site.stream[1], self._at_stream, first=True)
            tap(stack, site, partial(self._at_start, site))
        tap(stack, self.located.end, self._at_end)

    def _at_upstream(self, tensor: Tensor) -> Tensor:
        self.graph.open()
        return self.graph.fork(tensor)

    def _at_stream(self, tensor: Tensor) -> None:
        self._stream = tensor

    def _at_start(self, site: Site, tensor: Tensor) -> Tensor | None:
        if self.started and not 0 < len(self._starts) < site.copies:
            raise self._ran_twice(site)
        if self.ended:
            raise SpanError(
                f"{self.span} is reversed: the model reaches {self.located.end.name!r} before {site.name!r}. "
                "Swap the start and the end."
            )
        if not tensor.is_floating_point():
            raise SpanError(f"{site.name!r} holds integers, which have no gradient. Start after the embedding.")
        self.started, self._start = True, site
        return self.enter(site, tensor)

    def enter(self, site: Site, tensor: Tensor) -> Tensor | None:
        """Open the span at its start tensor."""
        if self._stream is not None:
            if self._stream.data_ptr() != tensor.data_ptr():
                raise SpanError(
                    f"A hook replaced the tensor at {site.name!r}, but on a bridge the skip connection keeps "
                    "the old one, so the span has no single start. Edit that tensor in place instead."
                )
            self._starts.append((get_gradient_edge(self._stream), self._stream))
            return None
        if not self._starts:
            self.graph.open()
        fork = self.graph.fork(tensor)
        # The edge stays at the start even if an in-place operation later moves the tensor on.
        self._starts.append((get_gradient_edge(fork), fork))
        return fork

    def _at_end(self, tensor: Tensor) -> Tensor | None:
        if self.ended:
            raise self._ran_twice(self.located.end)
        self.ended = True
        return self.leave(tensor) if self.started else None

    def leave(self, tensor: Tensor) -> Tensor | None:
        """Close the span at its end tensor."""
        assert self._start is not None
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            raise self._disconnected()
        if any(map(hooked_backward, self.host.modules)):
            warnings.warn(
                f"Your backward hooks also run in the backward pass of {self.span}. One that edits gradients "
                "edits the centroid; remove it to get the Jacobian's.",
                stacklevel=2,
            )
        end, frame = framed(self.located.end, tensor, self.host.real, tokenwise=self.located.mlp is not None)
        keep = frame.mask(end, self.request.end_pos)
        v = direction(self.request.readout, end, keep)
        v = (v if keep is None else v.where(keep, 0)).expand_as(end)
        if (end.isnan() & (v != 0)).any():  # ReLU's slope at NaN is 1, so the centroid wouldn't show it.
            raise self._not_finite(end.dtype)
        may_cancel = _may_cancel(end.detach(), v)
        centroid, start_frame = self._pull_back(end, v, again=may_cancel)
        if may_cancel:
            noise = torch.randn(v.shape, generator=torch.Generator().manual_seed(0)).to(v)
            self.check_not_cancelled(centroid, self._pull_back(end, v * noise)[0])
        self.layout = start_frame, start_frame.length(centroid)
        if self.request.details:
            self.details = Details(start_frame, frame, end.detach().clone(), v)
        self._starts, self._stream = [], None
        self.graph.close()
        if self._held:
            self.graph.release()
        self.finish(start_frame.select(centroid, self.request.pos))
        return self.graph.strip(tensor)

    def _pull_back(self, end: Tensor, v: Tensor, *, again: bool = False) -> tuple[Tensor, Frame]:
        assert self._start is not None
        edges = [edge for edge, _ in self._starts]
        gradients = torch.autograd.grad(end, edges, v, retain_graph=again or self.graph.is_shared, allow_unused=True)
        parts = [
            framed(self._start, gradient, self.host.real, tokenwise=self.located.mlp is not None)
            for gradient in gradients
            if gradient is not None
        ]
        if not parts:
            raise self._disconnected()
        centroid, frame = sum((part for part, _ in parts[1:]), parts[0][0]), parts[0][1]
        real = frame.mask(centroid)
        # A span that is the identity hands back `v` itself, which may be the user's tensor or a broadcast.
        return centroid.clone(memory_format=torch.contiguous_format) if real is None else centroid.where(real, 0), frame

    def check_not_cancelled(self, value: Tensor, typical: Tensor) -> None:
        """Refuse a sum that is only rounding error, beside what the same terms give with random weights."""
        if value.float().norm() < tolerance(value.dtype) * typical.float().norm():
            raise SpanError(
                f"The centroid of {self.span} is identically zero: the sum of the tensor at "
                f"{self.located.end.name!r} doesn't depend on the input, as after a softmax, a unit-gain "
                "LayerNorm or centred weights. End the span earlier, or pass a readout=."
            )

    def finish(self, centroid: Tensor) -> None:
        """Deliver a centroid, unless it is zero or not finite."""
        extremes = torch.stack(centroid.aminmax()).tolist()
        if not all(abs(extreme) < torch.inf for extreme in extremes):
            raise self._not_finite(centroid.dtype)
        if not (any(extremes) or self.request.allows_zero):
            raise SpanError(
                f"The centroid of {self.span} is identically zero: here the end doesn't vary with the start. "
                "A hook may overwrite the span, every ReLU may be off, or pos may lie beyond end_pos."
            )
        self.done = True
        self.deliver(centroid)

    def _not_finite(self, dtype: torch.dtype) -> CentroidError:
        overflow = "; if they are finite, use bfloat16 or float32" if dtype == torch.float16 else ""
        return NotFinite(
            f"The centroid of {self.span} is not finite: it holds NaN or infinity. Check the input, the "
            f"weights and your hooks{overflow}."
        )

    def _ran_twice(self, site: Site) -> SpanError:
        return SpanError(
            f"{site.name!r} runs more than once in a forward pass, so {self.span} is ambiguous. "
            "Use a point that runs once, or Span.attn, Span.mlp or Span.blocks."
        )

    def _disconnected(self) -> SpanError:
        return SpanError(
            f"{self.span} has no centroid: its end is disconnected from its start. The forward pass doesn't "
            f"use the tensor at {self.located.starts[-1].name!r} on the way to {self.located.end.name!r}, or a "
            "hook replaces or detaches it. Choose points on one path, such as Span.mlp or Span.blocks."
        )

    def unfinished(self) -> SpanError:
        """Return the error for a forward pass that ended before this span did."""
        name = self.located.end.name if self.started else self.located.starts[-1].name
        return SpanError(
            f"{self.span} has no centroid: the forward pass never reached {name!r}. It may lie outside "
            "start_at_layer or stop_at_layer, need a flag such as model.set_use_hook_mlp_in(True), or be unused "
            "by this model. The model's own input and output are seen only if you call model(...), not forward()."
        )


def _may_cancel(end: Tensor, v: Tensor) -> bool:
    """Return whether ``v·end`` looks constant, as it is when the centroid is only rounding error."""
    terms = torch.atleast_2d(end * v)
    groupings = [terms.flatten(end_dim=-2)] + [terms.flatten(1)] * (terms.ndim > 3)
    for rows in groupings:
        sizes = rows.abs().sum(dim=1, dtype=torch.float32)
        sums = rows.sum(dim=1, dtype=torch.float32)[sizes > 0]
        if len(sums) and sums.max() - sums.min() <= tolerance(end.dtype) * sizes.max():
            return int(rows.count_nonzero(dim=1).max()) > 1
    return False
