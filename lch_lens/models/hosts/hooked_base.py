"""What `HookedTransformer` shares with Prisma's `HookedViT`, which began as a copy of it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from lch_lens.models.anatomy.processed_weights import Processing
from lch_lens.models.hosts.lens_base import TransformerLensAnatomy
from lch_lens.models.hosts.numbered_blocks import unwrapped
from lch_lens.models.hosts.original_weights import any_of_each, is_centred
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import Mlp
from lch_lens.models.parts.mlp_layouts import Layout, Linear
from lch_lens.models.parts.sites import Side, Site, SiteRange
from lch_lens.models.parts.weights import LinearMap


class HookedAnatomy(TransformerLensAnatomy):
    """A model whose layers hold bare weights, such as `W_in` and `W_Q`, with hook points between their products."""

    def _block_ends(self, layer: int) -> SiteRange:
        """Return the sites of a block's `hook_resid_pre` and `hook_resid_post`."""
        return SiteRange(self._hook(layer, "hook_resid_pre"), self._hook(layer, "hook_resid_post"))

    @property
    def _has_post_norm(self) -> bool:
        """Whether a norm precedes `hook_mlp_out` and `hook_attn_out`, as in Gemma 2, so spans must end before it."""
        return False

    @property
    def is_causal(self) -> bool:
        """Whether each token sees only itself and the tokens before it, as the model's config says."""
        return bool(self.model.cfg.attention_dir == "causal")

    # ---- MLPs

    def mlp(self, layer: int) -> Mlp:
        """Return a layer's MLP. Its span includes any wrapper of the user's, and `hook_mlp_out` if no norm precedes."""
        with_wrappers = self.blocks[layer].mlp
        module = unwrapped(with_wrappers).module
        start = Site(f"blocks.{layer}.mlp", with_wrappers, "input", tokenwise=True)
        end = Site(start.name, with_wrappers) if self._has_post_norm else self._hook(layer, "hook_mlp_out")
        return Mlp(
            layer,
            start,
            replace(end, tokenwise=True),
            parts=[module],
            candidate_layouts=self._mlp_layouts(layer, module),
            holder=module,
            trailing=[with_wrappers, end.module],
        )

    def _mlp_layouts(self, layer: int, module: nn.Module) -> list[Layout]:
        """Return the roles of an MLP's weights, by their names; or [] without ordinary `W_in` and `W_out`."""
        parameters: dict[str, Any] = module._parameters
        if not all(type(parameters.get(name)) is nn.Parameter for name in ("W_in", "W_out")):
            return []

        def linear(hook: str, weight: str, bias: str | None) -> Linear:
            """Return one map of the MLP, given the names of its hook point, its weight and its bias."""
            shape = tuple(parameters[weight].shape)
            weights = LinearMap(shape, lambda: (parameters[weight], None if bias is None else parameters.get(bias)))
            return Linear(self._mlp_hook(layer, hook), weights)

        out = linear("hook_post", "W_out", "b_out")
        if "W_gate" in parameters:
            return [Layout(linear("hook_pre", "W_gate", None), linear("hook_pre_linear", "W_in", None), out)]
        return [Layout(linear("hook_pre", "W_in", "b_in"), None, out)]

    def _mlp_hook(self, layer: int, name: str) -> Site:
        """Return the site of `blocks.{layer}.mlp.{name}`, also where the user has wrapped the MLP."""
        hook = unwrapped(self.blocks[layer].mlp).module.get_submodule(name)
        return replace(self._hook_site(f"blocks.{layer}.mlp.{name}", hook), tokenwise=True)

    # ---- Attention

    def attention_module(self, layer: int) -> Any:
        """Return the module that holds a layer's attention weights, inside any wrapper of the user's."""
        return unwrapped(super().attention_module(layer)).module

    def _attention_ends(self, layer: int) -> SiteRange:
        """Return the ends of `Span.attn`, outside any wrapper. It includes `hook_attn_out` if no norm precedes."""
        name = f"blocks.{layer}.attn"
        with_wrappers = super().attention_module(layer)
        end = Site(name, with_wrappers) if self._has_post_norm else self._hook(layer, "hook_attn_out")
        return SiteRange(self._module_site(name, with_wrappers, "input"), end)

    def _heads(self, layer: int) -> Units:
        """Return a layer's heads at `hook_z`, with the axes of the heads and of their entries joined into one."""
        attention = self.attention_module(layer)
        join_heads = partial(rearrange, pattern="batch pos head d_head -> batch pos (head d_head)")
        return Units(
            "heads",
            layer,
            Site(f"blocks.{layer}.attn.hook_z", attention.hook_z, view=join_heads, tokenwise=True),
            count=self.model.cfg.n_heads,
            width=self.model.cfg.d_head,
            writer=lambda: attention.W_O.flatten(end_dim=1),
            bias=lambda: attention.b_O,
        )

    def attention_linears(self, layer: int) -> list[Linear]:
        """Return the maps that give a layer's queries, keys and values, each with all its heads side by side."""
        return [self._projection(layer, letter) for letter in "QKV"]

    def _projection(self, layer: int, letter: str) -> Linear:
        """Return `W_Q`, `W_K` or `W_V` as one `[d_model, head * d_head]` map with its output's site, for edges."""
        attention = self.attention_module(layer)
        # Under grouped-query attention the real weights start with "_". The usual names repeat them for each query.
        prefix = "_" if hasattr(attention, f"_W_{letter}") else ""
        weight = getattr(attention, f"{prefix}W_{letter}")
        bias = getattr(attention, f"{prefix}b_{letter}")
        n_heads, d_model, d_head = weight.shape
        linear = LinearMap((d_model, n_heads * d_head), lambda: (weight.transpose(0, 1).flatten(1), bias.flatten()))
        hook_name = f"hook_{letter.lower()}"
        join_heads = partial(torch.flatten, start_dim=2)
        return Linear(Site(f"blocks.{layer}.attn.{hook_name}", getattr(attention, hook_name), view=join_heads), linear)

    # ---- Sites by name

    def _module_site(self, name: str, module: nn.Module, side: Side) -> Site:
        """Return the site of a module's input or output. Attention takes its input as query, key and value inputs."""
        if side == "input" and name.endswith(".attn"):
            return Site(name, module, side, copies=3, view=_sum_over_heads)
        return Site(name, module, side, settled_by=self._block_that_repeats(name))

    def _hook_site(self, name: str, hook: nn.Module) -> Site:
        """Return the site of a hook point. If its block calls it repeatedly, a pass must finish that block."""
        return replace(super()._hook_site(name, hook), settled_by=self._block_that_repeats(name))

    def _block_that_repeats(self, name: str) -> nn.Module | None:
        """Return the block if a name lies in its `ln1`, and else None. A pass must not stop early inside that block.

        It calls `ln1` three times, for queries, keys and values, and stopping at the first call would hide the others.
        """
        steps = name.split(".")
        is_in_first_norm = steps[0] == "blocks" and steps[2:3] == ["ln1"]
        return self.blocks[int(steps[1])] if is_in_first_norm else None

    # ---- Processed weights

    @cached_property
    def processing(self) -> Processing | None:
        """What TransformerLens did to the weights, or None. No flag records it, so it is read off the weights.

        Folding an RMSNorm changes the config. Folding a LayerNorm centres the weights that read from it. The first and
        the last block stand for all.
        """
        signs_of_folding: list[Tensor | bool] = [self.model.cfg.normalization_type == "RMSPre"]
        signs_of_centring: list[Tensor | bool] = []
        for block in self.blocks[:1] + self.blocks[-1:]:
            for name, weight in block.named_parameters():
                if name in ("attn.W_Q", "mlp.W_in"):
                    matrix = weight[0] if weight.ndim == 3 else weight  # One head is enough.
                    signs_of_folding.append(is_centred(matrix, dim=0))
                elif name in ("attn.W_O", "mlp.W_out"):
                    signs_of_centring.append(is_centred(weight.flatten(end_dim=-2), dim=1))
        folded, centred, has_other_signs = any_of_each(
            signs_of_folding, signs_of_centring, self._other_signs_of_processing()
        )
        return Processing(folded, centred) if folded or centred or has_other_signs else None

    def _other_signs_of_processing(self) -> list[Tensor]:
        """Return flags for weight processing that the blocks' matrices don't show: none, but in subclasses."""
        return []


def _sum_over_heads(tensor: Tensor) -> Tensor:
    """Sum a `[batch, pos, head, d_model]` tensor over its heads, and return one without that axis as it is.

    With `use_attn_in` or `use_split_qkv_input`, each head has its own copy of the attention's input. The gradient with
    respect to that input is then the sum of the copies' gradients.
    """
    return tensor.sum(dim=2) if tensor.ndim == 4 else tensor
