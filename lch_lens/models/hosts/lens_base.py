"""What the hosts of the TransformerLens family share: a list of blocks whose hook points have standard names."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from lch_lens.errors import SpanError
from lch_lens.models.hosts.lens_recovery import WeightRecovery
from lch_lens.models.hosts.lens_text import TextInput
from lch_lens.models.parts.sites import Site

OWN_MODEL = "the transformers model with your weights"
"""What `hf_model` stands for, in the line of code that tells a user how to reload a model without processing."""


class TransformerLensAnatomy(WeightRecovery, TextInput):
    """A model with `cfg`, `blocks` and TransformerLens's hook names."""

    @cached_property
    def blocks(self) -> list[Any]:
        """TransformerLens's blocks, without any modules that the user has wrapped around them."""
        return [lens_block(block) for block in self.model._modules.get("blocks") or []]

    def mlp_layers(self) -> list[int]:
        """Return the layers whose block has an MLP. An attention-only model has none."""
        return [layer for layer in range(len(self.blocks)) if self._mlp_name(layer) is not None]

    def _mlp_name(self, layer: int) -> str | None:
        """Return the name under which a block holds its MLP, or None if it has none."""
        return next((name for name in ("mlp", "shared_mlp") if name in self.blocks[layer]._modules), None)

    def _hook(self, layer: int, name: str) -> Site:
        """Return the site of `blocks.{layer}.{name}`, without the cost of listing every hook of the model."""
        return self._hook_site(f"blocks.{layer}.{name}", self.blocks[layer].get_submodule(name))

    def _mlp_hook(self, layer: int, name: str) -> Site:
        """Return the site of `blocks.{layer}.mlp.{name}`, marked as having one vector for each token."""
        return replace(self._hook(layer, f"{self._mlp_name(layer)}.{name}"), tokenwise=True)

    def _attention_name(self, layer: int) -> str:
        """Return the name under which a block holds its self-attention. Refuse a block that has none."""
        for name in ("attn", "self_attn"):  # A decoder's block, which has two kinds of attention, uses the second.
            if name in self.blocks[layer]._modules:
                return name
        raise SpanError(f"Layer {layer} of this model has no attention. Use Span.mlp or Span.blocks.")

    def attention_module(self, layer: int) -> Any:
        """Return TransformerLens's module for a layer's self-attention. Refuse a layer that has none."""
        return self.blocks[layer]._modules[self._attention_name(layer)]


def lens_block(item: nn.Module) -> nn.Module:
    """Return TransformerLens's block within any module that the user has wrapped around it, as for steering."""
    for module in item.modules():
        # A HookedTransformer's block has the first of these children, and a bridge's block the second.
        if module._modules.keys() & {"hook_resid_pre", "_original_component"}:
            return module
    return item
