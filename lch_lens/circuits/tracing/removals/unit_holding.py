"""`HeldUnits`: holding a model's units at their unedited values, so that a change travels by direct paths alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lch_lens.engine.forward import ForwardPass
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import Projection


@dataclass(frozen=True)
class HeldUnits:
    """The edit that holds them, in passes of one prompt's variants. The first row that it sees must be unedited."""

    sites: Sequence[Site]
    """The sites of all units."""
    projections: Sequence[Projection]
    """Where some layers compute their queries, keys and values. A row can hold any two of the three."""
    vias: Sequence[int | None] = ()
    """For each row of the pass, which of those three is left free. None leaves all of them free."""
    unedited: dict[Site, Tensor] = field(default_factory=dict)
    """Each site's tensor in the unedited row. The first pass fills this in."""

    def without_values(self) -> HeldUnits:
        """Return the same edit for passes over other tokens, the first of which must begin with the unedited row."""
        return replace(self, unedited={})

    def for_rows(self, vias: Sequence[int | None]) -> HeldUnits:
        """Return the edit for one pass. It shares the unedited values with this one."""
        return replace(self, vias=vias)

    def install(self, forward: ForwardPass) -> None:
        """Tap every unit's site, and the projections if any row needs them."""
        for site in self.sites:
            forward.tap(site, self._hold, edits=True)
        for site in dict.fromkeys(projection.site for projection in self.projections):
            forward.tap(site, self._hold_other_inputs, edits=True)

    def _hold(self, site: Site, raw: Tensor) -> Tensor:
        """Return a site's tensor with the unedited row's values in every row."""
        by_row = raw.unflatten(0, (len(self.vias), -1))
        if site not in self.unedited:
            self.unedited[site] = by_row[:1].clone()
        return self.unedited[site].expand_as(by_row).clone().flatten(0, 1)

    def _hold_other_inputs(self, site: Site, raw: Tensor) -> Tensor:
        """Return a projection's output with each row's other two held. One map may compute all three."""
        live = site.view(raw)
        is_held = torch.zeros(len(self.vias), live.shape[-1], dtype=torch.bool, device="cpu")
        for projection in self.projections:
            if projection.site is site:
                rows = [row for row, via in enumerate(self.vias) if via not in (None, projection.via)]
                is_held[torch.tensor(rows, dtype=torch.long, device="cpu")[:, None], projection.columns.flatten()] = (
                    True
                )
        by_row = (len(self.vias), -1, live.shape[-1])
        held = site.view(self._hold(site, raw)).reshape(by_row)
        return held.where(is_held[:, None].to(live.device), live.reshape(by_row)).reshape(raw.shape)
