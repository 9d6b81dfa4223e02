"""Edits, as data. Ablating, patching, steering, moving a span's start and masking for a derivative are all one rule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lch_lens.engine.layout import Pos, TokenLayout
from lch_lens.models.sites import Site

Value = Tensor | Callable[[Tensor, TokenLayout], Tensor] | None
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

    @property
    def requires_grad(self) -> bool:
        """Whether any of its values does."""
        return any(
            isinstance(value, Tensor) and value.requires_grad for value in (self.keep, self.baseline, self.shift)
        )

    def applied(self, tensor: Tensor, layout: TokenLayout) -> Tensor:
        """Return the edited tensor."""

        def fitted(value: Value) -> Tensor | None:
            value = value(tensor, layout) if callable(value) else value
            while value is not None and 1 < value.ndim < tensor.ndim:
                value = value.unsqueeze(layout.axis or 1)
            return None if value is None else value.to(tensor.dtype).to(tensor.device)

        keep, baseline, shift = map(fitted, (self.keep, self.baseline, self.shift))
        if baseline is None:
            new = tensor if keep is None else tensor * keep
        else:
            new = baseline.expand_as(tensor).clone() if keep is None else torch.lerp(baseline, tensor, keep)
        new = new if shift is None else new + shift
        here = None if self.pos is None else layout.mask(tensor, layout.default(self.pos), "pos")
        return new if here is None else new.where(here, tensor)
