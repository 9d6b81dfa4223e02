"""`dimension_along_path`: how many dimensions nearby centroids fill, on the way from one input to another.

At each step along the straight line between the two inputs, the same ball of offsets is put around the point, and the
model is run on all those samples. Where the span is linear throughout the ball, all their centroids are equal. The more
it bends there, the more dimensions they fill.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.attribution.sampling import Ball
from lch_lens.calls import public
from lch_lens.data.batching import BATCH_SIZE, Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import run_span
from lch_lens.engine.centroids.readout import Readout, check_readout
from lch_lens.engine.edits import Edit
from lch_lens.engine.modes import to_float64
from lch_lens.engine.positions import EndPos
from lch_lens.engine.reads import read_at
from lch_lens.errors import CentroidError, check_count
from lch_lens.geometry.clouds import effective_dimension
from lch_lens.models import anatomy_of
from lch_lens.models.parts.sites import Site
from lch_lens.spans import Span


@public
def dimension_along_path(
    model: nn.Module,
    first: Any,
    last: Any,
    span: Span = Span(),
    *,
    steps: int = 21,
    radius: float = 0.25,
    n_samples: int = 256,
    seed: int = 0,
    readout: Readout = None,
    end_pos: EndPos = None,
    batch_size: int | None = None,
    processor: Any = None,
    progress: bool = True,
    template_options: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Walk the straight line between two inputs, and take the `effective_dimension` of a ball of samples at each step.

    The line and the balls lie in the model's input, which for texts is their embeddings.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        first: The example at the line's start: an image, a text, or a tensor without a batch axis.
        last: The example at the line's end, which must have the same shape.
        span: The piece of the network, such as `Span.mlp(6)`.
        steps: How many points of the line to visit.
        radius: The radius of the ball around each point.
        n_samples: How many samples to draw in each ball.
        seed: Seeds all that is random. The global generator is left alone.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the span's end, or a function from that end to one number
            for each example. Defaults to all ones.
        end_pos: The end positions that are summed, or "own" for each position's own. Defaults to all.
        batch_size: How many samples a forward pass takes. Defaults to 16.
        processor: The tokenizer or image processor. Defaults to the model's.
        progress: Whether to show a progress bar.
        template_options: For chats, what the chat template is given, such as `{"enable_thinking": False}`.

    Returns:
        A row for each step: `t`, which goes from 0 to 1; the dimension of the span's `centroids`; and the dimension of
        the `activations` at the span's end.

    Example:
        >>> path = lch.geometry.dimension_along_path(net, rows[0], rows[1], steps=5)
    """
    check_count("steps", steps, least=2)
    check_count("n_samples", n_samples, least=2)
    samples_per_pass = BATCH_SIZE if batch_size is None else batch_size
    check_count("batch_size", samples_per_pass)
    if not radius:
        raise CentroidError("A neighbourhood needs a radius above 0.")
    anatomy = anatomy_of(model)
    ball = Ball(radius, n_samples, seed)
    input_site = anatomy.locate(Span()).start
    located = anatomy.locate(span)
    preprocessor = Preprocessor(anatomy, processor, kwargs={"template_options": template_options})
    line = _line_between(preprocessor, input_site, first, last)
    offsets = ball.offsets(line.start.numel(), line.start.device).view(-1, *line.start.shape[1:])
    request = Request(check_readout(readout), end_pos, with_end=True, allows_zero=True)

    rows = []
    with Processes().bar(steps, "Walk", shown=progress, delay=2, unit=" steps") as bar:
        for t in np.linspace(0, 1, steps):
            point = line.start.lerp(line.stop, t)
            centroids = []
            activations = []
            for part in offsets.split(samples_per_pass):
                move_input = Edit(input_site, baseline=point + part)
                result = run_span(anatomy, line.batch.repeat(len(part)), located, request, move_input)
                centroids.append(result.centroid)
                activations.append(result.end.activation)
            if centroids[0].itemsize < torch.float32.itemsize:
                raise CentroidError("In half precision, rounding fills every dimension. Load the model in float32.")
            rows.append([t, effective_dimension(torch.cat(centroids)), effective_dimension(torch.cat(activations))])
            bar.update()
    return pd.DataFrame(rows, columns=["t", "centroids", "activations"])


class _Line(NamedTuple):
    """The straight line between two examples, in the model's input."""

    start: Float[Tensor, "1 ..."]
    stop: Float[Tensor, "1 ..."]
    batch: Batch
    """The first example. To run a point of the line, this is run with its input replaced."""


def _line_between(preprocessor: Preprocessor, input_site: Site, first: Any, last: Any) -> _Line:
    """Read two examples' pixels or embeddings, in float64. Refuse two of different shapes, which no line joins."""
    first_batch = next(iter(Batches(preprocessor, [first], 1)))
    last_batch = next(iter(Batches(preprocessor, [last], 1)))
    start = to_float64(read_at(preprocessor.anatomy, first_batch, input_site).tensor)
    stop = to_float64(read_at(preprocessor.anatomy, last_batch, input_site).tensor)
    if start.shape != stop.shape:
        raise CentroidError(
            f"The two inputs have the shapes {tuple(start.shape[1:])} and {tuple(stop.shape[1:])}. Match them."
        )
    return _Line(start, stop, first_batch)
