"""The kinds of unit. All that is particular to a kind is in its `UnitKind`, and other code asks that.

To add a kind, write a file here that makes its `UnitKind`, and list it in `KINDS`. The command line starts without
importing this package, so add the name to the choices of its `--units` too. Edges are no kind in this sense: they are
not slices of a tensor, and have a `UnitSet` of their own.
"""

from __future__ import annotations

from lch_lens.models.parts.layer_units import whole_place
from lch_lens.patching.kinds.attention_heads import CROSS_HEADS, HEADS
from lch_lens.patching.kinds.implied import ERROR, INPUT, LATENTS, PER_LAYER, TOKENS
from lch_lens.patching.kinds.mixture_experts import EXPERTS
from lch_lens.patching.kinds.mlp_neurons import NEURONS
from lch_lens.patching.kinds.residual_stream import RESIDUAL
from lch_lens.patching.kinds.unit_kind import PLACES, UnitKind
from lch_lens.patching.kinds.whole_mlps import MLPS

KINDS: dict[str, UnitKind] = {
    kind.name: kind
    for kind in (
        TOKENS,
        INPUT,
        RESIDUAL,
        HEADS,
        CROSS_HEADS,
        EXPERTS,
        NEURONS,
        MLPS,
        PER_LAYER,
        LATENTS,
        ERROR,
    )
}
"""Every kind, by name. The model's own units are in the order in which a block computes them."""

SELECTABLE_KINDS = tuple(name for name, kind in KINDS.items() if kind.find is not None)
"""The names that `units=` takes, besides "edges"."""


def stage_of(kind: str, layer: int, sae_place: object = None) -> int:
    """Return a number that sorts units in the order in which a model computes them.

    Args:
        kind: The name of the units' kind.
        layer: Their layer.
        sae_place: For an SAE's units, where in the block the SAE stands. A hook that is none of `PLACES` is sorted
            with the MLP's output.
    """
    place = KINDS[kind].place or whole_place(sae_place)
    rank_in_block = PLACES.index(place if place in PLACES else "mlp_out")
    return layer * len(PLACES) + rank_in_block
