"""Units: the slices of a site's tensor that are scored, ablated and patched one by one, such as heads and neurons."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from einops import reduce, repeat
from jaxtyping import Float
from torch import Tensor

from lch_lens.models.parts.sites import Site, SiteRange

HEADS = ("heads", "cross_heads")
"""The kinds of attention head. Cross heads are the ones by which a decoder reads its encoder."""
SAE_KINDS = ("latents", "error")
"""The kinds of unit that an SAE adds: its latents, and its reconstruction error, which is one unit."""
ONE_HEAD = "_head"
"""In the place of an SAE of one head, this and the head's index follow "z"."""


def whole_place(place: object) -> str:
    """Return an SAE's place without any head's index: "z" for "z_head3"."""
    return str(place).partition(ONE_HEAD)[0]


@dataclass(frozen=True)
class Units:
    """The units of one kind in one layer that share a site. Most layers have one such group of each kind.

    Their values lie side by side on a last axis, with `width` entries for each unit. For a model's heads and neurons,
    the values are the site's tensor itself. An SAE's latents and error are computed from the model's tensors.
    """

    kind: str
    """What they are, such as "heads", "neurons" or "latents"."""
    layer: int
    """The number of their block."""
    site: Site
    """Where they are edited."""
    count: int
    width: int = 1
    """How many entries belong to each unit: 1 for a neuron, and `d_head` for a head."""
    writer: Callable[[], Float[Tensor, "entry d_model"]] | None = None
    """Returns the weight by which they write to the residual stream. None unless that is one readable matrix."""
    bias: Callable[[], Float[Tensor, " d_model"] | None] = lambda: None
    """For heads: returns the bias of their output projection, if it has one."""
    slope: Callable[[Float[Tensor, " unit"], int], Float[Tensor, " d_model"]] | None = None
    """For a mixture's neurons: given their values at a token, returns the derivative of the MLP's output in one."""
    coding: Any = None
    """For an SAE's units: the `Splice` that encodes and decodes the site's tensor. That class is in `latents/`, which
    `models/` may not import."""
    place: str | None = None
    """For an SAE's units: the short name of the tensor that the SAE is spliced into, such as "resid_post"."""
    mark: str = ""
    """For an SAE's units: a short fingerprint that tells the SAE from others at the same place."""
    first: int = 0
    """The index of the first of them among their layer's units of this kind. It is 0 unless that has several groups."""
    mixer: SiteRange | None = None
    """For heads: the ends of the module that they belong to, unless those are the ends of their layer's `Span.attn`."""
    has_pattern: bool = True
    """For heads: whether they are softmax attention's, and so have an attention pattern."""
    is_after_mlp: bool = False
    """For heads: whether a pass computes them after their layer's MLP."""

    @property
    def key(self) -> str:
        """The name under which saved files hold these units, such as "heads.3". An SAE's key also names the SAE."""
        if self.coding:
            return f"{self.kind}.{self.layer}.{self.place}.{self.mark}"
        if self.first:
            return f"{self.kind}.{self.layer}.{self.first}"
        return f"{self.kind}.{self.layer}"

    @property
    def indices(self) -> range:
        """The numbers by which tables know these units within their layer."""
        return range(self.first, self.first + self.count)

    @property
    def read_at(self) -> list[Site]:
        """The sites that a pass must read, so that `values` can be computed afterwards."""
        if not self.coding:
            return [self.site]
        # Most SAEs read the very site that they write, which is then listed once.
        return list(
            dict.fromkeys([self.coding.input, self.coding.edited_codes, *self.coding.coverage_sites, self.site])
        )

    def values(self, seen: Mapping[Site, Tensor]) -> Float[Tensor, "*rows entry"]:
        """Return the units' activations, given the tensors that a pass had at the sites of `read_at`."""
        if self.coding:
            return self.coding.values(seen)[self.kind]
        return seen[self.site]

    def gradient_in_values(self, gradient: Tensor, seen: Mapping[Site, Tensor]) -> Float[Tensor, "*rows entry"]:
        """Turn a gradient with respect to the site's tensor into one with respect to the units' values.

        The two differ only for an SAE, which has a decoder and may leave tokens out. `seen` is a pass's tensors.
        """
        if self.kind == "latents":
            return self.coding.gradient_in_latents(gradient, seen)
        return self.coding.where_covered(gradient, seen) if self.coding else gradient

    def change_at_site(self, change: Float[Tensor, "*rows entry"], seen: Mapping[Site, Tensor]) -> Tensor:
        """Turn a change in the units' values into the change that it makes in the site's tensor.

        The two differ only for an SAE, which has a decoder and may leave tokens out. `seen` is a pass's tensors.
        """
        if self.kind == "latents":
            return self.coding.decode_change(change, seen)
        return self.coding.where_covered(change, seen) if self.coding else change

    def repeat_over_entries(self, values: Float[Tensor, "*rows unit"]) -> Float[Tensor, "*rows entry"]:
        """Repeat one number for each unit, such as a mask, over that unit's entries, such as a head's `d_head`."""
        if self.width == 1:
            return values
        return repeat(values, "... unit -> ... (unit width)", width=self.width)

    def sum_over_entries(self, values: Float[Tensor, "*rows entry"]) -> Float[Tensor, "*rows unit"]:
        """Sum over each unit's entries, as when the effects of a head's entries make the head's effect."""
        if self.width == 1:
            return values
        return reduce(values, "... (unit width) -> ... unit", "sum", width=self.width)
