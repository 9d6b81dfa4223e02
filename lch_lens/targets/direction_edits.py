"""The edits that add a vector to the residual stream, and that project it out.

A causal model's first token is never edited. Attention rests on it, its stream can be a hundred times as long as the
others', and so its part along almost any direction is large. Mean ablation leaves it alone for the same reason.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import following
from lch_lens.engine.positions import TokenLayout
from lch_lens.errors import CentroidError, ProcessedWeightsError
from lch_lens.models import Anatomy
from lch_lens.patching.units.unit_choice import unit_table
from lch_lens.spans import Span

_LARGEST_SHARE_IN_MEAN = 2e-3
"""A direction counts as having no mean if no more than this share of its length lies along the vector of ones."""


def addition(anatomy: Anatomy, vector: Float[Tensor, " d_model"], layer: int, strength: float) -> list[Edit]:
    """Return the edit that adds `strength` times a vector to the stream that enters a block."""
    (stream,) = unit_table(anatomy, ["residual"], layer, by_position=False).groups
    require_width(vector, stream.width)
    shift = (strength * vector).to(anatomy.activation_template.device, _working_dtype(anatomy.activation_template))
    return [Edit(stream.site, shift=shift, first_position=_first_position(anatomy))]


def removal(anatomy: Anatomy, vector: Float[Tensor, " d_model"], layer: int, strength: float) -> list[Edit]:
    """Return the edits that take a share of a direction out of the stream that enters each block from `layer` on.

    Any block may write the direction again, so it is taken out of the last block's output too.
    """
    if anatomy.is_encoder_decoder:
        raise CentroidError(
            "A direction is removed from every later layer, and this model's encoder and decoder each have their own "
            "stream. Use added, with a negative strength."
        )
    require_readable_mean(anatomy, vector)
    streams = unit_table(anatomy, ["residual"], range(layer, anatomy.n_layers), by_position=False).groups
    for stream in streams:
        require_width(vector, stream.width)
    sites = [*(stream.site for stream in streams), anatomy.locate(Span.blocks(-1)).end]
    template = anatomy.activation_template
    unit_vector = (vector / vector.norm()).to(template.device, _working_dtype(template))
    shift = partial(_part_along, unit_vector, -strength)
    return [Edit(site, shift=shift, first_position=_first_position(anatomy)) for site in sites]


@contextmanager
def editing_every_pass(anatomy: Anatomy, edits: Sequence[Edit]) -> Iterator[None]:
    """Within the `with` block, make the edits in every pass of the model, in every thread."""
    with following(anatomy, {}, edits, every_thread=True):
        yield


def require_width(vector: Float[Tensor, " d_model"], width: int) -> None:
    """Refuse a direction that has another number of entries than a model's stream."""
    if len(vector) != width:
        raise CentroidError(
            f"This direction has {len(vector)} entries, and the model's stream has {width}. Use the model that it was "
            "made for."
        )


def require_readable_mean(anatomy: Anatomy, vector: Float[Tensor, " d_model"]) -> None:
    """Refuse a vector whose product with the stream depends on the stream's mean, if processing has removed that."""
    share_in_mean = vector.sum().abs() / (math.sqrt(len(vector)) * vector.norm())
    if anatomy.processing and anatomy.processing.centred and share_in_mean > _LARGEST_SHARE_IN_MEAN:
        raise ProcessedWeightsError(
            "TransformerLens took the mean out of this model's residual stream, and this direction reads that mean, so "
            "its value would differ from the checkpoint's. Use vector - vector.mean(), or load the model without "
            "processing."
        )


def _part_along(
    unit_vector: Float[Tensor, " d_model"], factor: float, stream: Float[Tensor, "*rows d_model"], _: TokenLayout
) -> Float[Tensor, "*rows d_model"]:
    """Return `factor` times the part of each token's stream that lies along a unit vector, in at least float32."""
    unit_vector = unit_vector.to(stream.device, _working_dtype(stream))
    lengths = (stream * unit_vector).sum(dim=-1, keepdim=True)  # Autocast would round a matrix product.
    return factor * lengths * unit_vector


def _working_dtype(activations: Tensor) -> torch.dtype:
    """Return float32, unless the activations are more precise."""
    return torch.promote_types(activations.dtype, torch.float32)


def _first_position(anatomy: Anatomy) -> int:
    """Return the first position that is edited."""
    return 1 if anatomy.is_causal else 0
