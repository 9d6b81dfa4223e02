"""Holding units, or the last position of the residual stream, at the values that they had in another pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.engine.edits import Edit
from lch_lens.errors import SpanError
from lch_lens.laws.law_trial import Edits
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.patching.units.unit_choice import unit_table
from lch_lens.patching.units.unit_set import UnitSet, UnitTable


def findable_units(anatomy: Anatomy, kind: str) -> list[Units]:
    """Return a kind's units in every layer where they can be found, since a user may have named just those layers."""
    with suppress(SpanError):
        return list(unit_table(anatomy, [kind], layers=None, by_position=False).groups)
    groups: list[Units] = []
    for layer in range(anatomy.n_layers):
        with suppress(SpanError):
            groups += unit_table(anatomy, [kind], [layer], by_position=False).groups
    return groups


def masking(units: UnitSet, mask: Float[Tensor, "#position #unit"], values: Mapping[Site, Tensor]) -> Edits:
    """Return the edits by which a patcher applies a mask, with the tensors of another pass as the baseline."""
    row_masks = mask.to(units.anatomy.activation_template.device).expand(1, -1, units.count)
    return units.edits(row_masks, [values.get(group.site) for group in units.groups])


def holding(anatomy: Anatomy, groups: Sequence[Units], values: Mapping[Site, Tensor]) -> Edits:
    """Return edits that give units their `values` from another pass. Units that it didn't reach are left out."""
    reached = [group for group in groups if group.site in values]
    if not reached:
        return []
    units = UnitTable(anatomy, reached, kinds=[], layers=None, by_position=False)
    return masking(units, torch.zeros(1, 1, device="cpu"), values)


def last_vector(tensor: Tensor) -> Float[Tensor, " entry"]:
    """Return the last vector of one example's tensor. That is the last position's, whichever axis the positions are."""
    return tensor.reshape(-1, tensor.shape[-1])[-1]


def holding_last_vector(site: Site, value: Tensor) -> Edit:
    """Return an edit that gives a site the `last_vector` of `value`, and leaves the other positions alone."""
    keep = value.new_ones(value.shape)
    last_vector(keep).zero_()
    return Edit(site, keep, baseline=value)
