"""`UnitKind`: everything that is particular to one kind of unit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.spans import Span

PLACES = (
    "hook_embed",
    "resid_pre",
    "heads",
    "z",
    "attn_out",
    "resid_mid",
    "mlp_in",
    "hidden",
    "neurons",
    "mlp_out",
    "resid_post",
)
"""The places in a block where units lie, in the order of a pass.

"heads" and "hidden" hold the model's own heads and neurons. An SAE can stand at any of the others. An SAE of the heads
or of the neurons, at "z" or "neurons", comes just after the units that it reads.
"""

FindUnits = Callable[[Anatomy, Sequence[int] | None], list[Units]]
"""Returns a kind's units, layer by layer, in the layers that a user named.

Given None for the layers, it returns the units of every layer that has the kind. It leaves out a layer that is known to
have none, or raises a `SpanError` for it.
"""


@dataclass(frozen=True, kw_only=True)
class UnitKind:
    """A kind of unit, such as heads or neurons."""

    name: str
    """What `units=` and the `kind` column of a table call the kind. Saved files hold this name."""
    noun: str
    """What a sentence calls one unit, such as "head". An "s" makes the plural."""
    description: str
    """A fuller name for one unit, such as "attention head", for files that other programs read."""
    label: str = "{noun} {layer}.{index}"
    """The template of one unit's short name."""
    node_label: str = "{layer}.{index}"
    """The template of what is written on a unit in the picture of a circuit. Its fields are a table's columns."""
    row_label: str = "MLP {layer}"
    """The template of the name of a layer's row, in the picture of a circuit."""
    is_drawn_round: bool = False
    """Whether that picture rounds a unit's box, as it does for the parts of an MLP and for latents."""
    place: str | None = None
    """Which of `PLACES` the units lie at. None for the input, and for an SAE's units, which each have their own."""

    # ---- Choosing the units

    find: FindUnits | None = None
    """Finds the units in a model. None if `units=` doesn't take the kind by its name."""
    comes_with: str | None = None
    """Another kind. Where `units=` names that kind, it means this one too."""
    overlaps: Mapping[str, str] = field(default_factory=dict)
    """The kinds that `units=` can't name together with this one, each with a clause that says why."""

    # ---- What can be done with them

    is_whole_layer: bool = False
    """Whether a layer has one unit, which is the whole of a tensor.

    A model has few such units, and removing one is too large a change for a gradient to predict. So activation
    patching measures all of them, and a random unit to compare with comes from another layer.
    """
    carries_everything: bool = False
    """Whether all that the model has computed so far passes through each layer's units.

    Removing the units of one layer then wipes out whatever was done to any earlier unit. So the kind goes with no
    other, and whatever removes many units at once is limited to one layer: see `UnitSet.require_no_bottlenecks`.
    """
    mixes_positions: bool = False
    """Whether a unit at one position reads other positions."""

    # ---- In one prompt's graph

    can_be_traced: bool = False
    """Whether `trace` takes the kind."""
    sublayer: Callable[[int], Span] | None = None
    """Given a layer, returns the span whose output the units are written to. None if they are such an output."""
    sae_places: tuple[str, ...] = ()
    """The `PLACES` at which an SAE describes the same computation. In a graph, its latents replace the units."""
