"""Any `nn.Module`, with or without hook points."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

from torch import Tensor, nn

from lch_lens.calls import warn
from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.hosts.module_cache import cache_outputs, cached_columns
from lch_lens.models.hosts.numbered_blocks import (
    ATTENTION_NAMES,
    CROSS_ATTENTION_NAMES,
    MLP_NAMES,
    Part,
    loose_mlp,
    numbered_blocks,
)
from lch_lens.models.hosts.plain_padding import (
    learns_positions,
    refuse_unmasked_padding,
    suspected_pad_token,
    unshifted_positions,
)
from lch_lens.models.model_input import ModelInput, TokenMask
from lch_lens.models.parts.heads import heads_in
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import Mlp
from lch_lens.models.parts.mlp_layouts import candidate_layouts, takes_residual, weighted_parts
from lch_lens.models.parts.sites import Site, SiteRange
from lch_lens.models.parts.towers import encoder_embeddings
from lch_lens.models.pretrained.tokens import Chat


class ModuleAnatomy(Anatomy):
    """Finds layers by the shapes that transformers, timm and `nn.Sequential` give them."""

    @cached_property
    def _layers(self) -> list[Part]:
        """The transformer blocks, if the model has one stack of them; or an encoder's and then a decoder's."""
        return numbered_blocks(self.model, self._is_numbered, n_stacks=2 if self.is_encoder_decoder else 1)

    def _is_numbered(self, stack: nn.Module) -> bool:
        return self.is_encoder_decoder or stack not in self._other_towers

    @cached_property
    def _hidden_layers(self) -> list[list[tuple[nn.Module, str]]]:
        """Each run of linear layer, activation and linear layer in an `nn.Sequential`."""
        runs = []
        for path, stack in self.model.named_modules():
            if type(stack).forward is nn.Sequential.forward:
                steps = [(step, f"{path}.{name}".lstrip(".")) for name, step in stack._modules.items()]
                at = [i for i, (step, _) in enumerate(steps) if next(step.parameters(), None) is not None]
                runs += [
                    steps[first : last + 1]
                    for first, last in pairwise(at)
                    if last > first + 1 and all(isinstance(steps[i][0], nn.Linear) for i in (first, last))
                ]
        return runs

    @property
    def n_layers(self) -> int:
        return len(self.blocks or self._hidden_layers)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        return [block.module for block in self._layers]

    def mlp_layers(self) -> list[int]:
        if not self.blocks:
            return super().mlp_layers()
        return [layer for layer, block in enumerate(self._layers) if block.has_mlp]

    def mlp(self, layer: int) -> Mlp:
        if not self.blocks:
            return _chained_mlp(layer, self._hidden_layers[layer])
        block = self._layers[layer]
        if not block.has_mlp:
            raise SpanError(f"lch_lens finds no MLP in {block.path!r}. Name other layers.")
        if (mlp := block.child(MLP_NAMES)) is None:
            return _chained_mlp(layer, [(part, f"{block.path}.{name}") for part, name in loose_mlp(block.module)])
        weighted = weighted_parts(mlp.module, mlp.path)
        last, last_name = weighted[-1] if takes_residual(mlp.module) else (mlp.outer, mlp.outer_path)
        start = Site(mlp.outer_path, mlp.outer, "input", tokenwise=True)
        end = Site(last_name, last, tokenwise=True)
        # A wrapper lies inside the span, as a hook on the MLP does.
        wrappers = [] if mlp.outer is mlp.module else [mlp.outer]
        return Mlp(layer, start, end, [mlp.module], candidate_layouts(weighted), mlp.module, trailing=wrappers)

    def _attention(self, layer: int) -> Part:
        block = self._require_block(layer)
        if (attention := block.child(ATTENTION_NAMES)) is None:
            raise SpanError(f"lch_lens finds no attention in {block.path!r}. Name the span by module paths.")
        return attention

    def attention_module(self, layer: int) -> nn.Module:
        return self._attention(layer).module

    def _attention_ends(self, layer: int) -> SiteRange:
        attention = self._attention(layer)
        module = attention.module
        end = Site(attention.outer_path, attention.outer)
        # Bloom's module goes on to add the residual stream, and BERT's to normalise it as well.
        if takes_residual(module) or hasattr(getattr(module, "output", None), "LayerNorm"):
            name = "dense" if hasattr(module, "dense") else "output.dense"
            end = Site(f"{attention.path}.{name}", module.get_submodule(name))
        return SiteRange(Site(attention.outer_path, attention.outer, "input"), end)

    def _heads(self, layer: int) -> Units:
        attention = self._attention(layer)
        return heads_in(layer, attention.path, attention.module, getattr(self._config, "text_config", self._config))

    def _cross_heads(self, layer: int) -> Units:
        if (attention := self._require_block(layer).child(CROSS_ATTENTION_NAMES)) is None:
            return super()._cross_heads(layer)
        return heads_in(layer, attention.path, attention.module, self._config)

    def _block_ends(self, layer: int) -> SiteRange:
        block = self._require_block(layer)
        return SiteRange(Site(block.outer_path, block.outer, "input"), Site(block.outer_path, block.outer))

    def _require_block(self, layer: int) -> Part:
        if not self.blocks:
            raise SpanError(
                f"{type(self.model).__name__} has no transformer blocks. Use Span.mlp for a hidden layer, "
                "or name the span by module paths: Span('0', '4')."
            )
        return self._layers[layer]

    def _input_site(self) -> Site:
        site = Site("the model's input", self.root, "input")
        if (own := encoder_embeddings(self.root, site)) is not None:
            return own
        embed = next((module for module in self.model.modules() if isinstance(module, nn.Embedding)), None)
        if embed is not None and hasattr(self.model, "get_input_embeddings"):
            embed = self.model.get_input_embeddings()
        return site if embed is None else Site("the embeddings", embed, for_floats=site)

    def _module_site(self, name: str, module: nn.Module, side: Literal["input", "output"]) -> Site:
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            raise SpanError(f"{name!r} is a container that is never called. Name an item, such as '{name}.0'.")
        site = Site(name, module, side)
        if next(module.parameters(), None) is not None:
            return site
        # A module without weights is often reused, as torchvision's blocks reuse their ReLU.
        if sum(other is module for other in self._modules_by_name.values()) > 1:
            return replace(site, settled_by=self.root)
        parent = self.model.get_submodule(name.rpartition(".")[0])
        return site if isinstance(parent, nn.Sequential) else replace(site, settled_by=parent)

    def run_with_cache(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        if hasattr(self.model, "run_with_cache"):
            if isinstance(input, Mapping):
                return self.model.run_with_cache(**input, **kwargs)
            return super().run_with_cache(input, kwargs)
        rest = dict(kwargs)
        options = {key: rest.pop(key) for key in ("names_filter", "device", "remove_batch_dim") if key in rest}
        pos_slice = rest.pop("pos_slice", None)
        columns = None if pos_slice is None else cached_columns(pos_slice)
        with ExitStack() as stack:
            cache = cache_outputs(stack, self.model, columns=columns, **options)
            return self.call(input, rest), cache

    def check_input(self, input: Any, kwargs: Mapping[str, Any]) -> None:
        super().check_input(input, kwargs)
        if hasattr(self.model, "run_with_cache"):
            return
        if isinstance(input[0] if isinstance(input, list) else input, str) or Chat.of(input):
            raise CentroidError(
                f"{type(self.model).__name__} has no tokenizer, so it can't take text. Pass tokenizer(text, "
                "return_tensors='pt'), or for messages apply_chat_template's result; or load it with TransformerLens."
            )
        if "stop_at_layer" in kwargs and "stop_at_layer" not in inspect.signature(self.model.forward).parameters:
            raise CentroidError(
                f"{type(self.model).__name__} has no stop_at_layer. Use compute_centroids, which stops at "
                "the span's end."
            )

    def token_mask(self, given: ModelInput, text_lengths: Sequence[int] | None) -> TokenMask | None:
        if given.main is None and self.takes_mask:
            raise CentroidError(
                "The model was entered through forward(), where lch_lens can't see its attention_mask. "
                "Call model(...) itself, under `with model.hooks(...)` if you need hooks."
            )
        if given.mask is None and (pad := suspected_pad_token(self._config, given.tokens)) is not None:
            warn(
                f"Some of these rows begin or end with token {pad}, which may be padding or text. The model reads it "
                "as text. Pass attention_mask= to say which tokens are real."
            )
        return super().token_mask(given, text_lengths)

    def call(self, input: Any, kwargs: Mapping[str, Any]) -> Any:
        arguments = {**input, **kwargs} if isinstance(input, Mapping) else {"input_ids": input, **kwargs}
        main = arguments.get("input_ids")
        main = arguments.get("inputs_embeds") if main is None else main
        mask = arguments.get("attention_mask")
        if isinstance(main, Tensor) and mask is None and self.takes_mask:
            refuse_unmasked_padding(self._config, main)
        needs_positions = arguments.get("position_ids") is None and self._is_shifted_by(mask)
        if isinstance(main, Tensor) and needs_positions:
            if "position_ids" not in self.arguments:
                raise CentroidError(
                    "Left padding shifts this model's positions, and it takes no position_ids. Pad on the right."
                )
            kwargs = {**kwargs, "position_ids": unshifted_positions(arguments["attention_mask"])[:, -main.shape[1] :]}
        return super().call(input, kwargs)

    def check_positions(self, given: ModelInput) -> None:
        """Refuse a pass of the user's in which left padding moves the real tokens to other positions."""
        if not given.has_position_ids and self._is_shifted_by(given.mask):
            raise CentroidError(
                "Left padding shifts this model's positions, so these would not be the texts' centroids. "
                "Pass position_ids=(attention_mask.cumsum(-1) - 1).clamp(min=0), or pad on the right."
            )

    def _is_shifted_by(self, mask: object) -> bool:
        if not (isinstance(mask, Tensor) and mask.ndim == 2 and self._learns_positions):
            return False
        return not (mask[:, 0] != 0).cpu().numpy().all()

    @cached_property
    def _learns_positions(self) -> bool:
        return learns_positions(self.model, self._other_towers)


def _chained_mlp(layer: int, steps: list[tuple[nn.Module, str]]) -> Mlp:
    (first, first_name), (last, last_name) = steps[0], steps[-1]
    start, end = Site(first_name, first, "input", tokenwise=True), Site(last_name, last, tokenwise=True)
    return Mlp(layer, start, end, [part for part, _ in steps], candidate_layouts([steps[0], steps[-1]])[:1])
