"""The experts of a mixture as a kind of unit. An expert's value is that of its neurons, weighted by the router."""

from __future__ import annotations

from collections.abc import Sequence

from lch_lens.models import Anatomy
from lch_lens.models.parts.experts import is_mixture
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.kinds.unit_kind import UnitKind


def _find_experts(anatomy: Anatomy, layers: Sequence[int] | None) -> list[Units]:
    """Return the experts of some layers, or of every layer that has any. Some models begin with ordinary MLPs."""
    if layers is None:
        with_experts = [layer for layer in anatomy.mlp_layers() if is_mixture(anatomy.mlp(layer))]
        # If no layer has experts, asking for the first one's raises the error that says so.
        layers = with_experts or range(anatomy.n_layers)
    return [anatomy.units("experts", layer) for layer in layers]


EXPERTS = UnitKind(
    name="experts",
    noun="expert",
    description="expert",
    place="hidden",
    find=_find_experts,
    overlaps={"neurons": "An expert is made of neurons"},
)
