"""The centroid of any span: one backward pass, taken as the forward pass reaches the span's end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lch_lens.engine.centroids.backward_hooks import BackwardHookMuting
from lch_lens.engine.centroids.own_token_centroids import OwnAttention
from lch_lens.engine.centroids.readout import direction, reads_the_mean
from lch_lens.engine.forward import ForwardPass, Reader, may_be_set, raising
from lch_lens.engine.positions import Columns, EndPos, TokenLayout, is_own
from lch_lens.engine.taps import has_users_code
from lch_lens.errors import CentroidError, SpanError
from lch_lens.models import Located
from lch_lens.models.parts.sites import Site
from lch_lens.models.rounding import tolerance


class NotFinite(CentroidError):
    """A centroid holds NaN or infinity."""


@dataclass(frozen=True)
class Request:
    """Which product is wanted of a span, and at which positions."""

    readout: Tensor | Callable[[Tensor], Tensor] | None = None
    end_pos: EndPos = None
    pos: Any = None
    """A `Pos`, or `Columns`."""
    with_end: bool = False
    """Whether to keep the `SpanEnd` too."""
    allows_zero: bool = False
    """Whether a batch whose centroids are all zero is a result, as it is for a caller that sees other batches too."""


@dataclass(frozen=True)
class SpanEnd:
    """A span's end tensor, at every position."""

    activation: Tensor
    layout: TokenLayout
    v: Tensor
    """The readout, in that tensor's shape, and zero where it isn't summed."""


@dataclass(frozen=True)
class SpanResult:
    """What a pass found of one span."""

    centroid: Tensor
    layout: TokenLayout
    """That of the start tensor."""
    length: int
    """The start tensor's number of positions, before `pos` chose among them."""
    end: Any = None
    """The `SpanEnd`, if it was asked for."""


class AutogradReader(Reader):
    """Follows one span through each pass, and delivers its `SpanResult`."""

    def __init__(self, forward: ForwardPass, key: Any, located: Located, request: Request, optional: bool) -> None:
        super().__init__(forward, key, [located.start, located.end], optional=optional)
        self.located, self.span, self.request, self.graph = located, located.span, request, forward.graph
        self._needs_mean, self._writer_sites = False, list[Site]()
        self._own: OwnAttention | None = None
        if BackwardHookMuting not in forward.shared:
            forward.shared[BackwardHookMuting] = BackwardHookMuting(forward.anatomy.modules, forward.stack)
        self._backward_hooks: BackwardHookMuting = forward.shared[BackwardHookMuting]
        self.reset()
        forward.tap(located.start, self._at_start)
        self.prepare()

    def prepare(self) -> None:
        """Refuse what is already known to be unanswerable, and tap the span's end."""
        forward, readout = self.forward, self.request.readout
        self._needs_mean = forward.anatomy.check_recoverable(self.located, readout) == "mean"
        if self._needs_mean and not callable(readout):
            for site, sums in forward.anatomy.lost_row_sums(self.located, forward.later):
                forward.tap(site, partial(self._at_writer, sums))
                self._writer_sites.append(site)
        if is_own(self.request.end_pos):
            self._own = OwnAttention.of(forward)
        self.forward.tap(self.located.end, self.at_end)

    def reset(self) -> None:
        self.started = self.ended = self._held = False
        self._start = self.located.start
        self._edges: list[GradientEdge] = []
        self._writers: list[tuple[Tensor, Tensor]] = []
        self._backward_hooks.open_spans.discard(self.key)
        self._backward_hooks.cover_new_hooks()
        if self._own is not None:
            self._own.reset()

    def begin_pass(self) -> None:
        self.graph.hold()
        self._held = True

    def _at_start(self, site: Site, tensor: Tensor) -> Tensor | None:
        if self.started and not 0 < len(self._edges) < site.copies:
            raise self.ran_twice(site)
        if self.ended:
            raise SpanError(
                f"{self.span} is reversed: the model reaches {self.located.end.name!r} before {site.name!r}. "
                "Swap the start and the end."
            )
        if not tensor.is_floating_point():
            raise SpanError(f"{site.name!r} holds integers, which have no gradient. Start after the embedding.")
        self.started, self._start = True, site
        return self.enter(tensor)

    def enter(self, tensor: Tensor) -> Tensor | None:
        """Open the span at its start tensor."""
        if not self._edges:
            self.graph.open()
            self._backward_hooks.open_spans.add(self.key)
        if self._own is not None:
            self._own.is_watching = True
        self._start_like = torch.empty(tensor.shape, device="meta")
        fork = self.graph.fork(tensor)
        # The edge stays at the start even if an in-place operation later moves the tensor on.
        self._edges.append(get_gradient_edge(fork))
        return fork

    def _at_writer(self, sums: Tensor, site: Site, raw: Tensor) -> None:
        self._writers.append((self.forward.laid_out(site, raw)[0], sums))

    def at_end(self, site: Site, tensor: Tensor) -> Tensor | None:
        """Visit the span's end."""
        if self.ended:
            raise self.ran_twice(site)
        self.ended = True
        return self.leave(tensor) if self.started else None

    def leave(self, tensor: Tensor) -> Tensor | None:
        """Close the span at its end tensor."""
        self.require_connected(tensor)
        forward, request = self.forward, self.request
        end, layout = forward.laid_out(self.located.end, tensor)
        keep = layout.mask(end, request.end_pos)
        v = direction(request.readout, end, keep, forward.later)
        self._check_processed(end, v)
        v = (v if keep is None else v.where(keep, 0)).expand_as(end)
        # ReLU's slope at NaN is 1, so the centroid wouldn't show it.
        forward.later((end.isnan() & (v != 0)).any(), raising(partial(self._not_finite, end.dtype)))
        may_cancel = _may_cancel(end.detach(), v) & (not self._writers)
        is_needed_again = self.graph.is_shared or not forward.stops_early or may_be_set(may_cancel)
        like, start = forward.laid_out(self._start, self._start_like)
        pull_back: Callable[[Tensor], Tensor] = partial(
            self._pull_back, end, retain=is_needed_again or is_own(request.end_pos)
        )
        if is_own(request.end_pos) and (start.axis is not None or layout.axis is not None):
            if start.axis is None or layout.axis is None or start.length(like) != layout.length(end):
                raise SpanError(
                    f'end_pos="own" needs a span whose start and end have the same positions, and those of {self.span} '
                    "don't. Leave it out."
                )
            pos = None if isinstance(request.pos, Columns) else request.pos
            pull_back = (self._own or OwnAttention(forward)).pull_back(pull_back, end, v, (start, layout), pos)
        centroid = pull_back(v)
        forward.later(may_cancel, partial(self._check_against_random_readout, centroid, pull_back, v))
        selected = self.checked(start.select(centroid, request.pos))
        forward.settle()  # Now, as one check needs the graph, and keeping each span's would add up.
        kept = SpanEnd(end.detach().clone(), layout, v) if request.with_end else None
        self.close()
        forward.deliver(self.key, SpanResult(selected, start, start.length(centroid), kept))
        return self.graph.strip(tensor)

    def close(self) -> None:
        """Stop recording a graph for this span."""
        self._edges, self._writers = [], []
        self._backward_hooks.open_spans.discard(self.key)
        self.graph.close()
        if self._held:
            self.graph.release()

    def require_connected(self, end: Tensor) -> None:
        """Refuse an end tensor that has no graph."""
        if not (end.requires_grad and torch.is_grad_enabled()):
            raise self.disconnected()

    def _check_processed(self, end: Tensor, v: Tensor) -> None:
        """On centred weights, refuse what the lost row sums can't make up for."""
        anatomy, what = self.forward.anatomy, f"The centroid of {self.span}"
        if self._needs_mean and callable(readout := self.request.readout):
            refuse = partial(anatomy.require_unprocessed, f"{what}, with a readout that reads the end's mean,")
            self.forward.later(reads_the_mean(readout, end.detach(), v), refuse)
        elif self._needs_mean:
            first, last = self.span._layers
            inside = {module for block in anatomy.blocks[first : last + 1] for module in block.modules()}
            inside -= {self.located.start.module, *(site.module for site in self._writer_sites)}
            if any(has_users_code(module, self.forward.caching) for module in inside):
                anatomy.require_unprocessed(f"{what}, with a hook or a patch inside it,")

    def _pull_back(self, end: Tensor, v: Tensor, *, retain: bool) -> Tensor:
        # The sum of the checkpoint's residual stream is this one's, and each layer's input times its lost row sums.
        outputs = [end, *(tensor for tensor, _ in self._writers)]
        cotangents = [v, *(v.mean(dim=-1, keepdim=True) * sums for _, sums in self._writers)]
        gradients = torch.autograd.grad(outputs, self._edges, cotangents, retain_graph=retain, allow_unused=True)
        parts = [self.forward.laid_out(self._start, gradient) for gradient in gradients if gradient is not None]
        if not parts:
            raise self.disconnected()
        centroid, layout = sum((part for part, _ in parts[1:]), parts[0][0]), parts[0][1]
        real = layout.mask(centroid)
        # A span that is the identity hands back `v` itself, which may be the user's tensor or a broadcast.
        return centroid.clone(memory_format=torch.contiguous_format) if real is None else centroid.where(real, 0)

    def _check_against_random_readout(self, centroid: Tensor, pull_back: Callable[[Tensor], Tensor], v: Tensor) -> None:
        noise = torch.randn(v.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(v)
        if is_rounding_error(centroid, pull_back(v * noise)):
            raise self.cancelled()

    def checked(self, centroid: Tensor) -> Tensor:
        """Return the centroid, having arranged that it is refused if it is zero or not finite."""
        extremes = torch.stack(centroid.aminmax())
        self.forward.later(~extremes.isfinite().all(), raising(partial(self._not_finite, centroid.dtype)))
        if not self.request.allows_zero:
            self.forward.later(~extremes.any(), raising(self._zero))
        return centroid

    # ---- Refusals

    def cancelled(self) -> SpanError:
        return SpanError(
            f"The centroid of {self.span} is identically zero: the sum of the tensor at "
            f"{self.located.end.name!r} doesn't depend on the input, as after a softmax, a unit-gain "
            "LayerNorm or centred weights. End the span earlier, or pass a readout=."
        )

    def _zero(self) -> SpanError:
        return SpanError(
            f"The centroid of {self.span} is identically zero: here the end doesn't vary with the start. "
            "A hook may overwrite the span, every ReLU may be off, or pos may lie beyond end_pos."
        )

    def _not_finite(self, dtype: torch.dtype) -> CentroidError:
        overflow = "; if they are finite, use bfloat16 or float32" if dtype == torch.float16 else ""
        return NotFinite(
            f"The centroid of {self.span} is not finite: it holds NaN or infinity. Check the input, the "
            f"weights and your hooks{overflow}."
        )

    def ran_twice(self, site: Site) -> SpanError:
        return SpanError(
            f"{site.name!r} runs more than once in a forward pass, so {self.span} is ambiguous. "
            "Use a point that runs once, or Span.attn, Span.mlp or Span.blocks."
        )

    def disconnected(self) -> SpanError:
        return SpanError(
            f"{self.span} has no centroid: its end is disconnected from its start. The forward pass doesn't "
            f"use the tensor at {self._start.name!r} on the way to {self.located.end.name!r}, or a "
            "hook replaces or detaches it. Choose points on one path, such as Span.mlp or Span.blocks."
        )

    def unfinished(self) -> SpanError:
        name = (self.located.end if self.started else self.located.start).name
        return SpanError(
            f"{self.span} has no centroid: the forward pass never reached {name!r}. It may lie outside "
            "start_at_layer or stop_at_layer, need a flag such as model.set_use_hook_mlp_in(True), or be unused "
            "by this model. The model's own input and output are seen only if you call model(...), not forward()."
        )


def is_rounding_error(value: Tensor, typical: Tensor) -> Bool[Tensor, ""]:
    """Return whether a sum is only rounding error, beside what the same terms give with random weights."""
    return value.float().norm() < tolerance(value.dtype) * typical.float().norm()


def _may_cancel(end: Tensor, v: Tensor) -> Bool[Tensor, ""]:
    """Return whether ``v·end`` looks constant, as it is when the centroid is only rounding error."""
    terms, flags = torch.atleast_2d(end * v), []
    for rows in [terms.flatten(end_dim=-2)] + [terms.flatten(1)] * (terms.ndim > 3):
        sizes, sums = rows.abs().sum(dim=1, dtype=torch.float32), rows.sum(dim=1, dtype=torch.float32)
        spread = sums.where(sizes > 0, -torch.inf).max() - sums.where(sizes > 0, torch.inf).min()
        has_several_terms = (sizes > torch.linalg.vector_norm(rows, torch.inf, dim=1)).any()
        flags.append((spread <= tolerance(end.dtype) * sizes.max()) & has_several_terms)
    return torch.stack(flags).any()
