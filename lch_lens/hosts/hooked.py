"""What `HookedTransformer` shares with Prisma's `HookedViT`, which began as a copy of it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from torch import nn

from lch_lens.hosts.checkpoint import Processing, is_centred
from lch_lens.hosts.lens import LensHost
from lch_lens.hosts.mlp import Linear, Mlp, find_neurons
from lch_lens.hosts.sites import Site


class HookedHost(LensHost):
    """A model whose blocks hold `W_in`, `W_out` and their hook points directly."""

    def _find_mlp(self, layer: int) -> Mlp:
        mlp: Any = self._blocks[layer].mlp
        start = Site(f"blocks.{layer}.mlp", mlp, "input")
        end = Site(start.name, mlp) if self._has_post_norm else self._hook(layer, "hook_mlp_out")
        body = [*mlp.modules(), end.module]
        weights = mlp._parameters
        if not all(type(weights.get(name)) is nn.Parameter for name in ("W_in", "W_out")):
            return Mlp(layer, start, end, body, None)

        def linear(hook: str, weight: str, bias: str | None) -> Linear:
            return Linear(self._hook(layer, f"mlp.{hook}"), lambda: (weights[weight], weights.get(bias)))

        feeding = [linear("hook_pre", "W_in", "b_in")]
        if "W_gate" in weights:
            feeding = [linear("hook_pre", "W_gate", None), linear("hook_pre_linear", "W_in", None)]
        cast = (*feeding, linear("hook_post", "W_out", "b_out"))
        activation = mlp.act_fn.forward if isinstance(mlp.act_fn, nn.Module) else mlp.act_fn
        return Mlp(layer, start, end, body, find_neurons([mlp], [cast], [activation]))

    def _attn(self, layer: int) -> tuple[Site, Site]:
        name, attn = f"blocks.{layer}.attn", self._require_attn(layer)
        end = Site(name, attn) if self._has_post_norm else self._hook(layer, "hook_attn_out")
        return self._module_site(name, attn, "input"), end

    def _block(self, layer: int) -> tuple[Site, Site]:
        return self._hook(layer, "hook_resid_pre"), self._hook(layer, "hook_resid_post")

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
        return self._blocks[int(parts[1])] if parts[0] == "blocks" and parts[2:3] == ["ln1"] else None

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
        folded, centred = self.model.cfg.normalization_type == "RMSPre", False
        for block in self._blocks[:1] + self._blocks[-1:]:
            weights = dict(block.named_parameters())
            for name in weights.keys() & {"attn.W_Q", "mlp.W_in"}:
                weight = weights[name]
                folded |= is_centred(weight[0] if weight.ndim == 3 else weight, dim=0)
            for name in weights.keys() & {"attn.W_O", "mlp.W_out"}:
                centred |= is_centred(weights[name].flatten(end_dim=-2), dim=1)
        return Processing(folded, centred) if folded or centred or self._otherwise_processed else None

    @property
    def _otherwise_processed(self) -> bool:
        return False
