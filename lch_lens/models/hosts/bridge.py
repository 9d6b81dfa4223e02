"""TransformerLens's `TransformerBridge`, raw or in compatibility mode.

A bridge runs a transformers model, each of whose parts it has wrapped in a *component*. A component has the hook points
`hook_in` and `hook_out`, and holds the part as its `original_component`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from lch_lens.errors import SpanError
from lch_lens.models.anatomy.processed_weights import Processing
from lch_lens.models.bridge_components import unbridged
from lch_lens.models.hosts.lens_base import OWN_MODEL, TransformerLensAnatomy, lens_block
from lch_lens.models.hosts.numbered_blocks import adds_the_stream, lone_mlp, loose_mlp
from lch_lens.models.hosts.original_weights import any_of_each, is_centred
from lch_lens.models.parts.experts.split_mlps import split_mlp
from lch_lens.models.parts.heads import count_heads, heads_at, no_heads_error
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import Mlp
from lch_lens.models.parts.mlp_layouts import Layout, Linear, candidate_layouts, takes_residual, weighted_parts
from lch_lens.models.parts.sites import EMBEDDINGS, MODEL_INPUT, Side, Site, SiteRange
from lch_lens.models.parts.towers import encoder_embeddings
from lch_lens.models.parts.weights import linear_map

_INSIDE_NORM = ("hook_scale", "hook_normalized")
"""The hook points inside a norm's component."""


class _HookOwner(NamedTuple):
    """The component that holds a hook point."""

    path: str
    component: nn.Module
    hook_name: str
    """The name under which the component holds the hook point, whatever alias the user gave."""


class BridgeAnatomy(TransformerLensAnatomy):
    """A bridge. Every forward pass runs the transformers model inside, so that model is the root."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.root = model.original_model

    # ---- Layers

    @cached_property
    def blocks(self) -> list[Any]:
        """The bridge's wrappers of the transformer's blocks. An encoder's come before its decoder's."""
        stacks = (self.model._modules.get(name) or [] for name in ("blocks", "encoder_blocks", "decoder_blocks"))
        return [lens_block(block) for stack in stacks for block in stack]

    def _block_ends(self, layer: int) -> SiteRange:
        """Return the sites of a block's `hook_in` and `hook_out`, which hold the residual stream."""
        return SiteRange(self._hook(layer, "hook_in"), self._hook(layer, "hook_out"))

    def mlp_layers(self) -> list[int]:
        """Return the layers that have an `mlp`, and those that are only an MLP, whatever the bridge calls that."""
        with_mlp = super().mlp_layers()
        return [layer for layer, block in enumerate(self.blocks) if layer in with_mlp or lone_mlp(unbridged(block))]

    def _lone_mlp(self, layer: int, name: str) -> Mlp:
        """Return the MLP of a block that is nothing else. The bridge knows none of its layers, so they are tried."""
        component = unbridged(self.blocks[layer]).get_submodule(name)
        path = f"blocks.{layer}.{name}"
        start, end = (
            replace(self._hook_site(f"{path}.{hook}", component.get_submodule(hook)), tokenwise=True)
            for hook in ("hook_in", "hook_out")
        )
        holder = unbridged(component)
        return Mlp(layer, start, end, [component], candidate_layouts(weighted_parts(holder, path)), holder=holder)

    def mlp(self, layer: int) -> Mlp:
        """Return a layer's MLP, with its linear layers in the roles that the bridge gives them, where it knows them."""
        split = split_mlp(layer, unbridged(self.blocks[layer]), f"blocks.{layer}")
        if split is not None:
            start, end = map(self._inactive_when_skipped, (split.start, split.end))
            return replace(split, start=start, end=end)
        lone = None if self._mlp_name(layer) else lone_mlp(unbridged(self.blocks[layer]))
        if lone is not None:
            return self._lone_mlp(layer, lone)
        component = self.blocks[layer].get_submodule(self._mlp_name(layer))
        start = self._mlp_hook(layer, "hook_in")
        end = self._mlp_hook(layer, "hook_out")
        if "dense_out" in component._modules:  # An ordinary MLP, in a model whose other layers are mixtures.
            return Mlp(layer, start, end, [component], self._mlp_layouts(layer, "dense_"), holder=unbridged(component))
        if not {"in", "out"} <= component._modules.keys():  # As in a mixture of experts.
            layouts = candidate_layouts(weighted_parts(unbridged(component), f"blocks.{layer}.mlp"))
            return Mlp(layer, start, end, [component], layouts, holder=unbridged(component))
        if component.name is None:
            return self._loose_mlp(layer)
        if takes_residual(component):  # Then `mlp.hook_out` includes the residual stream.
            end = self._mlp_hook(layer, "out.hook_out")
        return Mlp(layer, start, end, [component], self._mlp_layouts(layer), holder=component.original_component)

    def _loose_mlp(self, layer: int) -> Mlp:
        """Return an MLP that has no module of its own, because its layers lie directly in the block, as in OPT.

        The bridge's `mlp.hook_in` and `mlp.hook_out` at most mirror the layers' hook points, so the span uses those.
        """
        block = self.blocks[layer]
        parts = [step.module for step in loose_mlp(block.original_component)]
        layouts = self._mlp_layouts(layer) if parts else []  # Without the activation, no layout can be tried.
        return Mlp(
            layer,
            start=self._mlp_hook(layer, "in.hook_in"),
            end=self._mlp_hook(layer, "out.hook_out"),
            parts=parts or [block.mlp._modules["in"], block.mlp.out],
            candidate_layouts=layouts,
            trailing=[block.mlp.hook_out],
        )

    def _mlp_layouts(self, layer: int, prefix: str = "") -> list[Layout]:
        """Return the roles of an MLP's linear layers, by the bridge's names after `prefix`; [] if one can't be read."""
        layers = self.blocks[layer].get_submodule(self._mlp_name(layer))._modules
        linears = []
        for role, facing_neurons in (("gate", "hook_out"), ("in", "hook_out"), ("out", "hook_in")):
            name = prefix + role
            if name not in layers:
                continue
            linear = linear_map(layers[name])
            if linear is None:
                return []
            linears.append(Linear(self._mlp_hook(layer, f"{name}.{facing_neurons}"), linear))
        return [Layout.in_order(linears)]

    def _attention_ends(self, layer: int) -> SiteRange:
        """Return the ends of `Span.attn`. If the attention adds the residual stream itself, it ends before that."""
        name = self._attention_name(layer)
        end = "o.hook_out" if adds_the_stream(self.attention_module(layer)) else "hook_out"
        return SiteRange(self._hook(layer, f"{name}.hook_in"), self._hook(layer, f"{name}.{end}"))

    def _heads(self, layer: int) -> Units:
        """Return the heads of a layer's self-attention."""
        return self._heads_of(layer, "attn", self.attention_module(layer))

    def _cross_heads(self, layer: int) -> Units:
        """Return the heads by which a decoder's layer reads the encoder."""
        attention = self.blocks[layer]._modules.get("cross_attn")
        if attention is None:
            raise no_heads_error(layer)
        return self._heads_of(layer, "cross_attn", attention)

    def _heads_of(self, layer: int, name: str, attention: Any) -> Units:
        """Return the heads of a bridge's attention, at the input of its output projection. `name` names the site."""
        projection = attention._modules.get("o")
        linear = None if projection is None else linear_map(projection)
        if linear is None:
            raise no_heads_error(layer)
        site = Site(f"blocks.{layer}.{name}.hook_z", projection.hook_in, tokenwise=True)
        n_entries, _ = linear.shape
        n_heads = count_heads(layer, attention, n_entries, self.model.cfg)
        return heads_at(layer, self._inactive_when_skipped(site), n_heads, n_entries, linear)

    # ---- Sites by name

    def _input_site(self) -> Site:
        """Return where a whole-model span starts: at the token embeddings, or at an input of floats."""
        floats = Site(MODEL_INPUT, self.root, "input", active=lambda: not self._is_skipped(0))
        return encoder_embeddings(self.root, floats) or Site(EMBEDDINGS, self.model.embed, for_floats=floats)

    @cached_property
    def _modules_by_name(self) -> Mapping[str, nn.Module]:
        """Every module that a span can name: by the bridge's names, or by its path in the transformers model."""
        # In reverse, so that a path ends up with the outermost component, and not with the module that it wraps.
        by_original_path = {
            path.replace("._original_component", ""): module
            for path, module in reversed(list(self.root.named_modules()))
            if path
        }
        return by_original_path | dict(super()._modules_by_name)

    def _site_named(self, name: str, side: Side) -> Site:
        """Return the site of a hook name or a module path. Refuse a norm's inner hook point that the pass bypasses."""
        site = super()._site_named(name, side)
        owner = self._owner_of(site.module)
        if owner is None:
            return site
        if owner.hook_name in _INSIDE_NORM and self._bypasses_inner_hooks(owner.component):
            raise SpanError(
                f"{name!r} has no centroid: this model's forward pass doesn't use that hook's tensor. "
                f"Use '{owner.path}.hook_in' or '{owner.path}.hook_out', or Span.mlp."
            )
        if side == "input" and name.endswith(".hook_resid_mid"):
            # This name is an alias of the next norm's input, so a tensor put there would miss the skip connection.
            block_start = self._hook(int(name.split(".")[1]), "hook_in")
            whole_stream = Site(name, owner.component, "input", active=site.active)
            return replace(site, branch_of=(block_start, whole_stream))
        return site

    def _owner_of(self, hook: nn.Module) -> _HookOwner | None:
        """Return the bridge's module whose `hook_in`, `hook_scale` or `hook_normalized` this is; or else None.

        Aliases and compatibility mode rename hook points, so the owner can't be read off the name.
        """
        for path, component in self._modules_by_name.items():
            for hook_name in ("hook_in", *_INSIDE_NORM):
                if component._modules.get(hook_name) is hook:
                    return _HookOwner(path, component, hook_name)
        return None

    def _bypasses_inner_hooks(self, norm: nn.Module) -> bool:
        """Return whether a norm only shows `hook_scale` and `hook_normalized` to hooks, so they get no gradient."""
        runs_original_norm = getattr(norm, "use_native_layernorm_autograd", False)
        return runs_original_norm or getattr(self.model.cfg, "layer_norm_folding", False)

    def _hook_site(self, name: str, hook: nn.Module) -> Site:
        """Return the site of a hook point. Taps there ignore a pass whose `start_at_layer` comes after its block."""
        return self._inactive_when_skipped(super()._hook_site(name, hook))

    def _module_site(self, name: str, module: nn.Module, side: Side) -> Site:
        """Return the site of a module's input or output. Taps ignore it while `start_at_layer` skips its block."""
        return self._inactive_when_skipped(super()._module_site(name, module, side))

    def _inactive_when_skipped(self, site: Site) -> Site:
        """Return a site that ignores the calls in which its block is skipped. The number in its name is the layer.

        Under `start_at_layer`, a bridge still runs the earlier blocks, on an input that means nothing.
        """
        number = re.search(r"\.(\d+)(\.|$)", site.name)
        if number is None:
            return site
        layer = int(number[1])
        return replace(site, active=lambda: not self._is_skipped(layer))

    def _is_skipped(self, layer: int) -> bool:
        """Return whether the current pass has a `start_at_layer` after this layer. The bridge marks the start block."""
        return any(vars(block).get("_start_at_layer_idx") is not None for block in self.blocks[layer + 1 :])

    # ---- Processed weights

    @cached_property
    def processing(self) -> Processing | None:
        """What compatibility mode did to the weights, or None. A bridge records only that it did something.

        The rest is read off the first block. A weight that is missing or can't be read counts as processed.
        """
        if not vars(self.model).get("_weights_processed"):
            return None
        parts = dict(self.blocks[0].named_modules(remove_duplicate=False))
        gains = [getattr(parts.get(name), "weight", None) for name in ("ln1", "ln2")]
        # A folded gain is all ones, or all zeros where it is stored less one.
        signs_of_folding = [gain is None or (gain == gain[0]).all() for gain in gains]
        writers = [linear_map(parts[name]) for name in ("attn.o", "mlp.out") if name in parts]
        signs_of_centring: list[Tensor | bool] = [not writers]
        signs_of_centring += [writer is None or is_centred(writer.weight(), dim=1) for writer in writers]
        folded, centred = any_of_each(signs_of_folding, signs_of_centring)
        return Processing(folded, centred)

    def _reload_line(self, is_checkpoint: bool | None) -> str:
        """Return the code that an error suggests for loading this model unprocessed; a fine-tune from `hf_model`."""
        origin = self._origin
        call = f'TransformerBridge.boot_transformers("{origin.name or self.model.cfg.model_name}"'
        if is_checkpoint is False or not origin.name:
            return f"{call}, hf_model=hf_model)  # {OWN_MODEL}, loaded afresh"
        revision = f', revision="{origin.revision}"' if origin.revision else ""
        return f"{call}{revision})  # for the old hook names, then: model.enable_compatibility_mode(no_processing=True)"
