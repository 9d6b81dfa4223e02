"""The power diagram that centroids define: each region's radius, and whether its centroid lies in it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from lch_lens.data.batches import Batch, Batches, Feeder
from lch_lens.engine.autograd_run import Request
from lch_lens.engine.moving import moved
from lch_lens.engine.positions import Frame
from lch_lens.engine.readout import checked
from lch_lens.engine.recording import run_spans
from lch_lens.errors import CentroidError
from lch_lens.hosts import Host, Located, host_for
from lch_lens.hosts.mlp import tolerance
from lch_lens.spans import Span


@dataclass(frozen=True)
class PowerDiagram:
    """A row for each example; for an MLP, for each real token."""

    centroids: Float[Tensor, "row d"]
    radii: Float[Tensor, " row"]
    """``‖mu‖² + 2 (v·f(x) − mu·x)``."""
    inside: Bool[Tensor, " row"]
    """Whether the span, started at the centroid, has that same centroid and radius. Only a piecewise linear span has
    regions wider than a point."""


def power_diagram(
    model: nn.Module,
    input: Any,
    span: Span = Span(),
    *,
    readout: Any = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    **model_kwargs: Any,
) -> PowerDiagram:
    """Return the centroid and the radius of the region that each input lies in.

    Args:
        input: As in `neuron_attribution`. Unless the span is an MLP, all examples need one shape.
        readout: A vector. Left out: all ones.
    """
    host, v = host_for(model), checked(readout)
    located = host.locate(span)
    if v is not None and (callable(v) or v.ndim != 1):
        raise CentroidError("A radius needs a readout that is one vector.")
    host.require_unprocessed(f"The radius of {located.span}")
    request, parts = Request(v, details=True, allows_zero=True), []
    for batch in Batches(Feeder(host, processor, max_tokens, model_kwargs), input, batch_size):
        raw, centroids, radii, scale = _regions(host, located, batch, request, None)
        _, there, radii_there, scale_there = _regions(host, located, batch, request, raw)
        small = tolerance(raw.dtype)
        same = (there - centroids).norm(dim=1) <= small * centroids.norm(dim=1)
        parts.append((centroids, radii, same & ((radii_there - radii).abs() <= small * (scale + scale_there))))
    if len({part[0].shape[1] for part in parts}) > 1:
        raise CentroidError("These examples differ in shape, so their regions lie in different spaces. Pass one shape.")
    return PowerDiagram(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _regions(
    host: Host, located: Located, batch: Batch, request: Request, start: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the centroids as the engine gives them, and as rows; the radii; and the size of a radius's terms."""
    starts = []

    def move(tensor: Tensor, _: Frame) -> Tensor | None:
        starts.append((tensor if start is None else start).detach().clone())
        return None if start is None else start.clone()

    with moved(host, located, move):
        recording = run_spans(host, located.span, request, batch.input, batch.kwargs)
    raw, details = recording.centroids[located.span], recording.details[located.span]
    if raw.itemsize < 4:
        raise CentroidError("A radius is a small difference of large terms. Load the model in float32.")
    real = details.start.real
    if located.mlp is None and real is not None:
        raise CentroidError(
            "These examples differ in length, so their regions lie in different spaces. Pass one length."
        )

    def rows(tensor: Tensor) -> Tensor:
        if located.mlp is None:
            return tensor.flatten(1).double()
        return (tensor.flatten(end_dim=-2) if real is None else tensor[real]).double()

    mu = rows(raw)
    value, slope = rows(details.activation * details.v), mu * rows(starts[0])
    radii = mu.square().sum(dim=1) + 2 * (value.sum(dim=1) - slope.sum(dim=1))
    return raw, mu.to(raw), radii.to(raw), value.abs().sum(dim=1) + slope.abs().sum(dim=1)
