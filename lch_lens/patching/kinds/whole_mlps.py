"""A whole MLP as a kind of unit. Its value is the MLP's output, where `Span.mlp` ends.

That includes the output bias, and all of a mixture's experts. It leaves out the residual stream that Bloom's MLP
module goes on to add. It comes before any norm between the MLP and the stream, as in Gemma 2. So it is the tensor that
the layer's neurons add up to, and the one that an edge from the MLP carries.
"""

from __future__ import annotations

from collections.abc import Sequence

from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.kinds.unit_kind import UnitKind
from lch_lens.patching.kinds.whole_tensors import whole_tensor_units
from lch_lens.spans import Span


def _find_mlps(anatomy: Anatomy, layers: Sequence[int] | None) -> list[Units]:
    """Return the MLP of each of some layers as one unit, or that of every layer that has an MLP."""
    if layers is None:
        layers = anatomy.mlp_layers()
    outputs = {layer: anatomy.locate(Span.mlp(layer)).end for layer in layers}
    return whole_tensor_units("mlps", anatomy, outputs)


MLPS = UnitKind(
    name="mlps",
    noun="MLP",
    description="mlp",
    label="MLP {layer}",
    node_label="MLP {layer}",
    is_drawn_round=True,
    place="mlp_out",
    find=_find_mlps,
    overlaps={"neurons": "An MLP is made of neurons", "experts": "A mixture's MLP is made of experts"},
    is_whole_layer=True,
    can_be_traced=True,
    sae_places=("neurons", "mlp_out"),
)
