"""Heads as a kind of unit: those of attention, and of every other part that mixes positions.

A head's value is its slice of what the output projection reads.
"""

from __future__ import annotations

from collections.abc import Sequence

from lch_lens.engine.flow.model_heads import heads_of
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.kinds.unit_kind import UnitKind
from lch_lens.spans import Span


def _find_cross_heads(anatomy: Anatomy, layers: Sequence[int] | None) -> list[Units]:
    """Return the heads by which a decoder reads its encoder. Other layers are skipped, even if they were named."""
    if layers is None:
        layers = range(anatomy.n_layers)
    return [anatomy.units("cross_heads", layer) for layer in layers if anatomy.is_in_decoder(layer)]


HEADS = UnitKind(
    name="heads",
    noun="head",
    description="attention head",
    row_label="attn {layer}",
    place="heads",
    find=heads_of,
    mixes_positions=True,
    can_be_traced=True,
    sublayer=Span.attn,
    sae_places=("z", "attn_out"),
)

CROSS_HEADS = UnitKind(
    name="cross_heads",
    noun="cross_head",
    description="cross-attention head",
    row_label="attn {layer}",
    place="heads",
    find=_find_cross_heads,
    comes_with="heads",
    mixes_positions=True,
)
