"""Edits, as data. Ablating, patching, steering, moving a span's start and masking for a derivative are all one rule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lch_lens.engine.layout import Pos, TokenLayout
from lch_lens.models.sites import Site


@dataclass(frozen=True)
class Edit:
    """At `pos`, a site's tensor `a` becomes ``baseline + keep (a − baseline) + shift``.

    Each value broadcasts to the tensor as users see it, and units are chosen through `keep`. A value with a row for
    each example may leave out the position axis. If one needs a gradient, the pass records a graph from there on.
    """

    site: Site
    keep: Tensor | None = None
    """Left out: one, or zero if there is a baseline, which then replaces the tensor."""
    baseline: Tensor | Callable[[Tensor, TokenLayout], Tensor] | None = None
    """Left out: zero. A function makes it from the live tensor, as noise in proportion to that must be."""
    shift: Tensor | None = None
    pos: Pos = None

    @property
    def requires_grad(self) -> bool:
        """Whether any of its values does."""
        return any(
            isinstance(value, Tensor) and value.requires_grad for value in (self.keep, self.baseline, self.shift)
        )

    def applied(self, tensor: Tensor, layout: TokenLayout) -> Tensor:
        """Return the edited tensor."""

        def fitted(value: Tensor) -> Tensor:
            while 1 < value.ndim < tensor.ndim:
                value = value.unsqueeze(layout.axis or 1)
            return value.to(tensor)

        baseline = self.baseline(tensor, layout) if callable(self.baseline) else self.baseline
        if baseline is None:
            new = tensor if self.keep is None else tensor * fitted(self.keep)
        elif self.keep is None:
            new = fitted(baseline).expand_as(tensor).clone()
        else:
            new = torch.lerp(fitted(baseline), tensor, fitted(self.keep))
        new = new if self.shift is None else new + fitted(self.shift)
        here = None if self.pos is None else layout.mask(tensor, layout.default(self.pos), "pos")
        return new if here is None else new.where(here, tensor)
