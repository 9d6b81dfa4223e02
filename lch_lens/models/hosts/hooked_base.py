"""What `HookedTransformer` shares with Prisma's `HookedViT`, which began as a copy of it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from einops import rearrange
from torch import Tensor, nn

from lch_lens.models.anatomy.processed_weights import Processing
from lch_lens.models.hosts.lens_base import TransformerLensAnatomy
from lch_lens.models.hosts.numbered_blocks import unwrapped
from lch_lens.models.hosts.original_weights import any_of_each, is_centred
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import Mlp
from lch_lens.models.parts.mlp_layouts import Linear
from lch_lens.models.parts.sites import Site, SiteRange
from lch_lens.models.parts.weights import LinearMap


class HookedAnatomy(TransformerLensAnatomy):
    """A model whose blocks hold `W_in`, `W_out` and their hook points directly."""

    def mlp(self, layer: int) -> Mlp:
        outer = self.blocks[layer].mlp
        _, mlp = unwrapped(outer)
        start = Site(f"blocks.{layer}.mlp", outer, "input", tokenwise=True)
        end = Site(start.name, outer) if self._has_post_norm else self._hook(layer, "hook_mlp_out")
        weights: dict[Any, Any] = mlp._parameters
        layouts = []

        def linear(hook: str, weight: str, bias: str | None) -> Linear:
            own = LinearMap(tuple(weights[weight].shape), lambda: (weights[weight], weights.get(bias)))
            return Linear(self._mlp_hook(layer, hook), own)

        if all(type(weights.get(name)) is nn.Parameter for name in ("W_in", "W_out")):
            feeding = [linear("hook_pre", "W_in", "b_in")]
            if "W_gate" in weights:
                feeding = [linear("hook_pre", "W_gate", None), linear("hook_pre_linear", "W_in", None)]
            layouts = [(*feeding, linear("hook_post", "W_out", "b_out"))]
        return Mlp(layer, start, replace(end, tokenwise=True), [mlp], layouts, mlp, [outer, end.module])

    def _mlp_hook(self, layer: int, name: str) -> Site:
        _, mlp = unwrapped(self.blocks[layer].mlp)
        return replace(self._hook_site(f"blocks.{layer}.mlp.{name}", mlp.get_submodule(name)), tokenwise=True)

    def _require_attn(self, layer: int) -> Any:
        return unwrapped(super()._require_attn(layer))[1]

    def _attention_ends(self, layer: int) -> SiteRange:
        name = f"blocks.{layer}.attn"
        attn = super()._require_attn(layer)  # With any wrapper, which lies inside the span.
        end = Site(name, attn) if self._has_post_norm else self._hook(layer, "hook_attn_out")
        return SiteRange(self._module_site(name, attn, "input"), end)

    def _heads(self, layer: int) -> Units:
        view = partial(rearrange, pattern="batch pos head d_head -> batch pos (head d_head)")
        site = Site(f"blocks.{layer}.attn.hook_z", self._require_attn(layer).hook_z, view=view, tokenwise=True)
        cfg, attn = self.model.cfg, self._require_attn(layer)
        return Units(
            "heads", layer, site, cfg.n_heads, cfg.d_head, lambda: attn.W_O.flatten(end_dim=1), lambda: attn.b_O
        )

    def attention_linears(self, layer: int) -> list[Linear]:
        attn, view = self._require_attn(layer), partial(torch.flatten, start_dim=2)

        def linear(letter: str) -> Linear:
            # Under grouped queries, the usual names hold a copy for each query head.
            prefix = "_" * hasattr(attn, f"_W_{letter}")
            weight, bias = (getattr(attn, f"{prefix}{kind}_{letter}") for kind in "Wb")
            heads, d_model, d_head = weight.shape
            site = Site(
                f"blocks.{layer}.attn.hook_{letter.lower()}", getattr(attn, f"hook_{letter.lower()}"), view=view
            )
            own = LinearMap((d_model, heads * d_head), lambda: (weight.transpose(0, 1).flatten(1), bias.flatten()))
            return Linear(site, own)

        return list(map(linear, "QKV"))

    def _block_ends(self, layer: int) -> SiteRange:
        return SiteRange(self._hook(layer, "hook_resid_pre"), self._hook(layer, "hook_resid_post"))

    def _module_site(self, name: str, module: nn.Module, side: Literal["input", "output"]) -> Site:
        site = Site(name, module, side)
        if side == "input" and name.endswith(".attn"):
            # With `use_attn_in` or `use_split_qkv_input`, each head has its own copy as well.
            return replace(site, copies=3, view=lambda x: x.sum(dim=2) if x.ndim == 4 else x)
        return replace(site, settled_by=self._thrice_called_in(name))

    def _hook_site(self, name: str, hook: nn.Module) -> Site:
        return replace(super()._hook_site(name, hook), settled_by=self._thrice_called_in(name))

    def _thrice_called_in(self, name: str) -> nn.Module | None:
        """Return the block if the name is of its first norm, which runs for queries, keys and values."""
        parts = name.split(".")
        return self.blocks[int(parts[1])] if parts[0] == "blocks" and parts[2:3] == ["ln1"] else None

    @property
    def is_causal(self) -> bool:
        return bool(self.model.cfg.attention_dir == "causal")

    @property
    def _has_post_norm(self) -> bool:
        """Whether a norm lies between a layer's own output and `hook_mlp_out` or `hook_attn_out`."""
        return False

    @cached_property
    def processing(self) -> Processing | None:
        # No flag records processing, so it is read off the weights. Folding a LayerNorm centres its readers.
        folded, centred = [self.model.cfg.normalization_type == "RMSPre"], []
        for block in self.blocks[:1] + self.blocks[-1:]:
            weights = dict(block.named_parameters())
            for name in weights.keys() & {"attn.W_Q", "mlp.W_in"}:
                weight = weights[name]
                folded.append(is_centred(weight[0] if weight.ndim == 3 else weight, dim=0))
            for name in weights.keys() & {"attn.W_O", "mlp.W_out"}:
                centred.append(is_centred(weights[name].flatten(end_dim=-2), dim=1))
        found = any_of_each(folded, centred, self._other_signs_of_processing())
        return Processing(*found[:2]) if any(found) else None

    def _other_signs_of_processing(self) -> list[Tensor]:
        return []
