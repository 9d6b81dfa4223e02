"""From what a user passes as `units=`, `layers=` and `saes=`, to a `UnitSet`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

import pandas as pd
from torch import nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.flow.token_lookups import other_lookups
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError, SpanError, check_choice
from lch_lens.latents.marks import are_among, are_nested, marks_in, without_mark
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import SAE_KINDS, Units
from lch_lens.patching.kinds import KINDS, SELECTABLE_KINDS, stage_of
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.unit_set import UnitSet, UnitTable
from lch_lens.spans import Span, checked_layers

UnitChoice = str | nn.Module | Sequence[str | nn.Module]
"""What `units=` takes: the name of a kind, an SAE, or a list of those."""


def units_of(
    anatomy: Anatomy,
    kinds: UnitChoice,
    layers: int | Iterable[int] | None,
    by_position: bool,
    example: Batch | None = None,
) -> UnitSet:
    """Return the units that a user chose, or refuse a choice that has no meaning.

    Args:
        kinds: The user's `units=`.
        layers: The user's `layers=`, or None for all. An SAE's units are taken whichever layer it is in.
        by_position: Whether a unit at each position counts as a unit of its own.
        example: For a model of images, an input of the size that it will be given. Edges are found by running one.
    """
    choices = as_list(kinds)
    saes = saes_in(choices)
    names = names_in(choices)
    if "edges" in names:
        if set(choices) != {"edges"} or layers is not None:
            raise CentroidError(
                'Edges run through the whole model, so units="edges" takes no other kind, and no layers=.'
            )
        return EdgeTable(anatomy, by_position, example)
    if not saes:
        return unit_table(anatomy, names, layers, by_position)
    if not names:
        return _with_saes(UnitTable(anatomy, [], [], None, by_position), saes)
    table = unit_table(anatomy, names, layers, by_position)
    _refuse_overlaps([*names, "latents"])
    return _with_saes(table, saes)


def unit_table(
    anatomy: Anatomy, names: Sequence[str], layers: int | Iterable[int] | None, by_position: bool
) -> UnitTable:
    """Return the model's own units of some kinds and layers, in the order in which the model computes them."""
    names_to_check: Sequence[str | None] = names or [None]  # An empty list is refused as None is.
    for name in names_to_check:
        check_choice("Each of units= that is no SAE", name, (*SELECTABLE_KINDS, "edges"))
    _refuse_overlaps(names)
    chosen_layers = None if layers is None else checked_layers(layers, anatomy.n_layers)

    groups: list[Units] = []
    for kind in KINDS.values():
        if kind.find is not None and (kind.name in names or kind.comes_with in names):
            groups += kind.find(anatomy, chosen_layers)
    if not (anatomy.n_layers if chosen_layers is None else chosen_layers):
        raise SpanError(f"There are no units here: layers is empty, or {type(anatomy.model).__name__} has no layers.")
    kinds = " or ".join(names)
    empty_layers = set(chosen_layers or ()) - {group.layer for group in groups}
    if empty_layers:
        raise SpanError(f"Layer {min(empty_layers)} has no {kinds}. Name other layers, or other units.")
    if not groups:
        raise SpanError(f"No layer of {type(anatomy.model).__name__} has {kinds}. Name other units.")
    ordered_names = [name for name in SELECTABLE_KINDS if name in names]
    return UnitTable(anatomy, _in_order_of_the_pass(groups), ordered_names, chosen_layers, by_position)


def _refuse_overlaps(names: Sequence[str]) -> None:
    """Refuse two kinds of which one contains the other, since an effect would then be counted in both."""
    for name in names:
        if KINDS[name].carries_everything and set(names) != {name}:
            raise CentroidError(
                f'What every other unit writes is part of "{name}", so units= takes no other kind and no SAE with it. '
                "Make a call for each."
            )
        for other, cause in KINDS[name].overlaps.items():
            if other in names:
                raise CentroidError(f'{cause}, so units= takes "{name}" or "{other}", not both.')


def _in_order_of_the_pass(groups: Iterable[Units]) -> list[Units]:
    """Sort groups by when the model computes them. Groups at one place keep their order."""

    def stage(group: Units) -> float:
        if group.is_after_mlp:
            return stage_of("mlps", group.layer) + 0.5
        return stage_of(group.kind, group.layer, group.place)

    return sorted(groups, key=stage)


def _with_saes(table: UnitTable, saes: Sequence[nn.Module]) -> UnitTable:
    """Return a table's units together with each SAE's latents and error."""
    from lch_lens.latents.splice import Splice  # SAELens takes seconds to import.

    splices = [Splice(sae, table.anatomy) for sae in dict.fromkeys(saes)]
    if any(_share_a_tensor(first.latents, second.latents) for first, second in combinations(splices, 2)):
        raise CentroidError("Two of these SAEs stand in for the same tensor. Pass one of them at a time.")
    groups = list(table.groups)
    for splice in splices:
        groups += [splice.latents, splice.error]
    kinds = [*table.kinds, *SAE_KINDS]
    return UnitTable(table.anatomy, _in_order_of_the_pass(groups), kinds, table.layers, table.by_position)


def _share_a_tensor(first: Units, second: Units) -> bool:
    """Return whether two SAEs' latents stand in for any of the same values. Those of two different heads don't."""
    if (first.layer, first.place) == (second.layer, second.place):
        return True
    are_of_one_head_each = first.site.entries is not None and second.site.entries is not None
    return (first.site.module, first.site.side) == (second.site.module, second.site.side) and not are_of_one_head_each


def without_groups(units: UnitSet, keys: Iterable[str]) -> UnitSet:
    """Return some units but for the groups with these keys, which then run as usual. An SAE's mark doesn't count."""
    left_out = {without_mark(key) for key in keys}
    groups = [group for group in units.groups if without_mark(group.key) not in left_out]
    if len(groups) == len(units.groups):
        return units
    assert isinstance(units, UnitTable)
    if not groups:
        raise CentroidError("All these units come after the target that the circuit was found for. Name earlier ones.")
    layers = sorted({group.layer for group in groups if not group.coding}) or units.layers
    return UnitTable(units.anatomy, groups, units.kinds, layers, units.by_position)


def require_traceable(kinds: UnitChoice) -> None:
    """Refuse a user's `units=` if it names a kind that can't be a node of one prompt's graph."""
    traceable = [name for name, kind in KINDS.items() if kind.can_be_traced]
    choices = ", ".join(f'"{name}"' for name in traceable)
    for name in names_in(kinds):
        if name in SELECTABLE_KINDS and KINDS[name].carries_everything:
            raise CentroidError(
                f"A graph's edges run through \"{name}\", so that can't be its nodes. For the effect at each layer and "
                f'token, use effects(model, task, "{name}", by_position=True, method="exact").'
            )
        if name not in traceable:
            raise CentroidError(f"A graph's nodes are {choices} or SAEs' latents, not {name!r}.")


def with_tokens(anatomy: Anatomy, example: Batch, others: Sequence[Units]) -> UnitTable:
    """Return a table, by position, of the input's tokens and then some other groups, as one prompt's graph has them.

    A token's value is its embedding. Any further lookup, such as an embedding for each layer, is a group of its own
    that the first one's mask applies to. For an image, each patch counts as a token, as it enters the first block.
    """
    if example.is_text:
        sites = [anatomy.locate(Span()).start, *other_lookups(anatomy)]
    else:
        sites = [anatomy.locate(Span.blocks(0)).start]
    vectors = run(anatomy, example.part(slice(0, 1)), {site: Activation(site, shape_only=True) for site in sites})
    widths = [vectors[site].tensor.shape[-1] for site in sites]
    groups = [Units("tokens", -1, site, 1, widths[number], first=number) for number, site in enumerate(sites)]
    groups += others
    kinds = list(dict.fromkeys(group.kind for group in groups))
    return UnitTable(anatomy, groups, kinds, layers=None, by_position=True)


def as_list(argument: Any) -> list[Any]:
    """Return a user's `units=` or `saes=` as a list, whether it names one item or several."""
    return list(argument) if isinstance(argument, list | tuple | set) else [argument]


def names_in(kinds: UnitChoice) -> list[str]:
    """Return all but the SAEs in a user's `units=`. These should be the names of kinds, but aren't checked here."""
    return [choice for choice in as_list(kinds) if not isinstance(choice, nn.Module)]


def saes_in(kinds: UnitChoice | None) -> list[nn.Module]:
    """Return the SAEs in a user's `units=`."""
    return [choice for choice in as_list(kinds) if isinstance(choice, nn.Module)]


def given_saes(saes: nn.Module | Sequence[nn.Module] | None) -> list[nn.Module]:
    """Return a user's `saes=` as a list, and refuse anything in it that is no SAE."""
    items = [] if saes is None else as_list(saes)
    if not all(isinstance(item, nn.Module) for item in items):
        raise CentroidError("saes= takes an SAE, or a list of them. Open a saved one with lch.sae.load.")
    return items


def marks_of(saes: Sequence[nn.Module]) -> list[str]:
    """Return each SAE's mark, a fingerprint of the weights that it has now. `latents/marks.py` compares marks."""
    if not saes:
        return []
    from lch_lens.latents.dictionary import fingerprint, for_inference  # SAELens takes seconds to import.

    return [fingerprint(for_inference(sae)) for sae in saes]


def require_own_saes(
    table: pd.DataFrame, keys: Sequence[str], table_marks: Sequence[str], passed_marks: Sequence[str]
) -> None:
    """Refuse passed SAEs other than the ones that a table of units was made with, where an index is another feature.

    Args:
        keys: The keys of the groups that the rows were chosen from, which say which SAE was where. A circuit that
            was made by hand has none.
        table_marks: The marks of the table's SAEs. They don't say which rows are whose, so they serve only if there
            are no keys.
        passed_marks: The marks of the SAEs that the user passed.
    """
    groups = table.reindex(columns=["kind", "layer", "site"]).drop_duplicates()
    if keys:
        used_keys = {f"{kind}.{layer}.{site}" for kind, layer, site in groups.itertuples(index=False)}
        used_marks = marks_in(key for key in keys if without_mark(key) in used_keys)
        are_the_same = are_among(used_marks, passed_marks)
    else:
        has_sae_units = groups["kind"].isin(SAE_KINDS).any()
        are_the_same = not has_sae_units or are_nested(table_marks, passed_marks)
    if not are_the_same:
        raise CentroidError(
            "These aren't the SAEs whose latents this table is of, or they have changed since it was made. Pass those "
            "as units=, as they were."
        )
