"""`power_diagram`: the centroid and the radius of the linear region that each input lies in.

A piecewise linear span ``f`` cuts its input space into regions. Within one, ``v·f(x) = mu·x + b``, where ``mu`` is the
centroid, and the region's *radius* is ``‖mu‖² + 2b``. For one ReLU layer, the regions form a power diagram: an input
lies in the region for which ``‖x − mu‖² − radius`` is least. A centroid need not lie in its own region. To see whether
it does, the span is run a second time, starting at the centroid, and must give the same centroid and radius.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import Centroid
from lch_lens.engine.centroids.readout import Readout, check_readout
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import Read
from lch_lens.engine.modes import to_float64
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy, Located, anatomy_of
from lch_lens.models.rounding import tolerance
from lch_lens.spans import Span


@dataclass(frozen=True)
class PowerDiagram:
    """The regions that some inputs lie in. There is a row for each example, or for an MLP, for each real token."""

    centroids: Float[Tensor, "row d"]
    radii: Float[Tensor, " row"]
    """``‖mu‖² + 2 (v·f(x) − mu·x)``, for the centroid ``mu`` at the input ``x``."""
    inside: Bool[Tensor, " row"]
    """Whether the centroid lies in its own region: whether the span, started at the centroid, has that same centroid
    and radius. Only a piecewise linear span has regions wider than a point."""


@public
def power_diagram(
    model: nn.Module,
    input: Any,
    span: Span = Span(),
    *,
    readout: Readout = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> PowerDiagram:
    """Return the centroid and the radius of the linear region that each input lies in.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder. Unless
            the span is an MLP, all examples must have the same shape.
        span: The piece of the network, such as `Span.mlp(6)`.
        readout: The `v` of `Jᵀv`, which here must be one vector. Defaults to all ones.
        batch_size: How many examples a forward pass takes. Defaults to up to 16, or a whole tensor, as fits.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        The `centroids`, the `radii`, and whether each centroid lies `inside` its own region.

    Example:
        >>> lch.geometry.power_diagram(net, rows, lch.Span("1", "2")).radii
    """
    anatomy = anatomy_of(model)
    v = check_readout(readout)
    located = anatomy.locate(span)
    if v is not None and (callable(v) or v.ndim != 1):
        raise CentroidError("A radius needs a readout that is one vector.")
    # A radius depends on the span's start and end tensors themselves, which weight processing changes.
    anatomy.require_unprocessed(f"The radius of {located.span}")
    request = Request(v, with_end=True, allows_zero=True)
    batches = Batches(Preprocessor(anatomy, processor, max_tokens, model_kwargs), input, batch_size)

    def diagram_of(batch: Batch) -> PowerDiagram:
        at_input = _regions_at(anatomy, located, batch, request, start=None)
        at_centroid = _regions_at(anatomy, located, batch, request, start=at_input.shaped_centroids)
        return PowerDiagram(at_input.centroids, at_input.radii, _are_same_regions(at_input, at_centroid))

    with Processes().bar(batches.length, "Regions", shown=progress, delay=2) as bar:
        parts = list(batches.map(diagram_of, bar))
    if len({part.centroids.shape[1] for part in parts}) > 1:
        raise CentroidError("These examples differ in shape, so their regions lie in different spaces. Pass one shape.")
    return PowerDiagram(
        centroids=torch.cat([part.centroids for part in parts]),
        radii=torch.cat([part.radii for part in parts]),
        inside=torch.cat([part.inside for part in parts]),
    )


class _Regions(NamedTuple):
    """The regions in which one batch's inputs to a span lie."""

    shaped_centroids: Float[Tensor, "batch ..."]
    """The centroids in the shape of the span's start, so that they can take its place."""
    centroids: Float[Tensor, "row d"]
    radii: Float[Tensor, " row"]
    term_sizes: Float[Tensor, " row"]
    """The summed sizes of the terms of ``v·f(x)`` and ``mu·x``. A radius's rounding error grows with them."""


def _regions_at(anatomy: Anatomy, located: Located, batch: Batch, request: Request, start: Tensor | None) -> _Regions:
    """Run a span on a batch, and return the centroid and the power-diagram radius of each input's linear region.

    If `start` is given, it replaces the span's start, to find the region that a centroid itself lies in.
    """
    reads: dict[str, Read] = {"start": Activation(located.start), "span": Centroid(located, request)}
    edits = [] if start is None else [Edit(located.start, baseline=start)]
    results = run(anatomy, batch, reads, edits)
    shaped_centroids = results["span"].centroid
    if shaped_centroids.itemsize < torch.float32.itemsize:
        raise CentroidError("A radius is a small difference of large terms. Load the model in float32.")
    token_mask = results["span"].layout.token_mask
    if located.mlp is None and token_mask is not None:
        raise CentroidError(
            "These examples differ in length, so their regions lie in different spaces. Pass one length."
        )

    def as_rows(tensor: Tensor) -> Float[Tensor, "row d"]:
        """Return a row for each example, in float64. An MLP acts on each token alone, so there each is a row."""
        if located.mlp is None:
            return to_float64(tensor.flatten(1))
        return to_float64(tensor.flatten(end_dim=-2) if token_mask is None else tensor[token_mask])

    end = results["span"].end
    centroids = as_rows(shaped_centroids)
    output_terms = as_rows(end.activation * end.v)
    linear_terms = centroids * as_rows(results["start"].tensor)
    intercepts = output_terms.sum(dim=1) - linear_terms.sum(dim=1)
    radii = centroids.square().sum(dim=1) + 2 * intercepts
    term_sizes = output_terms.abs().sum(dim=1) + linear_terms.abs().sum(dim=1)
    return _Regions(shaped_centroids, centroids.to(shaped_centroids), radii.to(shaped_centroids), term_sizes)


def _are_same_regions(first: _Regions, second: _Regions) -> Bool[Tensor, " row"]:
    """Return whether each row's two linear regions are one: equal in centroid and radius, to the dtype's rounding."""
    rounding = tolerance(first.centroids.dtype)
    same_centroid = (second.centroids - first.centroids).norm(dim=1) <= rounding * first.centroids.norm(dim=1)
    same_radius = (second.radii - first.radii).abs() <= rounding * (first.term_sizes + second.term_sizes)
    return same_centroid & same_radius
