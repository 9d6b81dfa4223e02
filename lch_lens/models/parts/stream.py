"""A block as edges see it: where it reads the residual stream, where it writes to it, and the norms on the way.

`engine/edges/wiring.py` fills these records in, by watching a pass.
"""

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
"""The three inputs by which a head reads the stream. An argument named `via` is an index into this."""


@dataclass(frozen=True)
class Projection:
    """Where a layer computes its queries, its keys or its values."""

    linear: Linear
    """The linear map that gives them. In a fused layer it gives the other two kinds as well."""
    columns: Int[Tensor, "head d_head"]
    """Each query head's entries of that map's output. Heads that share their keys and values have the same entries."""


def candidate_projections(linears: Sequence[Linear], heads: Units) -> Iterator[tuple[Projection, ...]]:
    """Yield every way to take an attention layer's linear maps as its (query, key, value) projections.

    There may be three maps in any order, or one fused map. Under grouped-query attention, each group of query heads
    shares one key and one value. The number of groups follows from the total width of the maps.
    """
    n_heads = heads.count
    total_width = sum(linear.map.shape[1] for linear in linears)
    n_groups, remainder = divmod(total_width - n_heads * heads.width, 2 * heads.width)
    if remainder or n_groups < 1 or n_heads % n_groups:
        return
    group_size = n_heads // n_groups
    head = torch.arange(n_heads, device="cpu")
    group = head // group_size

    def projection(linear: Linear, chunk: Int[Tensor, " head"]) -> Projection:
        """Return a projection in which each head has one chunk of the map's output. A chunk is one head wide."""
        return Projection(linear, chunk[:, None] * heads.width + torch.arange(heads.width, device="cpu"))

    if len(linears) == 1:
        # As in GPT-2: all the queries, then all the keys, then all the values.
        by_kind = (head, n_heads + group, n_heads + n_groups + group)
        # As in GPT-NeoX and Falcon: one group's queries, its key and its value, and then the next group's.
        group_start = group * (group_size + 2)
        by_group = (group_start + head % group_size, group_start + group_size, group_start + group_size + 1)
        for chunks in (by_kind, by_group):
            yield tuple(projection(linears[0], chunk) for chunk in chunks)
    elif len(linears) == 3:
        for query, key, value in permutations(linears):
            n_chunks = [linear.map.shape[1] // heads.width for linear in (query, key, value)]
            if n_chunks == [n_heads, n_groups, n_groups]:
                yield projection(query, head), projection(key, group), projection(value, group)


@dataclass(frozen=True)
class Norm:
    """What lies between the stream and an attention layer or an MLP, on either side. `Norm()` means nothing does."""

    modules: tuple[nn.Module, ...] = ()
    """In the order in which a pass calls them: a norm or a scale, and any hook point that follows it."""
    plain: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """Computes the same function, without running any hook."""

    def entry(self, layer_input: Site) -> Site:
        """Return where a layer reads the residual stream: this norm's input, or without a norm `layer_input`."""
        if not self.modules:
            return layer_input
        return Site(f"the norm before {layer_input.name}", self.modules[0], "input")

    def exit(self, layer_output: Site) -> Site:
        """Return what a layer adds to the residual stream: this norm's output site, or without one `layer_output`."""
        if not self.modules:
            return layer_output
        return Site(f"the norm after {layer_output.name}", self.modules[-1])


def points_after(block: nn.Module, part: Literal["attn", "mlp"]) -> tuple[nn.Module, ...]:
    """Return a `HookedTransformer` block's `hook_attn_out` or `hook_mlp_out`, which follows any norm on that output.

    The tuple is empty for a block that has no such hook point.
    """
    hook_point = block._modules.get(f"hook_{part}_out")
    return (hook_point,) if hook_point else ()


@dataclass(frozen=True)
class Block:
    """One layer's attention and MLP, with the norms around each."""

    module: nn.Module
    start: Site
    """The stream as it enters the block."""
    end: Site
    """The stream as it leaves the block."""
    attention: nn.Module
    attention_input: Site
    """The attention's input, after its norm."""
    attention_output: Site
    """The attention's output, before any norm."""
    attention_norm: Norm
    """Between the stream and the attention."""
    projections: tuple[Projection, ...]
    """Those of the queries, the keys and the values."""
    heads: Units
    after_attention: Norm
    """Between the attention and the stream, as in Gemma 2."""
    mlp: Mlp | None = None
    """None in a block that has only attention."""
    mlp_norm: Norm = Norm()
    """Between the stream and the MLP."""
    after_mlp: Norm = Norm()
    """Between the MLP and the stream."""
    is_parallel: bool = False
    """Whether the MLP reads the stream as it was before this layer's heads wrote to it."""

    @cached_property
    def group_size(self) -> int:
        """How many query heads share each key and value. It is 1 without grouped-query attention."""
        _, keys, _ = self.projections
        n_distinct_keys = len(keys.columns[:, 0].unique())
        return self.heads.count // n_distinct_keys

    @property
    def shares_its_norm(self) -> bool:
        """Whether one norm call feeds both attention and MLP, as in GPT-J, so edges must edit the MLP after it."""
        return bool(self.mlp_norm.modules) and self.mlp_norm.modules == self.attention_norm.modules

    def bias(self, template: Tensor) -> Float[Tensor, " #d_model"]:
        """Return the bias of the heads' output projection, or else zero, in the dtype and on the device of a tensor."""
        bias = self.heads.bias()
        return template.new_zeros(()) if bias is None else bias.to(template)

    # ---- Where the stream is read and written

    @cached_property
    def attention_entry(self) -> Site:
        """The site at which the attention reads the residual stream, before any norm."""
        return self.attention_norm.entry(self.attention_input)

    @cached_property
    def attention_written(self) -> Site:
        """The site of what the attention adds to the residual stream, after any norm."""
        return self.after_attention.exit(self.attention_output)

    @cached_property
    def mlp_entry(self) -> Site:
        """The site at which the MLP reads the residual stream, before any norm. On a bridge, that norm's `hook_in`."""
        assert self.mlp is not None
        bridge_points = _existing_points(self.mlp_norm.modules[0], "hook_in") if self.mlp_norm.modules else []
        return bridge_points[0] if bridge_points else self.mlp_norm.entry(self.mlp.start)

    @cached_property
    def mlp_written(self) -> Site:
        """The site of what the MLP adds to the residual stream, after any norm."""
        assert self.mlp is not None
        return self.after_mlp.exit(self.mlp.end)

    # ---- Where users may have put hooks, which a pass under edges must respect. Each list is in the order of a pass.

    @cached_property
    def stream_sites(self) -> list[Site]:
        """The residual stream's sites, where edges must respect users' hooks: start, any `hook_resid_mid`, and end."""
        return [self.start, *_existing_points(self.module, "hook_resid_mid"), self.end]

    @cached_property
    def attention_inputs(self) -> list[Site]:
        """Where a user's hook changes the input of queries, keys and values alike, which edges must respect."""
        return _without_repeats([Site("the attention", self.attention, "input"), self.attention_input])

    def projection_inputs(self, via: int) -> list[Site]:
        """Return where a user's hook could change the input of only the queries (0), the keys (1) or the values (2)."""
        return self._inputs_by_projection[via]

    @cached_property
    def _inputs_by_projection(self) -> list[list[Site]]:
        """The input sites of the query, key and value projections. They are made once, as sites compare by identity."""
        return [self._inputs_of(projection) for projection in self.projections]

    def _inputs_of(self, projection: Projection) -> list[Site]:
        """Return the sites at which a user's hook could change what a query, key or value projection reads."""
        output_module = projection.linear.site.module
        for component in self.attention.modules():
            if component._modules.get("hook_out") is output_module:  # A bridge's component around the linear layer.
                return [Site("a projection", component, "input"), *_existing_points(component, "hook_in")]
        if is_hook_point(output_module):  # A HookedTransformer multiplies by bare weights, whose input has no hook.
            return []
        return [Site("a projection", output_module, "input")]

    @cached_property
    def attention_outputs(self) -> list[Site]:
        """The sites where a user's hook changes the sum of the heads, before any norm, which edges must respect."""
        if self.heads.site.side == "input":  # On a plain model, the heads are the input of the projection's module.
            first_sites = [Site("the output projection", self.heads.site.module)]
        else:
            first_sites = _existing_points(self.attention, "o.hook_out") or [Site("the attention", self.attention)]
        return _without_repeats([*first_sites, self.attention_output])

    @cached_property
    def pattern_sites(self) -> list[Site]:
        """The hook points of the attention's scores and pattern, each `[batch, head, query, key]`, if it has them."""
        return _existing_points(self.attention, "hook_attn_scores", "hook_pattern")


def _existing_points(module: nn.Module, *paths: str) -> list[Site]:
    """Return the sites of the hook points at some paths inside a module. Paths that it lacks are left out."""
    submodules = dict(module.named_modules(remove_duplicate=False))
    return [Site(path, submodules[path]) for path in paths if path in submodules]


def _without_repeats(sites: Sequence[Site]) -> list[Site]:
    """Return one site for each side of each module, so that no hook is counted twice. Of two, the later is kept."""
    return list({(site.module, site.side): site for site in sites}.values())
