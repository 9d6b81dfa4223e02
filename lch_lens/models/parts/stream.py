"""The residual stream as a graph: what writes to it, and what reads it. `engine/edges/wiring.py` finds these."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.models.hook_inspection import is_hook_point
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import Mlp
from lch_lens.models.parts.mlp_layouts import Linear
from lch_lens.models.parts.sites import Site

VIAS = ("query", "key", "value")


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
class Norm:
    """What lies between the stream and a layer, on the way in or on the way out. That may be nothing."""

    modules: tuple[nn.Module, ...] = ()
    """As the pass calls them: a norm or a scale, and any hook point that follows it."""
    plain: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """The same function without its hooks."""


def points_after(block: nn.Module, part: Literal["attn", "mlp"]) -> tuple[nn.Module, ...]:
    """Return the hook point that a `HookedTransformer` has after the norm on a part's output."""
    return tuple(filter(None, [block._modules.get(f"hook_{part}_out")]))


def _entry(norm: Norm, after: Site) -> Site:
    return Site(f"the norm before {after.name}", norm.modules[0], "input") if norm.modules else after


def _written(norm: Norm, before: Site) -> Site:
    return Site(f"the norm after {before.name}", norm.modules[-1]) if norm.modules else before


def _points(module: nn.Module, *paths: str) -> list[Site]:
    """Return those of some hook points that a module has."""
    parts = dict(module.named_modules(remove_duplicate=False))
    return [Site(path, parts[path]) for path in paths if path in parts]


@dataclass(frozen=True)
class Block:
    """One layer's attention and MLP, with the norms around each."""

    module: nn.Module
    start: Site
    end: Site
    attention: nn.Module
    attention_input: Site
    """After its norm."""
    attention_output: Site
    """Before any norm."""
    attention_norm: Norm
    projections: tuple[Projection, ...]
    heads: Units
    after_attention: Norm
    mlp: Mlp | None = None
    mlp_norm: Norm = Norm()
    after_mlp: Norm = Norm()
    is_parallel: bool = False
    """Whether the MLP reads the stream as it was before this layer's heads."""

    @cached_property
    def group_size(self) -> int:
        """How many heads share each key and value."""
        return self.heads.count // len(self.projections[1].columns[:, 0].unique())

    @property
    def shares_its_norm(self) -> bool:
        """Whether one call of one norm feeds both the attention and the MLP."""
        return bool(self.mlp_norm.modules) and self.mlp_norm.modules == self.attention_norm.modules

    def bias(self, like: Tensor) -> Float[Tensor, " d_model"]:
        """Return that of the heads' output projection."""
        bias = self.heads.bias()
        return like.new_zeros(()) if bias is None else bias.to(like)

    # ---- Where the stream is read and written

    @cached_property
    def attention_entry(self) -> Site:
        """Where the attention takes the stream."""
        return _entry(self.attention_norm, self.attention_input)

    @cached_property
    def attention_written(self) -> Site:
        """Where its output is what the stream gets."""
        return _written(self.after_attention, self.attention_output)

    @cached_property
    def mlp_entry(self) -> Site:
        """Where the MLP takes the stream. On a bridge, that is its norm's first hook point."""
        assert self.mlp is not None
        points = _points(self.mlp_norm.modules[0], "hook_in") if self.mlp_norm.modules else []
        return points[0] if points else _entry(self.mlp_norm, self.mlp.start)

    @cached_property
    def mlp_written(self) -> Site:
        """Where its output is what the stream gets."""
        assert self.mlp is not None
        return _written(self.after_mlp, self.mlp.end)

    # ---- Where else users put hooks, each in the order of a pass

    @cached_property
    def stream_sites(self) -> list[Site]:
        """On the stream itself."""
        return [self.start, *_points(self.module, "hook_resid_mid"), self.end]

    @cached_property
    def attention_inputs(self) -> list[Site]:
        """Between the norm and the projections."""
        return _distinct([Site("the attention", self.attention, "input"), self.attention_input])

    def projection_inputs(self, via: int) -> list[Site]:
        """At the input of the queries', the keys' or the values' own layer."""
        return self._projection_inputs[via]

    @cached_property
    def _projection_inputs(self) -> list[list[Site]]:
        def inputs_of(output: nn.Module) -> list[Site]:
            bridges = [part for part in self.attention.modules() if part._modules.get("hook_out") is output]
            if bridges:
                return [Site("a projection", bridges[0], "input"), *_points(bridges[0], "hook_in")]
            return [] if is_hook_point(output) else [Site("a projection", output, "input")]

        return [inputs_of(projection.linear.site.module) for projection in self.projections]

    @cached_property
    def attention_outputs(self) -> list[Site]:
        """Between the output projection and any norm."""
        if self.heads.site.side == "input":
            earlier = [Site("the output projection", self.heads.site.module)]
        else:
            earlier = _points(self.attention, "o.hook_out") or [Site("the attention", self.attention)]
        return _distinct([*earlier, self.attention_output])

    @cached_property
    def pattern_sites(self) -> list[Site]:
        """Those of `[batch, head, query, key]`."""
        return _points(self.attention, "hook_attn_scores", "hook_pattern")


def _distinct(sites: Sequence[Site]) -> list[Site]:
    return list({(site.module, site.side): site for site in sites}.values())
