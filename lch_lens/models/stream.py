"""The residual stream as a graph: what writes to it, and what reads it. `engine/wiring.py` finds these on a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.models.mlp import Linear, Mlp
from lch_lens.models.sites import Site
from lch_lens.models.units import Units

VIAS = ("query", "key", "value")
Norm = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Projection:
    """Where a layer's queries, its keys or its values are."""

    linear: Linear
    columns: Int[Tensor, "head d_head"]
    """Each query head's entries of the linear map's output. Heads that share their keys and values have the same."""


def candidate_projections(linears: Sequence[Linear], heads: Units) -> Iterator[tuple[Projection, ...]]:
    """Yield every way to take three linear maps, or one that is fused, as those of queries, keys and values."""
    n, width, sizes = heads.count, heads.width, [linear.map.shape[1] for linear in linears]
    n_shared, rest = divmod(sum(sizes) - n * width, 2 * width)
    if rest or n_shared < 1 or n % n_shared:
        return
    own, size = torch.arange(n, device="cpu"), n // n_shared
    shared = own // size

    def projections(maps: Sequence[Linear], *slots: Tensor) -> tuple[Projection, ...]:
        entries = torch.arange(width, device="cpu")
        return tuple(Projection(m, slot[:, None] * width + entries) for m, slot in zip(maps, slots, strict=True))

    if len(linears) == 1:  # One kind after another, or each key's queries beside it.
        yield projections([*linears] * 3, own, n + shared, n + n_shared + shared)
        first = shared * (size + 2)
        yield projections([*linears] * 3, first + own % size, first + size, first + size + 1)
    for order in permutations(linears) if len(linears) == 3 else ():
        if [linear.map.shape[1] // width for linear in order] == [n, n_shared, n_shared]:
            yield projections(order, own, shared, shared)


@dataclass(frozen=True)
class Block:
    """One layer's attention and MLP, with the norms around each. Any norm may be the identity."""

    start: Site
    end: Site
    attention: nn.Module
    attention_input: Site
    """After its norm."""
    attention_norm: Norm
    projections: tuple[Projection, ...]
    heads: Units
    after_attention: tuple[Norm, Float[Tensor, " d_model"]] | None
    """A norm or a scale between the heads and the stream, and its gain."""
    mlp: Mlp | None
    mlp_norm: Norm
    after_mlp: Norm
    is_parallel: bool
    """Whether the MLP reads the stream as it was before this layer's heads."""

    @property
    def group_size(self) -> int:
        """How many heads share each key and value."""
        return self.heads.count // len(self.projections[1].columns[:, 0].unique())

    def head_outputs(self, z: Float[Tensor, "token entry"]) -> Float[Tensor, "token head d_model"]:
        """Return what each head adds to the stream. Under a norm, that is its share at the scale of the heads' sum.
        The output bias is no head's."""
        assert self.heads.writer is not None
        weight = rearrange(self.heads.writer().detach(), "(head d) model -> head d model", head=self.heads.count)
        each = torch.bmm(rearrange(z, "token (head d) -> head token d", head=len(weight)), weight.to(z)).transpose(0, 1)
        if self.after_attention is None:
            return each
        return (each.transpose(0, 1) * self.scale(each.sum(dim=1) + self.bias)).transpose(0, 1)

    def scale(self, total: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"] | int:
        """Return what the norm after the heads multiplies their sum by."""
        if self.after_attention is None:
            return 1
        norm, gain = self.after_attention
        scaled, normed = total.to(gain) * gain, norm(total[None])[0].to(gain)
        along, length = (einsum(each, scaled, "token d, token d -> token") for each in (normed, scaled))
        return (gain * (along / length.clamp(min=1e-30))[:, None]).to(total)

    @property
    def bias(self) -> Float[Tensor, " d_model"] | int:
        """That of the heads' output projection."""
        bias = self.heads.bias()
        return 0 if bias is None else bias.detach()
