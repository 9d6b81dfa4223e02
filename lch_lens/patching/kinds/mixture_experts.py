"""The experts of a mixture as a kind of unit. An expert's value is that of its neurons, weighted by the router.

Some models have an ordinary MLP in their first layers. That is its layer's only expert, and its value is its output.
"""

from __future__ import annotations

from collections.abc import Sequence

from lch_lens.errors import SpanError
from lch_lens.models import Anatomy
from lch_lens.models.parts.experts import is_mixture
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.kinds.unit_kind import UnitKind
from lch_lens.patching.kinds.whole_tensors import whole_tensor_units
from lch_lens.spans import Span


def _find_experts(anatomy: Anatomy, layers: Sequence[int] | None) -> list[Units]:
    """Return the experts of some layers, or of every layer that has an MLP. Refuse a model without a mixture."""
    if not any(is_mixture(anatomy.whole_mlp(layer)) for layer in anatomy.mlp_layers()):
        raise SpanError('This model has no experts that lch_lens can find. Its units can be "neurons" or "mlps".')
    experts = {layer: anatomy.experts(layer) for layer in (anatomy.mlp_layers() if layers is None else layers)}
    dense_outputs = {layer: anatomy.locate(Span.mlp(layer)).end for layer, groups in experts.items() if not groups}
    for dense in whole_tensor_units("experts", anatomy, dense_outputs):
        experts[dense.layer] = [dense]
    return [group for groups in experts.values() for group in groups]


EXPERTS = UnitKind(
    name="experts",
    noun="expert",
    description="expert",
    is_drawn_round=True,
    place="hidden",
    find=_find_experts,
    overlaps={"neurons": "An expert is made of neurons"},
)
