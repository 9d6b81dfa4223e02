"""The centroid of any span: one backward pass, taken as the forward pass reaches the span's end.

At the span's start, gradients are turned on, and the tensor is made a new node of the autograd graph. At the span's
end, the readout `v` is *pulled back*: autograd carries it from the end to that node, which gives ``Jᵀv``. Gradients are
then turned off again, and the forward pass goes on.

A centroid is refused if it is zero, not finite, or only rounding error. The last happens when ``v·end`` is constant,
as the sum of a softmax is. That is suspected when the sum is the same in every row, and confirmed if a random readout
of the same size pulls back to something far larger.

TransformerLens may have centred the weights that write to the residual stream, which removes the stream's mean. The
checkpoint's centroid is then recovered by also pulling back, from each writer's input, the row sums that it lost.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lch_lens.engine.centroids import span_errors
from lch_lens.engine.centroids.backward_hooks import BackwardHookMuting
from lch_lens.engine.centroids.centroid import Request, SpanEnd, SpanResult
from lch_lens.engine.centroids.own_attention import OwnAttention
from lch_lens.engine.centroids.own_token_centroids import OwnCentroids, PullBack
from lch_lens.engine.centroids.readout import fixed_noise, readout_vector, reads_the_mean
from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.interfaces import Reader
from lch_lens.engine.positions import Columns, TokenLayout, is_own
from lch_lens.engine.state.pending_checks import failing_check, may_be_set
from lch_lens.engine.user_code import has_users_code
from lch_lens.errors import SpanError
from lch_lens.models import Located
from lch_lens.models.parts.sites import Site
from lch_lens.models.rounding import tolerance


class _CentredWriter(NamedTuple):
    """A layer inside the span that writes to the residual stream, and whose weights were centred."""

    input: Float[Tensor, "batch pos d_in"]
    """What the layer read in this pass."""
    lost_row_sums: Float[Tensor, " d_in"]
    """The row sums of the checkpoint's weights, which centring made zero."""


class AutogradReader(Reader):
    """Follows one span through each pass, and delivers its `SpanResult`."""

    def __init__(self, forward: ForwardPass, key: Hashable, located: Located, request: Request, optional: bool) -> None:
        super().__init__(forward, key, [located.start, located.end], optional=optional)
        self.located = located
        self.span = located.span
        self.request = request
        self.graph = forward.graph
        self._may_need_lost_mean = False
        """Whether centring removed the end tensor's mean, and the readout may depend on that mean."""
        self._centred_writer_sites: list[Site] = []
        self._own_attention: OwnAttention | None = None
        if BackwardHookMuting not in forward.shared_helpers:
            forward.shared_helpers[BackwardHookMuting] = BackwardHookMuting(forward.anatomy.modules, forward.stack)
        self._backward_hooks: BackwardHookMuting = forward.shared_helpers[BackwardHookMuting]
        self.reset()
        forward.tap(located.start, self._at_start)
        self.prepare()

    def prepare(self) -> None:
        """Before any pass, refuse a span that processed weights rule out, and tap its end and any centred layers."""
        forward = self.forward
        readout = self.request.readout
        self._may_need_lost_mean = forward.anatomy.check_recoverable(self.located, readout) == "mean"
        if self._may_need_lost_mean and not callable(readout):
            for site, row_sums in forward.anatomy.lost_row_sums(self.located, forward.check_later):
                forward.tap(site, partial(self._at_centred_writer, row_sums))
                self._centred_writer_sites.append(site)
        if is_own(self.request.end_pos):
            self._own_attention = OwnAttention.shared_by(forward)
        forward.tap(self.located.end, self.at_end)

    def reset(self) -> None:
        """Forget the last pass, and wrap the user's new backward hooks so that they stay out of the centroid."""
        self.started = False
        self._ended = False
        self._has_suspended_inference = False
        self._start_site = self.located.start
        """The site at which this pass started the span. For an input that isn't tokens, it is the start's stand-in."""
        self._start_edges: list[GradientEdge] = []
        """Where gradients are taken: one place for each copy of the start tensor. Empty unless the span is open."""
        self._centred_writers: list[_CentredWriter] = []
        self._backward_hooks.open_spans.discard(self.key)
        self._backward_hooks.wrap_new_hooks()
        if self._own_attention is not None:
            self._own_attention.reset()

    def begin_pass(self) -> None:
        """Leave inference mode already, as the span's graph may save tensors made before its start, such as masks."""
        self.graph.suspend_inference_mode()
        self._has_suspended_inference = True

    def unfinished_error(self) -> SpanError:
        """Return the error that names whichever end of the span the pass didn't reach."""
        return span_errors.unreached_error(self.span, self.located.end if self.started else self.located.start)

    # ---- The span's start

    def _at_start(self, site: Site, tensor: Tensor) -> Tensor | None:
        """As the tap at the span's start, refuse a start that is repeated, late or of integers, and open the span."""
        awaits_another_copy = 0 < len(self._start_edges) < site.copies  # Attention may take its input three times.
        if self.started and not awaits_another_copy:
            raise span_errors.ran_twice_error(self.span, site)
        if self._ended:
            raise span_errors.reversed_error(self.span, site, self.located.end)
        if not tensor.is_floating_point():
            raise SpanError(f"{site.name!r} holds integers, which have no gradient. Start after the embedding.")
        self.started = True
        self._start_site = site
        return self.open_span(tensor)

    def open_span(self, start: Tensor) -> Tensor | None:
        """Start recording a graph, and return the start tensor as the node at which the gradient will be taken."""
        if not self._start_edges:
            self.graph.open()
            self._backward_hooks.open_spans.add(self.key)
        if self._own_attention is not None:
            self._own_attention.is_watching = True
        self._start_shaped = torch.empty(start.shape, device="meta")
        fork = self.graph.fork(start)
        # The edge stays at the start even if an in-place operation later moves the tensor on.
        self._start_edges.append(get_gradient_edge(fork))
        return fork

    def _at_centred_writer(self, lost_row_sums: Tensor, site: Site, raw: Tensor) -> None:
        """Keep the input of a layer whose weights were centred, to add back the gradient that centring removed."""
        writer_input, _ = self.forward.tensor_and_layout(site, raw)
        self._centred_writers.append(_CentredWriter(writer_input, lost_row_sums))

    # ---- The span's end

    def at_end(self, site: Site, tensor: Tensor) -> Tensor | None:
        """As the tap at the span's end, refuse an end that is repeated, and finish the span if it has started."""
        if self._ended:
            raise span_errors.ran_twice_error(self.span, site)
        self._ended = True
        return self.finish_span(tensor) if self.started else None

    def finish_span(self, raw_end: Tensor) -> Tensor | None:
        """Compute, check and deliver the centroid. Return the end tensor, without any graph that only spans gave it."""
        self.require_connected(raw_end)
        forward = self.forward
        request = self.request
        end, end_layout = forward.tensor_and_layout(self.located.end, raw_end)
        v = self._readout_at(end, end_layout)

        # With centred writers, the end's own sum is constant by design, and the centroid comes from the lost row sums.
        may_cancel = _looks_constant(end.detach(), v) & (not self._centred_writers)
        is_graph_needed_again = (
            self.graph.is_shared or not forward.stops_early or may_be_set(may_cancel) or is_own(request.end_pos)
        )
        pull_back: PullBack = partial(self._pull_back, end, retain_graph=is_graph_needed_again)
        start_shaped, start_layout = forward.tensor_and_layout(self._start_site, self._start_shaped)
        has_positions = start_layout.axis is not None or end_layout.axis is not None
        if is_own(request.end_pos) and has_positions:
            self._require_same_positions(start_shaped, start_layout, end, end_layout)
            pull_back = self._own_pull_back(OwnCentroids(pull_back, start_layout, end_layout), end, v)

        centroid = pull_back(v)
        forward.check_later(may_cancel, partial(self._refuse_if_rounding_error, centroid, pull_back, v))
        selected = start_layout.select(centroid, request.pos)
        self.check_values_later(selected)
        # Check now, because one check needs the graph, and keeping every span's graph would add up.
        forward.run_pending_checks()

        kept_end = SpanEnd(end.detach().clone(), end_layout, v) if request.with_end else None
        self.close_span()
        forward.deliver(self.key, SpanResult(selected, start_layout, start_layout.length(centroid), kept_end))
        return self.graph.strip(raw_end)

    def _readout_at(self, end: Tensor, layout: TokenLayout) -> Tensor:
        """Return `v` in the end tensor's shape, zero at padding and outside `end_pos`, and queue the checks on it."""
        is_summed = layout.mask(end, self.request.end_pos)
        v = readout_vector(self.request.readout, end, is_summed, self.forward.check_later)
        if self._may_need_lost_mean:
            self._check_lost_mean(end, v)
        if is_summed is not None:
            v = v.where(is_summed, 0)
        v = v.expand_as(end)
        # ReLU's slope at NaN is 1, so the centroid wouldn't show a NaN in the end tensor.
        reads_nan = (end.isnan() & (v != 0)).any()
        self.forward.check_later(reads_nan, failing_check(partial(span_errors.not_finite_error, self.span, end.dtype)))
        return v

    def _pull_back(self, end: Tensor, v: Tensor, *, retain_graph: bool) -> Tensor:
        """Return ``Jᵀv`` at every position of the span's start, and zero at padding, by one backward pass."""
        # Centring zeroed the row sums of weights that write to the stream. Inputs times the lost sums restore them.
        outputs = [end]
        cotangents = [v]
        for writer in self._centred_writers:
            outputs.append(writer.input)
            cotangents.append(v.mean(dim=-1, keepdim=True) * writer.lost_row_sums)
        try:
            gradients = torch.autograd.grad(
                outputs, self._start_edges, cotangents, retain_graph=retain_graph, allow_unused=True
            )
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):  # torch has no class for this error.
                raise
            raise SpanError(
                f"Inside {self.span}, a tensor that the backward pass needs is overwritten in place. If the model "
                "updates a recurrent state there, pass use_cache=False. If a hook does it, have it return a copy."
            ) from error
        used_gradients = [gradient for gradient in gradients if gradient is not None]
        if not used_gradients:
            raise self.disconnected_error()

        centroid, layout = self.forward.tensor_and_layout(self._start_site, used_gradients[0])
        for gradient in used_gradients[1:]:  # Those of the start tensor's other copies.
            centroid = centroid + self.forward.tensor_and_layout(self._start_site, gradient)[0]
        is_real = layout.mask(centroid)
        if is_real is not None:
            return centroid.where(is_real, 0)
        # A span that is the identity hands back `v` itself, which may be the user's tensor or a broadcast.
        return centroid.clone(memory_format=torch.contiguous_format)

    def _own_pull_back(self, own_centroids: OwnCentroids, end: Tensor, v: Tensor) -> PullBack:
        """Return the function from a readout to each token's own centroid, for `end_pos="own"`."""
        # An MLP has no attention to watch, so its reader has no watcher, and an idle one will do.
        attention = self._own_attention or OwnAttention(self.forward)
        wanted_positions = None if isinstance(self.request.pos, Columns) else self.request.pos
        return own_centroids.fastest_pull_back(attention, end, v, wanted_positions)

    def close_span(self) -> None:
        """Stop recording a graph for this span, and let the user's backward hooks and grad mode act again."""
        self._start_edges = []
        self._centred_writers = []
        self._backward_hooks.open_spans.discard(self.key)
        self.graph.close()
        if self._has_suspended_inference:
            self.graph.resume_inference_mode()

    # ---- Checks

    def require_connected(self, end: Tensor) -> None:
        """Refuse an end tensor that has no graph, as when a hook inside the span detached or replaced a tensor."""
        if not (end.requires_grad and torch.is_grad_enabled()):
            raise self.disconnected_error()

    def disconnected_error(self) -> SpanError:
        """Return the error for a pass in which no gradient leads from this span's end back to its start."""
        return span_errors.disconnected_error(self.span, self._start_site, self.located.end)

    def _require_same_positions(
        self, start: Tensor, start_layout: TokenLayout, end: Tensor, end_layout: TokenLayout
    ) -> None:
        """Refuse `end_pos="own"` unless each position of the span's start has a counterpart in its end."""
        if start_layout.axis is None or end_layout.axis is None or start_layout.length(start) != end_layout.length(end):
            raise SpanError(
                f'end_pos="own" needs a span whose start and end have the same positions, and those of {self.span} '
                "don't. Leave it out."
            )

    def _check_lost_mean(self, end: Tensor, v: Tensor) -> None:
        """Refuse a centroid that can't be recovered after centred weights have removed the residual stream's mean.

        A readout function may depend on the mean in any way. A hook inside the span may act on a centred tensor
        otherwise than it would on the checkpoint's.
        """
        anatomy = self.forward.anatomy
        readout = self.request.readout
        subject = f"The centroid of {self.span}"
        if callable(readout):
            refuse = partial(anatomy.require_unprocessed, f"{subject}, with a readout that reads the end's mean,")
            self.forward.check_later(reads_the_mean(readout, end.detach(), v), refuse)
            return
        first, last = self.span._layers
        inner_modules = {module for block in anatomy.blocks[first : last + 1] for module in block.modules()}
        # Hooks at the start lie before the span, and hooks at the writers' inputs see tensors that centring left alone.
        inner_modules -= {self.located.start.module, *(site.module for site in self._centred_writer_sites)}
        if any(has_users_code(module, self.forward.caching_hook_ids) for module in inner_modules):
            anatomy.require_unprocessed(f"{subject}, with a hook or a patch inside it,")

    def _refuse_if_rounding_error(self, centroid: Tensor, pull_back: Callable[[Tensor], Tensor], v: Tensor) -> None:
        """Refuse a centroid that is tiny beside the one of a randomly weighted readout, whose terms can't cancel."""
        random_centroid = pull_back(v * fixed_noise(v.shape, v))
        if is_rounding_error(centroid, random_centroid):
            raise span_errors.cancelled_error(self.span, self.located.end)

    def check_values_later(self, centroid: Tensor) -> None:
        """Queue the checks that refuse a centroid which isn't finite, or which is all zero if that isn't allowed."""
        extremes = torch.stack(centroid.aminmax())
        not_finite = failing_check(partial(span_errors.not_finite_error, self.span, centroid.dtype))
        self.forward.check_later(~extremes.isfinite().all(), not_finite)
        if not self.request.allows_zero:
            self.forward.check_later(~extremes.any(), failing_check(partial(span_errors.all_zero_error, self.span)))


def is_rounding_error(sums: Tensor, typical: Tensor) -> Bool[Tensor, ""]:
    """Return whether some sums are only rounding error, beside a tensor of the size they'd have without cancelling."""
    return sums.float().norm() < tolerance(sums.dtype) * typical.float().norm()


def _looks_constant(end: Tensor, v: Tensor) -> Bool[Tensor, ""]:
    """Return whether ``v·end`` is the same for every vector, as after a softmax: a sign that the centroid is zero.

    With more than three axes, the sums over whole examples are tried too, since a norm may span several axes.
    """
    terms = torch.atleast_2d(end * v)
    flags = [_rows_have_equal_sums(terms.flatten(end_dim=-2), end.dtype)]
    if terms.ndim > 3:
        flags.append(_rows_have_equal_sums(terms.flatten(1), end.dtype))
    return torch.stack(flags).any()


def _rows_have_equal_sums(terms: Float[Tensor, "row term"], dtype: torch.dtype) -> Bool[Tensor, ""]:
    """Return whether all nonzero rows have one sum up to rounding, as a softmax's do. Lone terms don't count."""
    sizes = terms.abs().sum(dim=1, dtype=torch.float32)
    sums = terms.sum(dim=1, dtype=torch.float32)
    is_read = sizes > 0
    spread = sums.where(is_read, -torch.inf).max() - sums.where(is_read, torch.inf).min()
    largest_terms = torch.linalg.vector_norm(terms, torch.inf, dim=1)
    has_several_terms = (sizes > largest_terms).any()
    return (spread <= tolerance(dtype) * sizes.max()) & has_several_terms
