"""The residual stream as a kind of unit. A layer's one unit is the stream as it enters that block.

An edit there reaches both the block's sublayers and its skip connection. Layer 0's unit is the embedding, with any
learned position embedding. Patching these units one position at a time is classic activation patching.
"""

from __future__ import annotations

from collections.abc import Sequence

from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.kinds.unit_kind import UnitKind
from lch_lens.patching.kinds.whole_tensors import whole_tensor_units
from lch_lens.spans import Span


def _find_streams(anatomy: Anatomy, layers: Sequence[int] | None) -> list[Units]:
    """Return the stream that enters each of some blocks as one unit, or the stream that enters every block."""
    if layers is None:
        layers = range(anatomy.n_layers)
    inputs = {layer: anatomy.locate(Span.blocks(layer)).start for layer in layers}
    return whole_tensor_units("residual", anatomy, inputs)


RESIDUAL = UnitKind(
    name="residual",
    noun="residual vector",
    description="residual stream",
    label="residual {layer}",
    node_label="resid {layer}",
    row_label="resid {layer}",
    place="resid_pre",
    find=_find_streams,
    is_whole_layer=True,
    carries_everything=True,
)
