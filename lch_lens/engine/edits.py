"""Edits, as data. Ablating, patching, steering, moving a span's start and masking for a derivative are all one rule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.positions import Pos, TokenLayout
from lch_lens.models.parts.sites import Site


@dataclass(frozen=True)
class ByPosition:
    """A value for each position along an example's real tokens, those in a key-value cache included. The last also
    serves every later position."""

    values: Float[Tensor, "#batch position entry"]

    def at(self, positions: Int[Tensor, "#batch pos"]) -> Float[Tensor, "#batch pos entry"]:
        """Return the value of each token of a pass."""
        rows, (_, count, entries) = max(len(positions), len(self.values)), self.values.shape
        index = positions.to(self.values.device).clamp(0, count - 1)[..., None].expand(rows, -1, entries)
        return self.values.expand(rows, -1, -1).gather(1, index)


Value = Tensor | ByPosition | Callable[[Tensor, TokenLayout], Tensor] | None
"""A function makes the value from the live tensor, where it must follow that tensor's size or length."""


@dataclass(frozen=True)
class Edit:
    """At `pos`, a site's tensor `a` becomes ``baseline + keep (a − baseline) + shift``.

    Each value broadcasts to the tensor as users see it, and units are chosen through `keep`. A value with a row for
    each example may leave out the position axis. If one needs a gradient, the pass records a graph from there on.
    """

    site: Site
    keep: Value = None
    """Left out: one, or zero if there is a baseline, which then replaces the tensor."""
    baseline: Value = None
    """Left out: zero."""
    shift: Value = None
    pos: Pos = None
    first_position: int = 0
    """Positions before this one, counted as `ByPosition` counts them, are left as they are."""

    @property
    def requires_grad(self) -> bool:
        """Whether any of its values does."""
        values = (value.values if isinstance(value, ByPosition) else value for value in self._values)
        return any(isinstance(value, Tensor) and value.requires_grad for value in values)

    @property
    def _values(self) -> tuple[Value, Value, Value]:
        return self.keep, self.baseline, self.shift

    def applied(
        self, tensor: Tensor, layout: TokenLayout, positions: Callable[[], Int[Tensor, "#batch pos"]]
    ) -> Tensor:
        """Return the edited tensor. `positions` gives those of its tokens."""

        def fitted(value: Value) -> Tensor | None:
            if isinstance(value, ByPosition):
                value = value.values[:, 0] if layout.axis is None else value.at(positions())
            value = value(tensor, layout) if callable(value) else value
            while value is not None and 1 < value.ndim < tensor.ndim:
                value = value.unsqueeze(layout.axis or 1)
            return None if value is None else value.to(tensor.dtype).to(tensor.device)

        keep, baseline, shift = map(fitted, self._values)
        if baseline is None:
            new = tensor if keep is None else tensor * keep
        else:
            new = baseline.expand_as(tensor).clone() if keep is None else torch.lerp(baseline, tensor, keep)
        new = new if shift is None else new + shift
        if self.first_position and layout.axis is not None:
            new = new.where((positions() >= self.first_position)[..., None], tensor)
        here = None if self.pos is None else layout.mask(tensor, layout.default(self.pos), "pos")
        return new if here is None else new.where(here, tensor)
