"""A block as edges see it: where it reads the residual stream, where it writes to it, and the norms on the way.

`engine/edges/wiring.py` fills these records in, by watching a pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.models.hook_inspection import is_hook_point
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import Mlp
from lch_lens.models.parts.mlp_layouts import Linear
from lch_lens.models.parts.sites import Site

VIAS = ("query", "key", "value")
"""The three inputs by which a head reads the stream. An argument named `via` is an index into this."""
QUERY, KEY, VALUE = range(len(VIAS))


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


@dataclass(frozen=True)
class InnerNorm:
    """A norm inside an attention layer, on the first entries of a linear map's output."""

    linear: Linear
    """The map that it follows."""
    site: Site
    """The norm's output, with one vector for each token."""
    plain: Callable[[Tensor], Tensor]
    """Computes the norm, without running any hook."""
    width: int
    """How many entries it normalises together."""


@dataclass(frozen=True, eq=False)
class Projection:
    """Where a layer computes its queries, its keys or its values. Latent attention has two for its keys.

    From its `site` on, a head's entries affect no other head, but for those that share the very same entries.
    """

    via: int
    linear: Linear
    """The last linear map on the way. In a fused layer it gives the other two kinds as well."""
    columns: Int[Tensor, "head d_head"]
    """Each query head's entries at the site. Heads that share their keys and values have the same entries."""
    latent: InnerNorm | None = None
    """What `linear` reads, if that isn't the attention's input but a normed projection of it, as in DeepSeek."""
    norm: InnerNorm | None = None
    """A norm after `linear`, if it spans several heads as in OLMo 2, or tells keys from values as in Gemma 4."""

    @property
    def site(self) -> Site:
        """Where the heads' entries are read and replaced."""
        return self.linear.site if self.norm is None else self.norm.site

    @property
    def first_linear(self) -> Linear:
        """The map that reads the attention's input."""
        return self.linear if self.latent is None else self.latent.linear

    @property
    def is_linear(self) -> bool:
        """Whether one linear map is all there is between the attention's input and the site."""
        return self.latent is None and self.norm is None


def has_keys(projections: Sequence[Projection]) -> bool:
    """Return whether a layer computes keys and values of its own. Gemma 4's last layers use an earlier layer's."""
    return any(projection.via == KEY for projection in projections)


@dataclass(frozen=True)
class PerLayerEmbedding:
    """A step after the MLP, as in Gemma 4, that adds another embedding of the token, gated by the stream."""

    embedding: Site
    """That embedding, as the block is given it."""
    width: int
    """The number of its entries."""
    entry: Site
    """Where the gate reads the stream."""
    written: Site
    """What the step adds to the stream."""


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
    """Those of the queries, and of any keys and values of its own."""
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
    keys_from: int | None = None
    """The earlier layer whose keys and values the heads use, if they have none of their own."""
    per_layer: PerLayerEmbedding | None = None
    scale: float = 1.0
    """The factor by which the block multiplies the whole stream at its end, as in Gemma 4."""

    @cached_property
    def group_size(self) -> int:
        """How many query heads share entries of this layer's keys. It is 1 without grouped-query attention."""
        n_keys = [len(projection.columns[:, 0].unique()) for projection in self.projections]
        return self.heads.count // min(n_keys)

    @property
    def n_sources(self) -> int:
        """How many of its parts write to the stream."""
        return self.heads.count + (self.mlp is not None) + (self.per_layer is not None)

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

    @cached_property
    def projection_inputs(self) -> dict[Projection, list[Site]]:
        """Where a user's hook could change the input of only the queries, the keys or the values."""
        return {projection: self._inputs_of(projection) for projection in self.projections}

    def _inputs_of(self, projection: Projection) -> list[Site]:
        """Return the sites at which a user's hook could change what a query, key or value projection reads."""
        output_module = projection.first_linear.site.module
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
