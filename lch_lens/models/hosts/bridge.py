"""TransformerLens's `TransformerBridge`, raw or in compatibility mode."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from torch import nn

from lch_lens.errors import SpanError
from lch_lens.models.anatomy.processed_weights import Processing
from lch_lens.models.hosts.lens_base import OWN_MODEL, TransformerLensAnatomy, lens_block
from lch_lens.models.hosts.numbered_blocks import loose_mlp
from lch_lens.models.hosts.original_weights import any_of_each, is_centred
from lch_lens.models.parts.heads import count_heads, heads_at, no_heads
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import Mlp
from lch_lens.models.parts.mlp_layouts import Linear, takes_residual
from lch_lens.models.parts.sites import Site, SiteRange
from lch_lens.models.parts.towers import encoder_embeddings
from lch_lens.models.parts.weights import linear_map


class BridgeAnatomy(TransformerLensAnatomy):
    """A bridge wraps each part of a transformers model, and runs that model for every forward pass."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.root = model.original_model

    @cached_property
    def blocks(self) -> list[Any]:
        stacks = (self.model._modules.get(name) or [] for name in ("blocks", "encoder_blocks", "decoder_blocks"))
        return [lens_block(block) for stack in stacks for block in stack]

    def mlp(self, layer: int) -> Mlp:
        block = self.blocks[layer]
        mlp, start, end = block.mlp, self._mlp_hook(layer, "hook_in"), self._mlp_hook(layer, "hook_out")
        names = [name for name in ("gate", "in", "out") if name in mlp._modules]
        if names[-2:] != ["in", "out"]:
            return Mlp(layer, start, end, [mlp])
        linears = tuple(
            Linear(self._mlp_hook(layer, f"{name}.hook_{'in' if name == 'out' else 'out'}"), own)
            for name in names
            if (own := linear_map(mlp._modules[name]))
        )
        layouts = [linears] if len(linears) == len(names) else []
        if mlp.name is None:
            # A loose MLP has no module of its own. Its two hooks at most mirror those of its layers.
            start, end = self._mlp_hook(layer, "in.hook_in"), self._mlp_hook(layer, "out.hook_out")
            steps = [part for part, _ in loose_mlp(block.original_component)] or [mlp._modules["in"], mlp.out]
            return Mlp(layer, start, end, steps, layouts if len(steps) == 3 else [], trailing=[mlp.hook_out])
        if takes_residual(mlp):  # Then `mlp.hook_out` includes the residual stream.
            end = self._mlp_hook(layer, "out.hook_out")
        return Mlp(layer, start, end, [mlp], layouts, mlp.original_component)

    def _attention_ends(self, layer: int) -> SiteRange:
        attn = self._require_attn(layer)
        inner = attn.original_component
        # Bloom's module goes on to add the residual stream, and BERT's to normalise it as well.
        goes_on = takes_residual(attn) or hasattr(getattr(inner, "output", None), "LayerNorm")
        name = self._attn_name(layer)
        return SiteRange(self._hook(layer, f"{name}.hook_in"), self._hook(layer, f"{name}{'.o' * goes_on}.hook_out"))

    def _heads(self, layer: int) -> Units:
        return self._heads_of(layer, "attn", self._require_attn(layer))

    def _cross_heads(self, layer: int) -> Units:
        return self._heads_of(layer, "cross_attn", self.blocks[layer]._modules.get("cross_attn", nn.Module()))

    def _heads_of(self, layer: int, name: str, attn: Any) -> Units:
        if (projection := attn._modules.get("o")) is None or (own := linear_map(projection)) is None:
            raise no_heads(layer)
        site = Site(f"blocks.{layer}.{name}.hook_z", projection.hook_in, tokenwise=True)
        count = count_heads(layer, attn, own.shape[0], self.model.cfg)
        return heads_at(layer, self._guarded(site), count, own.shape[0], own)

    def _block_ends(self, layer: int) -> SiteRange:
        return SiteRange(self._hook(layer, "hook_in"), self._hook(layer, "hook_out"))

    def _input_site(self) -> Site:
        floats = Site("the model's input", self.root, "input", active=lambda: not self._skips(0))
        return encoder_embeddings(self.root, floats) or Site("the embeddings", self.model.embed, for_floats=floats)

    @cached_property
    def _modules_by_name(self) -> Mapping[str, nn.Module]:
        originals = {
            name.replace("._original_component", ""): module
            for name, module in reversed(list(self.root.named_modules()))
            if name
        }
        return originals | dict(super()._modules_by_name)

    def _site_named(self, name: str, side: Literal["input", "output"]) -> Site:
        site = super()._site_named(name, side)
        # Aliases and compatibility mode rename hooks, so the owner is found by what it holds.
        owner_name, owner, last = next(
            (
                (path, module, key)
                for path, module in self._modules_by_name.items()
                for key in ("hook_in", "hook_scale", "hook_normalized")
                if module._modules.get(key) is site.module
            ),
            ("", None, ""),
        )
        if last in ("hook_scale", "hook_normalized") and (
            getattr(owner, "use_native_layernorm_autograd", False)
            or getattr(self.model.cfg, "layer_norm_folding", False)
        ):
            raise SpanError(
                f"{name!r} has no centroid: this model's forward pass doesn't use that hook's tensor. "
                f"Use '{owner_name}.hook_in' or '{owner_name}.hook_out', or Span.mlp."
            )
        if side == "input" and name.endswith(".hook_resid_mid") and owner is not None:
            # An alias of the next norm's input: a tensor put there would miss the skip connection.
            block = self._hook(int(name.split(".")[1]), "hook_in")
            return replace(site, branch_of=(block, Site(name, owner, "input", active=site.active)))
        return site

    def _hook_site(self, name: str, hook: nn.Module) -> Site:
        return self._guarded(super()._hook_site(name, hook))

    def _module_site(self, name: str, module: nn.Module, side: Literal["input", "output"]) -> Site:
        return self._guarded(super()._module_site(name, module, side))

    def _guarded(self, site: Site) -> Site:
        """Under `start_at_layer`, the earlier blocks still run, on an input that means nothing."""
        if not (number := re.search(r"\.(\d+)(\.|$)", site.name)):
            return site
        layer = int(number[1])
        return replace(site, active=lambda: not self._skips(layer))

    def _skips(self, layer: int) -> bool:
        return any(vars(block).get("_start_at_layer_idx") is not None for block in self.blocks[layer + 1 :])

    @cached_property
    def processing(self) -> Processing | None:
        if not vars(self.model).get("_weights_processed"):
            return None
        parts = dict(self.blocks[0].named_modules(remove_duplicate=False))
        gains = [getattr(parts.get(name), "weight", None) for name in ("ln1", "ln2")]
        writers = [linear_map(parts[name]) for name in ("attn.o", "mlp.out") if name in parts]
        # A folded gain is all ones, or all zeros where it is stored less one.
        folded = [gain is None or (gain == gain[0]).all() for gain in gains]
        centred = [not writers, *(own is None or is_centred(own.read()[0], dim=1) for own in writers)]
        return Processing(*any_of_each(folded, centred))

    def _reload_line(self, is_checkpoint: bool | None) -> str:
        origin = self._origin
        line = f'TransformerBridge.boot_transformers("{origin.name or self.model.cfg.model_name}"'
        if is_checkpoint is False or not origin.name:
            return f"{line}, hf_model=hf_model)  # {OWN_MODEL}, loaded afresh"
        note = "  # for the old hook names, then: model.enable_compatibility_mode(no_processing=True)"
        return line + f', revision="{origin.revision}"' * bool(origin.revision) + ")" + note
