"""Edits, as data. One rule covers them all: a tensor `a` becomes ``baseline + keep (a − baseline) + shift``.

Zero ablation is `keep=0`. Mean ablation and activation patching give a `baseline`. Steering, and moving a span's start,
give a `shift`. To differentiate with respect to a mask on units, `keep` is a tensor that needs a gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.engine.positions import Pos, TokenLayout
from lch_lens.engine.state.blending import lean_blend
from lch_lens.models.parts.sites import Site


@dataclass(frozen=True)
class ByPosition:
    """A value of an edit that differs from one token position to the next.

    Positions are counted along an example's real tokens, those in a key-value cache included. So the same value serves
    a padded batch, and each step of a generation.
    """

    values: Float[Tensor, "#batch position entry"]
    """The value at each position. The last one also serves every later position."""
    slots: Int[Tensor, " position"] | None = None
    """If many positions share a value: for each position, its index in `values`. Defaults to the position itself."""

    def at(self, positions: Int[Tensor, "#batch pos"]) -> Float[Tensor, "#batch pos entry"]:
        """Look up the value for each token of a pass, given each token's position."""
        n_examples = max(len(positions), len(self.values))
        _, n_positions, n_entries = self.values.shape
        positions = positions.to(self.values.device)
        if self.slots is not None:
            positions = self.slots[positions.clamp(0, len(self.slots) - 1)]
        positions = positions.clamp(0, n_positions - 1)
        index = positions[..., None].expand(n_examples, -1, n_entries)
        return self.values.expand(n_examples, -1, -1).gather(1, index)


@dataclass(frozen=True)
class Scattered:
    """A `keep` that has numbers of its own for a few units at a few positions, and one number everywhere else."""

    values: Float[Tensor, "#batch listed"]
    """The listed numbers."""
    positions: Int[Tensor, " listed"]
    """The position of each, on the CPU."""
    units: Int[Tensor, " listed"]
    """The unit of each, on the CPU."""
    rest: Float[Tensor, "#batch 1"]
    """The number everywhere else."""
    count: int
    """How many units there are."""
    width: int = 1
    """How many consecutive entries of the tensor belong to each unit."""

    def at(self, positions: Int[Tensor, "#batch pos"]) -> Float[Tensor, "#batch pos entry"]:
        """Return the numbers for each token of a pass, given each token's position."""
        listed_positions, slot_of_value = self.positions.unique(return_inverse=True)
        n_slots = len(listed_positions) + 1  # The last serves every position that isn't listed.
        slots = torch.full((max(listed_positions.tolist(), default=-1) + 2,), n_slots - 1, device="cpu")
        slots[listed_positions] = torch.arange(n_slots - 1, device="cpu")
        places = (slot_of_value * self.count + self.units).to(self.values.device)
        table = self.rest.expand(-1, n_slots * self.count).index_copy(1, places, self.values)
        by_unit = ByPosition(table.unflatten(1, (n_slots, self.count)), slots.to(table.device)).at(positions)
        return by_unit[..., None].expand(-1, -1, -1, self.width).flatten(2)


Value = Tensor | ByPosition | Scattered | Callable[[Tensor, TokenLayout], Tensor] | None
"""An edit's `keep`, `baseline` or `shift`. A function makes the value from the site's tensor, during the pass."""
GetPositions = Callable[[], Int[Tensor, "#batch pos"]]
"""Returns the position of each of a tensor's tokens. It is a function because most edits never need them."""
FirstPosition = int | Callable[[], Int[np.ndarray, "#batch 1"]]
"""The position at which an edit starts. A function gives each row's own, during the pass."""


@dataclass(frozen=True)
class Edit:
    """At `pos`, a site's tensor `a` becomes ``baseline + keep (a − baseline) + shift``.

    Each value broadcasts to the tensor as users see it. A value with a row for each example may leave out the position
    axis. If a value needs a gradient, the pass records an autograd graph from this site on.
    """

    site: Site
    keep: Value = None
    """The share of each entry that is kept, which is how units are chosen. Defaults to 1, or with a baseline to 0."""
    baseline: Value = None
    """What takes the place of the share that isn't kept. Defaults to zero."""
    shift: Value = None
    """What is added afterwards. Defaults to zero."""
    pos: Pos = None
    """The positions to edit, among each example's real tokens in this pass. Defaults to all."""
    first_position: FirstPosition = 0
    """Positions before this one, counted as `ByPosition` counts them, are left as they are."""

    @property
    def requires_grad(self) -> bool:
        """Whether `keep`, `baseline` or `shift` is a tensor that needs a gradient."""
        values = (self.keep, self.baseline, self.shift)
        tensors = (value.values if isinstance(value, ByPosition | Scattered) else value for value in values)
        return any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)

    def apply(self, tensor: Tensor, layout: TokenLayout, positions: GetPositions) -> Tensor:
        """Return the result of this edit on a site's tensor, which is itself left unchanged."""
        edited = self._blended(tensor, layout, positions)
        shift = _broadcastable(self.shift, tensor, layout, positions)
        if shift is not None:
            edited = edited + shift

        if self.first_position and layout.axis is not None:
            edited = edited.where(self._is_late_enough(positions())[..., None], tensor)
        if self.pos is None:
            return edited
        is_at_pos = layout.mask(tensor, layout.applicable_pos(self.pos), "pos")
        return edited if is_at_pos is None else edited.where(is_at_pos, tensor)

    def _is_late_enough(self, positions: Int[Tensor, "#batch pos"]) -> Bool[Tensor, "#batch pos"]:
        """Return which of a pass's tokens are at `first_position` or after it."""
        if callable(self.first_position):
            return positions >= torch.from_numpy(self.first_position()).to(positions.device, non_blocking=True)
        return positions >= self.first_position

    def varying_entries(
        self, tensor: Tensor, layout: TokenLayout, positions: GetPositions
    ) -> Bool[Tensor, "..."] | None:
        """Return where the result needs a gradient even if `tensor` is a constant zero; or None if anywhere might."""
        is_made_in_pass = any(map(callable, (self.keep, self.baseline, self.shift)))
        if is_made_in_pass or replace(self, keep=None).requires_grad:
            return None
        baseline = _broadcastable(self.baseline, tensor, layout, positions) if self.requires_grad else None
        return tensor.new_zeros((), dtype=torch.bool) if baseline is None else baseline != 0

    def _blended(self, tensor: Tensor, layout: TokenLayout, positions: GetPositions) -> Tensor:
        """Return ``baseline + keep (tensor − baseline)``. A mask by position isn't kept for the backward pass."""
        keep = self.keep
        baseline = _broadcastable(self.baseline, tensor, layout, positions)
        is_by_position = isinstance(keep, ByPosition | Scattered) and layout.axis == 1 and tensor.ndim == 3
        if is_by_position and baseline is not None and not baseline.requires_grad:
            assert isinstance(keep, ByPosition | Scattered)
            return lean_blend(tensor, partial(_looked_up, keep, positions(), tensor.dtype, tensor.device), baseline)
        return _blend(tensor, _broadcastable(keep, tensor, layout, positions), baseline)


def _looked_up(
    value: ByPosition | Scattered, positions: Int[Tensor, "#batch pos"], dtype: torch.dtype, device: torch.device
) -> Float[Tensor, "#batch pos entry"]:
    """Return a value at each token of a pass, in a site's dtype and on its device. It holds no tensor of the pass."""
    return value.at(positions).to(dtype).to(device)


def _broadcastable(value: Value, tensor: Tensor, layout: TokenLayout, positions: GetPositions) -> Tensor | None:
    """Turn one of an edit's values into a tensor that broadcasts to the site's, in its dtype and on its device."""
    if isinstance(value, ByPosition):
        value = value.values[:, 0] if layout.axis is None else value.at(positions())
    elif isinstance(value, Scattered):
        value = value.at(positions())
    elif callable(value):
        value = value(tensor, layout)
    if value is None:
        return None
    while 1 < value.ndim < tensor.ndim:  # The value has a row for each example, and lacks the position axis.
        value = value.unsqueeze(layout.axis or 1)
    return value.to(tensor.dtype).to(tensor.device)


def _blend(tensor: Tensor, keep: Tensor | None, baseline: Tensor | None) -> Tensor:
    """Return ``baseline + keep (tensor − baseline)``. No baseline is zero. No `keep` is 1, or with a baseline 0."""
    if baseline is None:
        return tensor if keep is None else tensor * keep
    if keep is None:
        return baseline.expand_as(tensor).clone()
    return torch.lerp(baseline, tensor, keep)
