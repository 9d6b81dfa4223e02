"""How many dimensions a neighbourhood's centroids fill, on the way from one input to another."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from lch_lens.attribution.sampling import Ball
from lch_lens.calls import public
from lch_lens.data.batching import BATCH_SIZE, Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.entry_points import run_span
from lch_lens.engine.centroids.readout import Readout, checked
from lch_lens.engine.edits import Edit
from lch_lens.engine.modes import widened
from lch_lens.engine.positions import EndPos
from lch_lens.engine.reads import read_at
from lch_lens.errors import CentroidError, check_count
from lch_lens.geometry.clouds import effective_dimension
from lch_lens.models import anatomy_of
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
) -> pd.DataFrame:
    """Walk the straight line between two inputs, and take the `effective_dimension` of a ball of samples at each step.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        first: One example: an image, a text, or a tensor without a batch axis. `last` has its shape. The line and the
            balls lie in the model's input, which for texts is their embeddings.
        last: The example at the other end.
        span: The piece of the network, such as `Span.mlp(6)`.
        steps: How many points of the line to visit.
        radius: The radius of the ball at each.
        n_samples: How many points to draw in each ball.
        seed: Seeds all that is random. The global generator is left alone.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the span's end, or a function from that end to one number
            for each example. Left out: all ones.
        end_pos: The end positions that are summed, or "own" for each position's own. Left out: all but padding.
        batch_size: Samples in a forward pass. Left out: 16.
        processor: The tokenizer or image processor, if not the model's own.
        progress: Whether to show a progress bar.

    Returns:
        For each share of the way, `t`, the dimension of the span's centroids, and that of its outputs.

    Example:
        >>> path = lch.geometry.dimension_along_path(net, rows[0], rows[1], steps=5)
    """
    check_count("steps", steps, least=2)
    check_count("n_samples", n_samples, least=2)
    check_count("batch_size", size := BATCH_SIZE if batch_size is None else batch_size)
    if not radius:
        raise CentroidError("A neighbourhood needs a radius above 0.")
    anatomy, ball = anatomy_of(model), Ball(radius, n_samples, seed)
    whole, located, preprocessor = anatomy.locate(Span()), anatomy.locate(span), Preprocessor(anatomy, processor)
    ends: list[Batch] = [next(iter(Batches(preprocessor, [example], 1))) for example in (first, last)]
    start, stop = (widened(read_at(anatomy, end, whole.start).tensor) for end in ends)
    if start.shape != stop.shape:
        raise CentroidError(
            f"The two inputs have the shapes {tuple(start.shape[1:])} and {tuple(stop.shape[1:])}. Match them."
        )
    offsets = ball.offsets(start.numel(), start.device).view(-1, *start.shape[1:])
    request, table = Request(checked(readout), end_pos, with_end=True, allows_zero=True), []
    with Processes().bar(steps, "Walk", shown=progress, delay=2, unit=" steps") as bar:
        for t in np.linspace(0, 1, steps):
            centroids, outputs = [], []
            for part in offsets.split(size):
                copies, points = ends[0].repeated(len(part)), start.lerp(stop, t) + part
                result = run_span(anatomy, copies, located, request, Edit(whole.start, baseline=points))
                centroids.append(result.centroid)
                outputs.append(result.end.activation)
            if centroids[0].itemsize < 4:
                raise CentroidError("In half precision, rounding fills every dimension. Load the model in float32.")
            table.append([t, *(effective_dimension(torch.cat(rows)) for rows in (centroids, outputs))])
            bar.update()
    return pd.DataFrame(table, columns=["t", "centroids", "activations"])
