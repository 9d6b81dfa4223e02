"""The power diagram that centroids define: each region's radius, and whether its centroid lies in it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.closed_form import Centroid
from lch_lens.engine.centroids.readout import checked
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import Read, run
from lch_lens.engine.modes import widened
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy, Located, anatomy_of
from lch_lens.models.rounding import tolerance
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


@public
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
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: As in `neuron_attribution`. Unless the span is an MLP, all examples need one shape.
        span: The piece of the network, such as `Span.mlp(6)`.
        readout: A vector. Left out: all ones.
        batch_size: Examples in a forward pass. Left out: 16.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a text beyond the model's context is refused.
        **model_kwargs: `prepend_bos`, and other arguments of the model's forward pass.

    Returns:
        The `centroids`, the `radii`, and whether each centroid lies `inside` its own region.

    Example:
        >>> lch.geometry.power_diagram(net, rows, lch.Span("1", "2")).radii
    """
    anatomy, v = anatomy_of(model), checked(readout)
    located = anatomy.locate(span)
    if v is not None and (callable(v) or v.ndim != 1):
        raise CentroidError("A radius needs a readout that is one vector.")
    anatomy.require_unprocessed(f"The radius of {located.span}")
    request, parts = Request(v, with_end=True, allows_zero=True), []
    for batch in Batches(Preprocessor(anatomy, processor, max_tokens, model_kwargs), input, batch_size):
        raw, centroids, radii, scale = _regions(anatomy, located, batch, request, None)
        _, there, radii_there, scale_there = _regions(anatomy, located, batch, request, raw)
        small = tolerance(raw.dtype)
        same = (there - centroids).norm(dim=1) <= small * centroids.norm(dim=1)
        parts.append((centroids, radii, same & ((radii_there - radii).abs() <= small * (scale + scale_there))))
    if len({part[0].shape[1] for part in parts}) > 1:
        raise CentroidError("These examples differ in shape, so their regions lie in different spaces. Pass one shape.")
    return PowerDiagram(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _regions(
    anatomy: Anatomy, located: Located, batch: Batch, request: Request, start: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the centroids as the engine gives them, and as rows; the radii; and the size of a radius's terms."""
    reads: dict[str, Read] = {"start": Activation(located.start), "span": Centroid(located, request)}
    found = run(anatomy, batch, reads, [] if start is None else [Edit(located.start, baseline=start)])
    raw, end = found["span"].centroid, found["span"].end
    if raw.itemsize < 4:
        raise CentroidError("A radius is a small difference of large terms. Load the model in float32.")
    real = found["span"].layout.token_mask
    if located.mlp is None and real is not None:
        raise CentroidError(
            "These examples differ in length, so their regions lie in different spaces. Pass one length."
        )

    def rows(tensor: Tensor) -> Tensor:
        if located.mlp is None:
            return widened(tensor.flatten(1))
        return widened(tensor.flatten(end_dim=-2) if real is None else tensor[real])

    mu = rows(raw)
    value, slope = rows(end.activation * end.v), mu * rows(found["start"].tensor)
    radii = mu.square().sum(dim=1) + 2 * (value.sum(dim=1) - slope.sum(dim=1))
    return raw, mu.to(raw), radii.to(raw), value.abs().sum(dim=1) + slope.abs().sum(dim=1)
