"""Neurons as a kind of unit. A neuron's value is its entry of what an MLP's output projection reads."""

from __future__ import annotations

from collections.abc import Sequence

from lch_lens.engine.flow.model_heads import is_only_mixers
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.kinds.unit_kind import UnitKind
from lch_lens.spans import Span


def _find_neurons(anatomy: Anatomy, layers: Sequence[int] | None) -> list[Units]:
    """Return the neurons of some layers, or of all. A layer whose neurons can't be found is refused, never skipped."""
    if layers is None:
        layers = range(anatomy.n_layers)
    layers = [layer for layer in layers if not is_only_mixers(anatomy, layer)]  # Those have no neurons to miss.
    return [anatomy.units("neurons", layer) for layer in layers]


NEURONS = UnitKind(
    name="neurons",
    noun="neuron",
    description="mlp neuron",
    is_drawn_round=True,
    place="hidden",
    find=_find_neurons,
    can_be_traced=True,
    sublayer=Span.mlp,
    sae_places=("neurons", "mlp_out"),
)
