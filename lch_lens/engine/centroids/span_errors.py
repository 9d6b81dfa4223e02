"""The errors for a span that has no trustworthy centroid. Each message gives the likely cause and a remedy."""

from __future__ import annotations

import torch

from lch_lens.engine.centroids.centroid import NotFinite
from lch_lens.errors import SpanError
from lch_lens.models.parts.sites import Site
from lch_lens.spans import Span


def cancelled_error(span: Span, end: Site) -> SpanError:
    """Return the error for a centroid that is only rounding error, because the terms of ``v·end`` cancel."""
    return SpanError(
        f"The centroid of {span} is identically zero: the sum of the tensor at "
        f"{end.name!r} doesn't depend on the input, as after a softmax, a unit-gain "
        "LayerNorm or centred weights. End the span earlier, or pass a readout=."
    )


def all_zero_error(span: Span) -> SpanError:
    """Return the error for a batch whose centroids are all exactly zero."""
    return SpanError(
        f"The centroid of {span} is identically zero: here the end doesn't vary with the start. "
        "A hook may overwrite the span, every ReLU may be off, or pos may lie beyond end_pos."
    )


def not_finite_error(span: Span, dtype: torch.dtype) -> NotFinite:
    """Return the error for NaN or infinity in a centroid. In float16, which overflows easily, it suggests a dtype."""
    overflow_advice = "; if they are finite, use bfloat16 or float32" if dtype == torch.float16 else ""
    return NotFinite(
        f"The centroid of {span} is not finite: it holds NaN or infinity. Check the input, the "
        f"weights and your hooks{overflow_advice}."
    )


def ran_twice_error(span: Span, site: Site) -> SpanError:
    """Return the error for a site that one pass reaches more than once, so that it isn't clear which call is meant."""
    return SpanError(
        f"{site.name!r} runs more than once in a forward pass, so {span} is ambiguous. "
        "Use a point that runs once, or Span.attn, Span.mlp or Span.blocks."
    )


def reversed_error(span: Span, start: Site, end: Site) -> SpanError:
    """Return the error for a span whose end the model reaches before its start."""
    return SpanError(
        f"{span} is reversed: the model reaches {end.name!r} before {start.name!r}. Swap the start and the end."
    )


def disconnected_error(span: Span, start: Site, end: Site) -> SpanError:
    """Return the error for a span in which no gradient leads from the end back to the start."""
    return SpanError(
        f"{span} has no centroid: its end is disconnected from its start. The forward pass doesn't "
        f"use the tensor at {start.name!r} on the way to {end.name!r}, or a "
        "hook replaces or detaches it. Choose points on one path, such as Span.mlp or Span.blocks."
    )


def unreached_error(span: Span, site: Site) -> SpanError:
    """Return the error for a pass that ended without reaching a span's start or end."""
    return SpanError(
        f"{span} has no centroid: the forward pass never reached {site.name!r}. It may lie outside "
        "start_at_layer or stop_at_layer, need a flag such as model.set_use_hook_mlp_in(True), or be unused "
        "by this model. The model's own input and output are seen only if you call model(...), not forward()."
    )
