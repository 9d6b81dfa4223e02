"""`SparseMask`: a mask that lists only the units at which it differs from all the others.

By position, a large model has about a billion units, of which a circuit has a few and a fit some thousands.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor


@dataclass(frozen=True)
class SparseMask:
    """One mask, or several along the leading axes of `values`, which all list the same units."""

    ids: Int[Tensor, " listed"]
    """The units that have a number of their own, on the CPU. None is listed twice."""
    values: Float[Tensor, "*masks listed_and_rest"]
    """The number of each listed unit, and last the number that all other units share. That one has no gradient."""

    @classmethod
    def of(cls, ids: Int[Tensor, " chosen"], *, inside: float, outside: float) -> SparseMask:
        """Return the mask that is `inside` at some units, and `outside` at all others."""
        ids = ids.unique()
        return cls(ids, torch.tensor([float(inside)] * len(ids) + [float(outside)], device="cpu"))

    @classmethod
    def keeping(cls, ids: Int[Tensor, " chosen"]) -> SparseMask:
        """Return the mask that keeps only some units, and puts all others at their baseline."""
        return cls.of(ids, inside=1, outside=0)

    @classmethod
    def removing(cls, ids: Int[Tensor, " chosen"]) -> SparseMask:
        """Return the mask that puts only some units at their baseline."""
        return cls.of(ids, inside=0, outside=1)

    def __getitem__(self, index: Any) -> SparseMask:
        """Index the leading axes, as those of dense masks would be."""
        return replace(self, values=self.values[index])

    @property
    def rest(self) -> Float[Tensor, "*masks 1"]:
        """The number of every unit that isn't listed."""
        return self.values[..., -1:].detach()

    def dense(self, count: int, *, by_position: bool, device: torch.device) -> Float[Tensor, "*masks #position unit"]:
        """Return a number for each of `count` units. By position, the last row serves every later position."""
        n_rows = int(self.ids.max()) // count + 2 if by_position and len(self.ids) else 1
        on_device = replace(self, values=self.values.to(device))
        rest = on_device.rest.expand(*self.values.shape[:-1], n_rows * count)
        return rest.index_copy(-1, self.ids.to(device), on_device.values[..., :-1]).unflatten(-1, (n_rows, count))


Masks = Tensor | SparseMask
"""Masks along some leading axes: a dense tensor that ends in `[#position, unit]`, or a `SparseMask`."""


def values_of(masks: Masks) -> Float[Tensor, "*masks_and_units"]:
    """Return the tensor that holds some masks' numbers. Its leading axes are the masks', whether sparse or dense."""
    return masks.values if isinstance(masks, SparseMask) else masks


def with_values(masks: Masks, values: Float[Tensor, "*masks_and_units"]) -> Masks:
    """Return masks of the same form as `masks`, with another tensor in place of `values_of(masks)`."""
    return replace(masks, values=values) if isinstance(masks, SparseMask) else values


def stack_masks(masks: Sequence[Masks]) -> Masks:
    """Put single masks, which are all sparse or all dense, along a new first axis, to run them in one pass."""
    sparse = [mask for mask in masks if isinstance(mask, SparseMask)]
    if not sparse:
        return torch.stack([values_of(mask) for mask in masks])
    assert len(sparse) == len(masks)
    ids = torch.cat([mask.ids for mask in sparse]).unique()
    values = torch.stack([mask.rest for mask in sparse]).repeat(1, len(ids) + 1)
    for row, mask in zip(values, sparse, strict=True):
        row[torch.searchsorted(ids, mask.ids)] = mask.values[:-1]
    return SparseMask(ids, values)
