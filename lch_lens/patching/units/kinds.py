"""From what a user names as `units=`, to the units of a patcher."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from torch import nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError, SpanError, check_choice
from lch_lens.latents.marks import are_among, are_nested, marks_in, without_mark
from lch_lens.models import Anatomy
from lch_lens.models.parts.experts import is_mixture
from lch_lens.models.parts.layer_units import CODED, KINDS, Units, stage_of
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.unit_set import UnitSet, UnitTable
from lch_lens.spans import Span, checked_layers


def units_of(
    anatomy: Anatomy, kinds: Any, layers: int | Iterable[int] | None, by_position: bool, example: Batch | None = None
) -> UnitSet:
    """Return the units of some kinds and layers. An `example` shows the size of the model's images."""
    listed = as_list(kinds)
    names = [kind for kind in listed if not isinstance(kind, nn.Module)]
    if "edges" not in names:
        own = unit_table(anatomy, names, layers, by_position) if names or not listed else None
        return own if own and len(names) == len(listed) else _with_saes(anatomy, saes_in(listed), own, by_position)
    if set(listed) != {"edges"} or layers is not None:
        raise CentroidError('Edges run through the whole model, so units="edges" takes no other kind, and no layers=.')
    return EdgeTable(anatomy, by_position, example)


def as_list(given: Any) -> list[Any]:
    """Return the one or several things that a user names as `units=` or `saes=`."""
    return list(given) if isinstance(given, list | tuple | set) else [given]


def saes_in(kinds: Any) -> list[nn.Module]:
    """Return the SAEs among what a user names as `units=`."""
    return [own for own in as_list(kinds) if isinstance(own, nn.Module)]


def given_saes(saes: Any) -> list[nn.Module]:
    """Return what a user names as `saes=`, as a list."""
    listed = [] if saes is None else as_list(saes)
    if len(saes_in(listed)) < len(listed):
        raise CentroidError("saes= takes an SAE, or a list of them. Open a saved one with lch.sae.load.")
    return listed


def marks_of(saes: Sequence[nn.Module]) -> list[str]:
    """Return the marks that some SAEs have now."""
    if not saes:
        return []
    from lch_lens.latents.dictionary import fingerprint, for_inference  # SAELens takes seconds to import.

    return [fingerprint(for_inference(sae)) for sae in saes]


def require_own_saes(table: pd.DataFrame, keys: Sequence[str], marks: Sequence[str], given: Sequence[str]) -> None:
    """Refuse other SAEs than those of a table's rows.

    Args:
        table: The rows.
        keys: Those of the units that the rows were chosen among. A circuit made by hand has none.
        marks: Those of the table's SAEs, for want of keys. They don't say which rows are whose.
        given: The marks of the SAEs to check.
    """
    places = table.reindex(columns=["kind", "layer", "site"]).drop_duplicates()
    if keys:
        used = {".".join(map(str, row)) for row in places.itertuples(index=False)}
        are_its_saes = are_among(marks_in(key for key in keys if without_mark(key) in used), given)
    else:
        are_its_saes = not places["kind"].isin(CODED).any() or are_nested(marks, given)
    if not are_its_saes:
        raise CentroidError(
            "These aren't the SAEs whose latents this table is of, or they have changed since it was made. Pass those "
            "as units=, as they were."
        )


def _with_saes(anatomy: Anatomy, saes: Sequence[nn.Module], others: UnitSet | None, by_position: bool) -> UnitTable:
    from lch_lens.latents.splice import Splice  # SAELens takes seconds to import.

    splices = [Splice(sae, anatomy) for sae in dict.fromkeys(saes)]
    if len({(own.latents.layer, own.latents.place) for own in splices}) < len(splices):
        raise CentroidError("Two of these SAEs stand in for the same tensor. Pass one of them at a time.")
    groups = [*(others.groups if others else ()), *(units for own in splices for units in (own.latents, own.error))]
    groups.sort(key=lambda units: stage_of(units.kind, units.layer, units.place))
    kinds = [*(others.kinds if others else ()), *CODED]
    return UnitTable(anatomy, groups, kinds, others.layers if others else None, by_position)


def with_tokens(anatomy: Anatomy, example: Batch, others: Sequence[Units]) -> UnitTable:
    """Return the input's tokens or patches, each as one unit, and then some others."""
    site = anatomy.locate(Span() if example.is_text else Span.blocks(0)).start
    width = run(anatomy, example.part(slice(0, 1)), {0: Activation(site, shape_only=True)})[0].tensor.shape[-1]
    groups = [Units("tokens", -1, site, 1, width), *others]
    return UnitTable(anatomy, groups, list(dict.fromkeys(own.kind for own in groups)), None, True)


def unit_table(anatomy: Anatomy, listed: list[Any], layers: int | Iterable[int] | None, by_position: bool) -> UnitTable:
    """Return the neurons, heads or experts of some layers, in the order in which the model computes them."""
    for kind in listed or [None]:
        check_choice("Each of units= that is no SAE", kind, (*KINDS, "edges"))
    if {"experts", "neurons"} <= set(listed):
        raise CentroidError('An expert is made of neurons, so units= takes "experts" or "neurons", not both.')
    named = None if layers is None else checked_layers(layers, anatomy.n_layers)
    chosen = range(anatomy.n_layers) if named is None else named
    # Some models with experts begin with a few ordinary MLPs.
    mixed = [layer for layer in anatomy.mlp_layers() if "experts" in listed and is_mixture(anatomy.mlp(layer))]
    skipped = {("experts", layer) for layer in chosen if mixed and named is None and layer not in mixed}
    # A decoder's heads include those that read the encoder.
    kinds = [kind for kind in KINDS if kind in listed or (kind == "cross_heads" and "heads" in listed)]
    skipped |= {("cross_heads", layer) for layer in chosen if not anatomy.is_in_decoder(layer)}
    if "heads" in listed and named is None:  # A hybrid model mixes positions otherwise in some layers.
        headless = {("heads", layer) for layer in chosen if not anatomy.has_attention(layer)}
        skipped |= headless if len(headless) < len(chosen) else set()
    groups = [anatomy.units(kind, layer) for layer in chosen for kind in kinds if (kind, layer) not in skipped]
    if not groups:
        raise SpanError(f"There are no units here: layers is empty, or {type(anatomy.model).__name__} has no layers.")
    return UnitTable(anatomy, groups, [kind for kind in KINDS if kind in listed], named, by_position)
