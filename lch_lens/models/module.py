"""Any `nn.Module`, with or without hook points."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.calls import warn
from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.anatomy import Anatomy, ModelInput, TokenMask
from lch_lens.models.heads import heads_in
from lch_lens.models.mlp import Mlp, candidate_layouts, takes_residual, weighted_parts
from lch_lens.models.module_cache import cache_outputs, cached_columns
from lch_lens.models.sites import Site
from lch_lens.models.tokens import Chat
from lch_lens.models.towers import encoder_embeddings
from lch_lens.models.units import Units

_MLP_NAMES = ("mlp", "ffn", "feed_forward", "block_sparse_moe", "layer.1.DenseReluDense", "layer.2.DenseReluDense")
_ATTN_NAMES = ("attn", "attention", "self_attn", "self_attention", "layer.0.SelfAttention")
_CROSS_NAMES = ("encoder_attn", "cross_attn", "crossattention", "layer.1.EncDecAttention")


class ModuleAnatomy(Anatomy):
    """Finds layers by the shapes that transformers, timm and `nn.Sequential` give them."""

    @cached_property
    def _named_blocks(self) -> list[tuple[str, nn.Module]]:
        """The transformer blocks and their paths, if the model has one stack of them; or an encoder's and then a
        decoder's."""
        found = [
            (f"{path}.{name}".lstrip("."), block)
            for path, stack in self.model.named_modules()
            if isinstance(stack, nn.ModuleList | nn.Sequential) and self._is_numbered(stack)
            for name, block in stack.named_children()
            if _child(block, _MLP_NAMES) or loose_mlp(block)
        ]
        return found if len({re.sub(r"\d+", "", path) for path, _ in found}) == 1 + self.is_encoder_decoder else []

    def _is_numbered(self, stack: nn.Module) -> bool:
        return self.is_encoder_decoder or stack not in self._elsewhere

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
        return [block for _, block in self._named_blocks]

    def mlp(self, layer: int) -> Mlp:
        if not self.blocks:
            return _chained_mlp(layer, self._hidden_layers[layer])
        path, block = self._named_blocks[layer]
        if (name := _child(block, _MLP_NAMES)) is None:
            return _chained_mlp(layer, [(part, f"{path}.{name}") for part, name in loose_mlp(block)])
        module, path = block.get_submodule(name), f"{path}.{name}"
        weighted = weighted_parts(module, path)
        last, last_name = weighted[-1] if takes_residual(module) else (module, path)
        start, end = Site(path, module, "input", tokenwise=True), Site(last_name, last, tokenwise=True)
        return Mlp(layer, start, end, [module], candidate_layouts(weighted), module)

    def _attn(self, layer: int) -> tuple[Site, Site]:
        path, block = self._require_block(layer)
        if (name := _child(block, _ATTN_NAMES)) is None:
            raise SpanError(f"lch_lens finds no attention in {path!r}. Name the span by module paths.")
        module, path = block.get_submodule(name), f"{path}.{name}"
        end = Site(path, module)
        # Bloom's module goes on to add the residual stream, and BERT's to normalise it as well.
        if takes_residual(module) or hasattr(getattr(module, "output", None), "LayerNorm"):
            name = "dense" if hasattr(module, "dense") else "output.dense"
            end = Site(f"{path}.{name}", module.get_submodule(name))
        return Site(path, module, "input"), end

    def _heads(self, layer: int) -> Units:
        start, _ = self._attn(layer)
        return heads_in(layer, start.name, start.module, getattr(self._config, "text_config", self._config))

    def _cross_heads(self, layer: int) -> Units:
        path, block = self._require_block(layer)
        if (name := _child(block, _CROSS_NAMES)) is None:
            return super()._cross_heads(layer)
        return heads_in(layer, f"{path}.{name}", block.get_submodule(name), self._config)

    def _block(self, layer: int) -> tuple[Site, Site]:
        path, block = self._require_block(layer)
        return Site(path, block, "input"), Site(path, block)

    def _require_block(self, layer: int) -> tuple[str, nn.Module]:
        if not self.blocks:
            raise SpanError(
                f"{type(self.model).__name__} has no transformer blocks. Use Span.mlp for a hidden layer, "
                "or name the span by module paths: Span('0', '4')."
            )
        return self._named_blocks[layer]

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
        if sum(other is module for other in self._points.values()) > 1:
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
        mask = super().token_mask(given, text_lengths)
        if given.mask is None and given.tokens is not None and min(given.tokens.shape) > 1:
            self._warn_if_padded(given.tokens)
        is_shifted = mask is not None and not (given.has_position_ids or mask[:, 0].all())
        if is_shifted and any(name.endswith(("wpe", "position_embeddings")) for name in self._points):
            warn(
                "Left padding shifts this model's positions, and with them its activations and centroids. "
                "Pass position_ids=(attention_mask.cumsum(-1) - 1).clamp(min=0), or pad on the right."
            )
        return mask

    def _warn_if_padded(self, tokens: Int[Tensor, "batch pos"]) -> None:
        """People pad with the end of text where there is no pad token."""
        ids = (getattr(self._config, name, None) for name in ("pad_token_id", "eos_token_id"))
        if (pad := next((own for own in ids if isinstance(own, int)), None)) is not None:
            at_ends = tokens.cpu().numpy()[:, [0, 1, -1]] == pad
            if (at_ends.any(axis=0) & ~at_ends.all(axis=0)).any():
                warn(
                    f"Some of these rows begin or end with token {pad}, which may be padding, and it is read as text. "
                    "Pass attention_mask= to say which tokens are real."
                )


def _child(module: nn.Module, names: tuple[str, ...]) -> str | None:
    def has(path: str) -> bool:
        found: Any = module
        for name in path.split("."):
            found = None if found is None else found._modules.get(name)
        return found is not None

    return next(filter(has, names), None)


def loose_mlp(block: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return the parts of an MLP that lies loose in a transformers block, as in OPT and BERT."""
    if type(block).__module__.startswith("transformers.") and not hasattr(block, "ffn_layernorm"):
        for names in (
            ("fc1", "activation_fn", "fc2"),
            ("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense"),
        ):
            try:
                return [(block.get_submodule(name), name) for name in names]
            except AttributeError:
                continue
    return []


def _chained_mlp(layer: int, steps: list[tuple[nn.Module, str]]) -> Mlp:
    (first, first_name), (last, last_name) = steps[0], steps[-1]
    start, end = Site(first_name, first, "input", tokenwise=True), Site(last_name, last, tokenwise=True)
    return Mlp(layer, start, end, [part for part, _ in steps], candidate_layouts([steps[0], steps[-1]])[:1])
