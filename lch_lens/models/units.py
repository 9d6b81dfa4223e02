"""Units: the slices of a site's tensor that are scored, ablated and patched one by one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from einops import reduce, repeat
from jaxtyping import Float
from torch import Tensor

from lch_lens.models.sites import Site

HEADS = ("heads", "cross_heads")
KINDS = (*HEADS, "experts", "neurons")
"""In the order in which a block computes them. Cross heads are those by which a decoder reads its encoder. An expert is
a run of neurons."""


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

    def spread(self, values: Float[Tensor, "*rows unit"]) -> Float[Tensor, "*rows entry"]:
        """Return each unit's value at each of its entries."""
        return values if self.width == 1 else repeat(values, "... unit -> ... (unit width)", width=self.width)

    def summed(self, values: Float[Tensor, "*rows entry"]) -> Float[Tensor, "*rows unit"]:
        """Return the sum over each unit's entries."""
        return values if self.width == 1 else reduce(values, "... (unit width) -> ... unit", "sum", width=self.width)
