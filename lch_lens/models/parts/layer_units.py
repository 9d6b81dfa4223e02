"""Units: the slices of a site's tensor that are scored, ablated and patched one by one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from einops import reduce, repeat
from jaxtyping import Float
from torch import Tensor

from lch_lens.models.parts.sites import Site

HEADS = ("heads", "cross_heads")
KINDS = (*HEADS, "experts", "neurons")
"""In the order in which a block computes them. Cross heads are those by which a decoder reads its encoder. An expert is
a run of neurons."""


CODED = ("latents", "error")
"""An SAE's latents, and its reconstruction error, which is one unit."""
PLACES = ("resid_pre", "heads", "z", "attn_out", "resid_mid", "units", "neurons", "mlp_out", "resid_post")
"""Where an SAE can stand within a block, in order, among the block's own "heads" and other "units"."""


def stage_of(kind: str, layer: int, place: object = None) -> int:
    """Return a number that grows in the order in which a model computes its units."""
    name = place if kind in CODED else "heads" if kind in HEADS else "units"
    return layer * len(PLACES) + PLACES.index(name if name in PLACES else "mlp_out")


@dataclass(frozen=True)
class Units:
    """All the units of one kind in one layer. The site's last axis holds them in a row."""

    kind: str
    layer: int
    site: Site
    count: int
    width: int = 1
    """How many entries of the last axis belong to each unit."""
    writer: Callable[[], Float[Tensor, "entry d_model"]] | None = None
    """Returns the weight by which they write to the residual stream, if that is one matrix."""
    bias: Callable[[], Float[Tensor, " d_model"] | None] = lambda: None
    """For heads: returns what is added to that product."""
    coding: Any = None
    """For an SAE's latents and its error, the `Splice` by which they stand in for the site's tensor."""
    place: str | None = None
    """For those, the site's short name."""
    mark: str = ""
    """And what tells that SAE from others."""

    @property
    def key(self) -> str:
        """What files call them."""
        return f"{self.kind}.{self.layer}" + f".{self.place}.{self.mark}" * bool(self.coding)

    @property
    def read_at(self) -> list[Site]:
        """The sites from which their values follow."""
        return list(dict.fromkeys([*([self.coding.input, self.coding.edited_codes] if self.coding else []), self.site]))

    def values(self, seen: Mapping[Site, Tensor]) -> Float[Tensor, "*rows entry"]:
        """Return their values, given the tensors there."""
        return self.coding.values(seen)[self.kind] if self.coding else seen[self.site]

    def pulled(self, gradient: Tensor, seen: Mapping[Site, Tensor]) -> Float[Tensor, "*rows entry"]:
        """Return the gradient in their values, given that in the site's tensor."""
        return self.coding.pulled(gradient, seen) if self.kind == "latents" else gradient

    def pushed(self, change: Float[Tensor, "*rows entry"], seen: Mapping[Site, Tensor]) -> Tensor:
        """Return the change in the site's tensor, given that in their values."""
        return self.coding.pushed(change, seen) if self.kind == "latents" else change

    def spread(self, values: Float[Tensor, "*rows unit"]) -> Float[Tensor, "*rows entry"]:
        """Return each unit's value at each of its entries."""
        return values if self.width == 1 else repeat(values, "... unit -> ... (unit width)", width=self.width)

    def summed(self, values: Float[Tensor, "*rows entry"]) -> Float[Tensor, "*rows unit"]:
        """Return the sum over each unit's entries."""
        return values if self.width == 1 else reduce(values, "... (unit width) -> ... unit", "sum", width=self.width)
